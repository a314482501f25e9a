//! The permutations under which the null hypothesis leaves the data's distribution unchanged.

use super::batch::PermutationLayout;
use super::enumerator::PermutationCount;
use super::sampler::{PermutationSampler, PermutationSet};
use crate::error::Result;
use crate::input::{Partition, factorize_codes};
use crate::rng::Pcg64U32Stream;
use crate::runtime::ExecutionContext;

/// What a permutation rearranges.
#[derive(Clone)]
pub(crate) enum PermutationTarget {
    /// The rows' group labels. The rows stay in input order.
    Labels(Vec<u32>),
    /// The rows of every block but one, which may first be put in any order.
    Rows { row_count: usize, block_count: usize },
}

/// Which permutations of the target are allowed.
#[derive(Clone)]
enum Restriction {
    None,
    /// Each row stays within its stratum.
    Strata(Vec<u32>),
    /// Each block is a time series, and is shifted circularly.
    CircularShifts,
    /// The two labels are signs, and half of the rows get each.
    SignFlips,
}

#[derive(Clone)]
pub(crate) struct PermutationDesign {
    target: PermutationTarget,
    restriction: Restriction,
}

impl PermutationDesign {
    /// All permutations of `target`, or those within `strata`.
    pub fn new(target: PermutationTarget, strata: Option<Vec<u32>>) -> Self {
        Self { target, restriction: strata.map_or(Restriction::None, Restriction::Strata) }
    }

    pub fn from_series(row_count: usize, block_count: usize) -> Self {
        let target = PermutationTarget::Rows { row_count, block_count };
        Self { target, restriction: Restriction::CircularShifts }
    }

    pub fn from_sign_flips(row_count: usize) -> Self {
        let signs = (0..row_count).map(|row| u32::from(2 * row >= row_count)).collect();
        Self { target: PermutationTarget::Labels(signs), restriction: Restriction::SignFlips }
    }

    pub fn row_count(&self) -> usize {
        match &self.target {
            PermutationTarget::Labels(labels) => labels.len(),
            PermutationTarget::Rows { row_count, .. } => *row_count,
        }
    }

    pub fn block_count(&self) -> usize {
        match self.target {
            PermutationTarget::Labels(_) => 1,
            PermutationTarget::Rows { block_count, .. } => block_count,
        }
    }

    pub fn count_groups(&self) -> usize {
        let PermutationTarget::Labels(labels) = &self.target else { return 0 };
        labels.iter().max().map_or(0, |&max_label| max_label as usize + 1)
    }

    pub fn strata(&self) -> Option<&[u32]> {
        if let Restriction::Strata(strata) = &self.restriction { Some(strata) } else { None }
    }

    /// Whether all permutations are allowed. Exact null moments, cycles and the approximation hold
    /// for no other design.
    pub fn is_unrestricted(&self) -> bool {
        matches!(self.restriction, Restriction::None)
    }

    pub fn is_serial(&self) -> bool {
        matches!(self.restriction, Restriction::CircularShifts)
    }

    /// The layout with rows and blocks in input order.
    pub fn default_layout(&self) -> PermutationLayout {
        PermutationLayout::from_input_order(self.row_count(), self.block_count())
    }

    /// Samples uniformly with `rng`, for rows and blocks in the order of `layout`. Without `rng` it
    /// enumerates every permutation, except that circular shifts omit the identity. Also returns
    /// the layout in which to read the permutations.
    pub fn create_sampler(
        &self,
        layout: PermutationLayout,
        rng: Option<Pcg64U32Stream>,
    ) -> (PermutationSampler, PermutationLayout) {
        let Partition { members: rows, sizes } = self.group_by_stratum(layout.fixed_rows);
        let set = match &self.target {
            PermutationTarget::Labels(labels) => PermutationSet {
                template: rows.iter().map(|&row| labels[row as usize]).collect(),
                segment_lengths: sizes,
                output_indices: (!rows.is_sorted()).then(|| rows.clone()),
            },
            PermutationTarget::Rows { block_count, .. } => PermutationSet {
                template: rows.repeat(block_count - 1),
                segment_lengths: sizes.repeat(block_count - 1),
                output_indices: None,
            },
        };
        let sampler = match self.restriction {
            Restriction::CircularShifts => PermutationSampler::from_shifts(set, rng),
            _ => PermutationSampler::new(set, rng),
        };
        (sampler, PermutationLayout { fixed_rows: rows, ..layout })
    }

