//! Tests of equality of distributions between groups.
//!
//! ```
//! use distkern::equality::{Samples, energy_distance};
//! use distkern::{Labels, Options, ndarray::array};
//!
//! let pooled = array![0.1, 0.7, 0.2, 1.1, 0.4, 1.3];
//! let samples = Samples::pooled(&pooled, Labels::new(["a", "b", "a", "b", "a", "b"]));
//! assert_eq!(energy_distance(&samples, &Options::default())?.outcome.pvalue, 0.1);
//! # Ok::<(), distkern::Error>(())
//! ```

pub(crate) mod ball;
mod design;
pub(crate) mod energy;
mod fixed_group;
pub(crate) mod mmd;
pub(crate) mod permanova;
mod reference;
mod samples;
mod two_sample;
mod univariate_energy;

pub use ball::{BallDivergence, ball_divergence};
pub use energy::{EnergyDistance, energy_distance};
pub use mmd::{Mmd, mmd};
pub use permanova::{Model, Permanova, permanova};
pub use reference::Reference;
pub use samples::Samples;

pub(crate) use design::{GroupDesign, GroupTestFn, require_two_groups};
pub(crate) use fixed_group::{FixedGroup, FixedGroupRole, is_pairwise_metric};
pub(crate) use samples::{filter_complete_rows, require_constant_in_clusters};
pub(crate) use univariate_energy::{ColumnEffects, ColumnTestState, UnivariateEnergyTests};
