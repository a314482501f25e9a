//! Adaptive nonparametric regression on covariates, in time linear in the rows up to logarithms.
//!
//! Every fit is a ridge regression on groups of basis functions, optionally with a local Gaussian
//! process. So it is linear in the target, and each row's leverage is known.
//!
//! | Module | Job |
//! |---|---|
//! | `search`, `fit` | Entry point: grows a basis for one target from the proposers in `basis` |
//! | `covariates`, `normalization`, `axis` | The columns in canonical form, and the common basis |
//! | `ridge`, `local_process` | The regression |
//! | `model_selection`, `forward_selection` | Choosing penalties, and single functions |
//! | `neighbor_covariance`, `kd_tree` | Detecting structure that is left in residuals |
//! | `regressor` | The caller's own model |

mod axis;
mod basis;
pub(crate) mod covariates;
pub(crate) mod fit;
mod forward_selection;
mod kd_tree;
pub(crate) mod local_process;
pub(crate) mod model_selection;
pub(crate) mod neighbor_covariance;
pub(crate) mod normalization;
pub(crate) mod regressor;
pub(crate) mod ridge;
pub(crate) mod search;
