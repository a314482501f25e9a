//! P-values and confidence intervals for an observed statistic, independent of which one it is.

mod asymptotic;
mod confidence_interval;
mod exceedance_counter;
mod lag_scan;
mod max_statistic;
mod monte_carlo;
mod outcome;
mod packed_counter;
mod partial_resamples;
mod plan;
mod refinement;
mod shared_resamples;
mod statistic;
mod tie_tolerance;

pub(crate) use asymptotic::{MatrixSummary, PermutedMatrix, QuadraticForm, ScoreModel};
pub(crate) use confidence_interval::{SamplingModel, compute_concentration, compute_rarity};
pub(crate) use lag_scan::build_lagged_rows;
pub(crate) use max_statistic::{JointMaxStatistic, MaxStatistic, Standardizer};
pub(crate) use monte_carlo::ResamplingConfig;
pub use outcome::{Method, Outcome, pvalue_interval};
pub(crate) use packed_counter::{PackedCounter, PackedLabelScorer};
pub(crate) use partial_resamples::PartialResamples;
pub(crate) use plan::{CalibrationPlan, CyclicShiftCost};
pub(crate) use shared_resamples::SharedResamples;
pub(crate) use statistic::{
    CircularShiftScorer, PermutationStatistic, ScoreEstimate, Scorer, estimate_by_exact_scores,
};
pub(crate) use statistic::{NullMoments, compute_labeling_key, tabulate_counts};
pub(crate) use tie_tolerance::ObservedScore;
