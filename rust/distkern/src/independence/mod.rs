//! Tests of independence between row-paired blocks.
//!
//! ```
//! use distkern::{Options, Rng, independence::distance_covariance, ndarray::Array1};
//!
//! let x = Array1::linspace(-1.0, 1.0, 40);
//! let y = &x * &x;
//! let result = distance_covariance(&x, &y, &Options { rng: Rng::Seed(7), ..Options::default() })?;
//! assert!(result.outcome.pvalue < 0.01 && result.dcor > 0.4);
//! # Ok::<(), distkern::Error>(())
//! ```

pub(crate) mod conditional;
pub(crate) mod dcov;
mod design;
pub(crate) mod dhsic;
pub(crate) mod hsic;
pub(crate) mod multivariance;
pub(crate) mod partial;
mod statistic;

pub use crate::regression::regressor::Regressor;
pub use conditional::{ConditionalHsic, conditional_hsic, conditional_hsic_with_regressor};
pub use dcov::{DistanceCovariance, distance_correlation, distance_covariance};
pub use dhsic::dhsic;
pub use hsic::{Hsic, hsic};
pub use multivariance::{DistanceMultivariance, distance_multivariance};
pub use partial::{PartialDistanceCovariance, partial_distance_covariance};
pub use statistic::MAX_BLOCKS;

pub(crate) use design::BlockDesign;
pub(crate) use statistic::IndependenceTest;