    /// As [`Self::create_sampler`], for cycles. The first permutation is also applied to the fixed
    /// rows, so that the first cycle starts with the observed pairing.
    pub fn create_cycle_sampler(
        &self,
        ctx: &ExecutionContext,
        layout: PermutationLayout,
        rng: Pcg64U32Stream,
    ) -> Result<(PermutationSampler, PermutationLayout)> {
        let (sampler, layout) = self.create_sampler(layout, Some(rng));
        let segment_lengths = vec![self.row_count()];
        let set =
            PermutationSet { template: layout.fixed_rows, segment_lengths, output_indices: None };
        let fixed_rows = PermutationSampler::new(set, Some(rng)).sample_one(ctx)?;
        Ok((sampler, PermutationLayout { fixed_rows, ..layout }))
    }

    /// Counts the permutations that always tie with the data, the identity included: groups that
    /// have equal sizes in every stratum may exchange labels.
    pub fn count_symmetries(&self) -> f64 {
        let PermutationTarget::Labels(labels) = &self.target else { return 1.0 };
        let collect_strata = |rows: &[u32]| {
            let get_stratum = |&row: &u32| self.strata().map_or(0, |strata| strata[row as usize]);
            let mut strata: Vec<u32> = rows.iter().map(get_stratum).collect();
            strata.sort_unstable();
            strata
        };
        let mut groups: Vec<_> =
            Partition::from_codes(labels).iter_classes().map(collect_strata).collect();
        groups.sort_unstable();
        groups.chunk_by(PartialEq::eq).flat_map(|equal| 1..=equal.len()).map(|k| k as f64).product()
    }

    /// Groups `rows` by stratum, with the strata in order of first appearance.
    fn group_by_stratum(&self, rows: Vec<u32>) -> Partition {
        let Some(strata) = self.strata() else {
            return Partition { sizes: vec![rows.len()], members: rows };
        };
        let codes = factorize_codes(rows.iter().map(|&row| strata[row as usize]));
        let indices = Partition::from_codes(&codes);
        let members = indices.members.iter().map(|&index| rows[index as usize]).collect();
        Partition { members, ..indices }
    }

    /// Whether it allows at least `min_size` permutations.
    pub fn has_size(&self, min_size: u128) -> bool {
        self.count_permutations().exact.is_none_or(|size| size >= min_size)
    }

    pub fn count_permutations(&self) -> PermutationCount {
        if self.is_serial() {
            return PermutationCount::from_power(self.row_count(), self.block_count() - 1);
        }
        match (&self.target, self.strata().map(Partition::from_codes)) {
            (PermutationTarget::Labels(labels), None) => {
                let mut sizes = vec![0; self.count_groups()];
                labels.iter().for_each(|&label| sizes[label as usize] += 1);
                PermutationCount::from_multinomial(sizes.into_iter())
            }
            (PermutationTarget::Labels(labels), Some(strata)) => {
                strata.iter_classes().fold(PermutationCount::ONE, |count, rows| {
                    let mut codes: Vec<_> = rows.iter().map(|&row| labels[row as usize]).collect();
                    codes.sort_unstable();
                    let sizes = codes.chunk_by(PartialEq::eq).map(<[u32]>::len);
                    count * PermutationCount::from_multinomial(sizes)
                })
            }
            (&PermutationTarget::Rows { row_count, block_count }, strata) => {
                let sizes = strata.map_or(vec![row_count], |strata| strata.sizes);
                let factorials = sizes.into_iter().map(PermutationCount::from_factorial);
                let per_block = factorials.fold(PermutationCount::ONE, std::ops::Mul::mul);
                (1..block_count).fold(PermutationCount::ONE, |count, _| count * per_block)
            }
        }
    }

    /// The permutation that pairs the row `layout.fixed_rows[i]` with `items[(i - shift) mod n]`.
    pub fn apply_circular_shift(
        &self,
        layout: &PermutationLayout,
        items: &[u32],
        shift: usize,
    ) -> Vec<u32> {
        let (head, tail) = items.split_at(items.len() - shift);
        let mut shifted = [tail, head].concat();
        if let PermutationTarget::Labels(_) = self.target {
            let pairs = layout.fixed_rows.iter().zip(tail.iter().chain(head));
            pairs.for_each(|(&row, &label)| shifted[row as usize] = label);
        }
        shifted
    }
}
