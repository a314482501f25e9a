//! A kernel test of conditional independence, in time linear in the rows.
//!
//! [`Given`] is prepared once, each [`ResidualBlock`] once against it, and [`test_pair`] tests two sides.
//! A side is a few bounded features of its columns, minus their regressions on `given`. The test's
//! bias is the covariance of the two sides' regression errors, so the regressions are undersmoothed,
//! and a small p-value is reported only if that covariance cannot explain it.
//!
//! | Module | Job |
//! |---|---|
//! | `given`, `side` | What is prepared once |
//! | `residual_features`, `determined` | From one column to its features, or to none |
//! | `statistic`, `sign_flip` | The statistic and its null distribution |
//! | `fit_check` | The check of fit |
//! | `memory` | The bound that a memory error names |

mod determined;
mod fit_check;
mod given;
mod memory;
mod residual_features;
mod side;
mod sign_flip;
mod statistic;

pub(crate) use fit_check::{CheckedPair, test_pair};
pub(crate) use given::Given;
pub(crate) use memory::report_peak_memory;
pub(crate) use side::ResidualBlock;
pub(crate) use statistic::Statistic;
