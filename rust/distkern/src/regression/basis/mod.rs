//! The learners, each of which proposes basis functions for one target.

mod cross_fitting;
mod local_kernel;
mod network;
pub(super) mod network_training;
mod periodogram;
mod products;
mod projection_pursuit;
mod regression_tree;
mod subset_kernel;
mod tree_selection;

use std::sync::Arc;

use super::axis::Axis;
use super::fit::{AdaptiveBasis, SearchSettings};
use super::local_process::LocalProcess;
use super::model_selection::RidgeModel;
use super::neighbor_covariance::NeighborCovariance;
use super::ridge::Ridge;
use crate::error::Result;
use crate::linalg::feature_matrix::FeatureMatrix;
use crate::linalg::vector::standardize;
use crate::runtime::ExecutionContext;

/// The significance from which a pattern in the residuals is followed up.
const MIN_SIGNIFICANCE: f64 = 4.0;

/// A learner. One instance serves one target, and may remember its earlier proposals.
pub(super) trait BasisProposer {
    /// Functions that might explain the residuals. It should be fast when there are none.
    fn propose(&mut self, ctx: &ExecutionContext, context: &Context) -> Result<Vec<Proposal>>;
}

/// The proposers in tiers. The first has functions with few parameters, which are fast to find.
/// Those of the second can imitate each other, so they compete on the same residuals.
pub(super) fn create_proposers() -> [Vec<Box<dyn BasisProposer>>; 2] {
    [
        vec![
            Box::new(cross_fitting::PredictionProposer::default()),
            Box::new(projection_pursuit::DirectionProposer::default()),
            Box::new(periodogram::PeriodProposer::default()),
            Box::new(products::ProductProposer::default()),
        ],
        vec![
            Box::new(subset_kernel::SubsetKernelProposer::default()),
            Box::new(tree_selection::TreeProposer::default()),
            Box::new(local_kernel::LocalKernelProposer::default()),
        ],
    ]
}

/// The state of a search, as proposers see it.
pub(super) struct Context<'c> {
    pub basis: &'c AdaptiveBasis<'c>,
    pub settings: &'c SearchSettings<'c>,
    pub target: &'c [f64],
    pub model: &'c RidgeModel,
    pub ridge: &'c Ridge<'c>,
    pub residuals: &'c [f64],
    /// The residuals' covariance between neighbors in subsets of the covariates, strongest first.
    pub patterns: &'c [NeighborCovariance],
    /// The strongest pattern of the first round, before proposals could mask it.
    pub first_pattern: &'c NeighborCovariance,
    /// Whether the model is clearly better than a constant.
    pub has_signal: bool,
}

impl Context<'_> {
    /// Up to `count` significant subsets, none of which contains or extends a stronger one.
    fn find_significant_subsets(&self, count: usize) -> Vec<&[usize]> {
        let mut subsets: Vec<&[usize]> = Vec::new();
        for pattern in self.patterns.iter().take_while(|pattern| {
            pattern.significance > MIN_SIGNIFICANCE + self.settings.extra_cost / 2.0
        }) {
            let count_shared =
                |other: &[usize]| other.iter().filter(|j| pattern.columns.contains(j)).count();
            let is_nested =
                |other: &&[usize]| count_shared(other) == other.len().min(pattern.columns.len());
            if subsets.len() < count && !subsets.iter().any(is_nested) {
                subsets.push(&pattern.columns);
            }
        }
        subsets
    }
}

/// The fields that it shares with [`AdaptiveBasis`] are added to those.
#[derive(Default)]
pub(super) struct Proposal {
    pub groups: Vec<Arc<FeatureMatrix>>,
    /// Replaces the basis's local process.
    pub local: Option<Arc<LocalProcess>>,
    pub axes: Vec<Arc<Axis>>,
    pub factors: Vec<Arc<Vec<f64>>>,
    pub ambiguous_rows: Vec<u32>,
    pub is_interaction: bool,
    /// If its first group holds indicators of rules: bands of rows beside their thresholds.
    pub threshold_bands: Option<Vec<Vec<u32>>>,
    /// The gain in log likelihood that the search for it would reach on noise.
    pub search_cost: f64,
}

impl Proposal {
    /// The `search_cost` of functions that always enter, for the model selection to use or not.
    const UNCONDITIONAL: f64 = f64::NEG_INFINITY;

    fn new(groups: Vec<FeatureMatrix>, search_cost: f64) -> Self {
        Self { groups: groups.into_iter().map(Arc::new).collect(), search_cost, ..Self::default() }
    }

    fn add_factor(&mut self, values: &[f64]) {
        let mut values = values.to_vec();
        standardize(&mut values);
        self.factors.push(Arc::new(values));
    }
}
