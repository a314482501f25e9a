//! Nystrom features on the few covariates in which the residuals have a pattern.

use super::{BasisProposer, Context, Proposal};
use crate::error::Result;
use crate::linalg::vector::as_slices;
use crate::regression::covariates::{MAX_ADDITIVE_COLUMNS, scale_rank};
use crate::runtime::ExecutionContext;

/// The most subsets that one round proposes.
const MAX_SUBSETS: usize = 4;
/// The bandwidth and rank of a kernel on one column: in a wide basis, and for a pattern.
const COARSE_KERNEL: (f64, usize) = (1.6, 12);
const FINE_KERNEL: (f64, usize) = (0.4, 30);
/// The rank of a kernel on several columns.
const JOINT_RANK: usize = 56;
/// In a wide basis, this many columns get a coarse kernel in each of the first two rounds.
const COARSE_COLUMNS_PER_ROUND: usize = MAX_ADDITIVE_COLUMNS / 2;
const SEARCH_COST: f64 = 1.0;

#[derive(Default)]
pub(super) struct SubsetKernelProposer {
    coarse_columns: Vec<usize>,
    proposed_subsets: Vec<Vec<usize>>,
}

impl BasisProposer for SubsetKernelProposer {
    fn propose(&mut self, ctx: &ExecutionContext, context: &Context) -> Result<Vec<Proposal>> {
        let covariates = context.basis.covariates;
        let compute_kernel = |subset: &[usize], (bandwidth, rank)| {
            let points: Vec<_> = subset
                .iter()
                .flat_map(|&j| as_slices(&covariates.columns[j].coordinates))
                .collect();
            covariates.compute_kernel(
                ctx,
                &points,
                bandwidth,
                scale_rank(rank, covariates.row_count()),
            )
        };
        let mut proposals = Vec::new();
        if covariates.column_count() > MAX_ADDITIVE_COLUMNS
            && self.coarse_columns.len() < MAX_ADDITIVE_COLUMNS
            && context.has_signal
        {
            let singles = context.patterns.iter().filter(|pattern| pattern.columns.len() == 1);
            let is_new =
                |j: &usize| covariates.columns[*j].is_ordered() && !self.coarse_columns.contains(j);
            let columns: Vec<usize> = singles
                .map(|pattern| pattern.columns[0])
                .filter(is_new)
                .take(COARSE_COLUMNS_PER_ROUND)
                .collect();
            let groups = columns
                .iter()
                .map(|&j| compute_kernel(&[j], COARSE_KERNEL))
                .collect::<Result<Vec<_>>>()?;
            proposals.extend((!groups.is_empty()).then(|| Proposal::new(groups, 0.0)));
            self.coarse_columns.extend(columns);
        }
        for subset in context.find_significant_subsets(MAX_SUBSETS) {
            if !self.proposed_subsets.iter().any(|earlier| earlier == subset) {
                self.proposed_subsets.push(subset.to_vec());
                let is_interaction = subset.len() > 1;
                let kernel = if is_interaction {
                    ((subset.len() as f64).sqrt(), JOINT_RANK)
                } else {
                    FINE_KERNEL
                };
                proposals.push(Proposal {
                    is_interaction,
                    ..Proposal::new(vec![compute_kernel(subset, kernel)?], SEARCH_COST)
                });
            }
        }
        Ok(proposals)
    }
}
