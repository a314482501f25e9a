//! Distance and kernel hypothesis tests, with p-values that can be trusted.
//!
//! - [`independence`]: distance covariance, HSIC, dHSIC, distance multivariance, conditional HSIC
//!   and partial distance covariance.
//! - [`equality`]: energy distance, ball divergence, the maximum mean discrepancy and PERMANOVA.
//! - [`screen`]: thousands of these in one call.
//!
//! Every test takes [`ndarray`] views and [`Options`], and reports an [`Outcome`]. Small orbits
//! are enumerated and larger ones sampled on NumPy's PCG64 stream, so one seed gives one count in
//! Rust and in Python, on any number of threads and any instruction set.
//!
//! ```
//! use distkern::{Options, Rng, independence::hsic, ndarray::Array1};
//!
//! let angle = Array1::<f64>::linspace(0.0, 6.0, 200);
//! let options = Options { n_resamples: 999, rng: Rng::Seed(7), ..Options::default() };
//! let result = hsic(&angle.cos(), &angle.sin(), &options)?;
//! assert!(result.outcome.pvalue < 0.05);
//! # Ok::<(), distkern::Error>(())
//! ```

#![allow(clippy::needless_range_loop, reason = "vector loops index small arrays of registers")]

mod backend;
mod capabilities;
mod conditional;
mod cost_model;
mod diagnostics;
pub mod equality;
mod error;
pub mod independence;
mod inference;
mod input;
mod linalg;
mod numeric;
mod options;
mod pairwise;
mod permutation;
mod regression;
mod rng;
mod runtime;
pub mod screen;
mod simd;
mod sort;

#[doc(hidden)]
pub use capabilities::{Capabilities, Feature};
pub use error::{Error, Place, Result};
pub use inference::{Method, Outcome, pvalue_interval};
pub use input::{
    Bandwidth, Block, Grid, Kernel, Labels, MAX_BANDWIDTHS, Measure, Metric, NanPolicy,
    Precomputed, Variables,
};
pub use ndarray;
pub use options::{Calibration, MAX_RESAMPLES, MAX_WORKERS, Options};
pub use pairwise::{distance_matrix, gram_matrix};
pub use permutation::{Canonical, Order};
pub use rng::{Rng, Stream};
pub use runtime::{Monitor, Progress, Stage};
pub use simd::InstructionSet;
