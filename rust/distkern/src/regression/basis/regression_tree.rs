//! Regression trees, grown one level at a time, whose nodes are conjunctions of threshold rules.

use crate::error::Result;
use crate::linalg::vector::TIE_TOLERANCE;
use crate::regression::axis::Axis;
use crate::runtime::ExecutionContext;

const MAX_DEPTH: usize = 7;
const MAX_OBLIVIOUS_LEAVES: usize = 128;
/// The reduction in the sum of squares, in noise variances, for which a leaf is split.
const MIN_SPLIT_GAIN: f64 = 6.5;

/// Holds for the rows whose rank on an axis is at least, or is below, a threshold.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Condition {
    pub axis: usize,
    pub is_above: bool,
    pub threshold: u32,
}

/// A conjunction of conditions, sorted and with no redundant one.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rule(pub Vec<Condition>);

impl Condition {
    pub fn negate(self) -> Self {
        Self { is_above: !self.is_above, ..self }
    }

    pub fn holds(self, axes: &[&Axis], row: usize) -> bool {
        (axes[self.axis].ranks[row] >= self.threshold) == self.is_above
    }
}

impl Rule {
    /// Replaces any condition that bounds the same axis on the same side.
    pub fn with_condition(&self, condition: Condition) -> Self {
        let mut conditions = self.0.clone();
        conditions
            .retain(|other| (other.axis, other.is_above) != (condition.axis, condition.is_above));
        conditions.push(condition);
        conditions.sort();
        Self(conditions)
    }

    pub fn without_condition(&self, condition: Condition) -> Self {
        Self(self.0.iter().copied().filter(|&other| other != condition).collect())
    }

    pub fn split(&self, condition: Condition) -> [Self; 2] {
        [condition.negate(), condition].map(|side| self.with_condition(side))
    }

    pub fn compute_indicator(&self, axes: &[&Axis]) -> Vec<f64> {
        let mut indicator = vec![1.0; axes[0].ranks.len()];
        for condition in &self.0 {
            for (value, &rank) in indicator.iter_mut().zip(&axes[condition.axis].ranks) {
                *value =
                    if (rank >= condition.threshold) == condition.is_above { *value } else { 0.0 };
            }
        }
        indicator
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Split {
    pub gain: f64,
    pub condition: Option<Condition>,
}

impl Split {
    fn update(&mut self, gain: f64, axis: usize, threshold: u32) {
        if gain > self.gain * (1.0 + TIE_TOLERANCE) + 1e-12 {
            *self = Self { gain, condition: Some(Condition { axis, is_above: true, threshold }) };
        }
    }
}

/// A partition of the rows into leaves.
pub(super) struct Tree<'t> {
    axes: &'t [&'t Axis],
    values: &'t [f64],
    pub leaves: Vec<Rule>,
    row_leaves: Vec<u16>,
    /// The root's descendants.
    pub nodes: Vec<Rule>,
}

impl<'t> Tree<'t> {
    pub fn new(axes: &'t [&'t Axis], values: &'t [f64]) -> Self {
        Self {
            axes,
            values,
            leaves: vec![Rule::default()],
            row_leaves: vec![0; values.len()],
            nodes: Vec::new(),
        }
    }

    /// Each leaf's number of rows and mean.
    fn summarize_leaves(&self) -> Vec<(f64, f64)> {
        let mut sums = vec![(0.0, 0.0); self.leaves.len()];
        for (&leaf, value) in self.row_leaves.iter().zip(self.values) {
            sums[leaf as usize].0 += 1.0;
            sums[leaf as usize].1 += value;
        }
        sums.into_iter().map(|(count, sum): (f64, f64)| (count, sum / count.max(1.0))).collect()
    }

    pub fn compute_residuals(&self) -> Vec<f64> {
        let leaves = self.summarize_leaves();
        self.row_leaves
            .iter()
            .zip(self.values)
            .map(|(&leaf, value)| value - leaves[leaf as usize].1)
            .collect()
    }

    /// The best split on one of `axes` for each leaf, and the best one for all leaves together.
    pub fn find_splits(
        &self,
        ctx: &ExecutionContext,
        axes: impl Iterator<Item = usize>,
    ) -> Result<(Vec<Split>, Split)> {
        /// The rows of a leaf so far: their count, centered sum, gain as a split, and last rank.
        #[derive(Clone, Copy, Default)]
        struct Prefix {
            count: f64,
            sum: f64,
            gain: f64,
            rank: u32,
        }
        let leaves = self.summarize_leaves();
        let mut splits = vec![Split::default(); leaves.len()];
        let mut common = Split::default();
        for index in axes {
            ctx.check_cancelled()?;
            let axis = self.axes[index];
            let mut prefixes = vec![Prefix::default(); leaves.len()];
            let mut total_gain = 0.0;
            let mut previous_rank = 0;
            for &row in &axis.order {
                let rank = axis.ranks[row as usize];
                let leaf = self.row_leaves[row as usize] as usize;
                let prefix = &mut prefixes[leaf];
                if rank != prefix.rank {
                    splits[leaf].update(prefix.gain, index, rank);
                }
                if rank != previous_rank {
                    common.update(total_gain, index, rank);
                }
                let (size, mean) = leaves[leaf];
                let count = prefix.count + 1.0;
                let sum = prefix.sum + self.values[row as usize] - mean;
                let gain =
                    if count < size { sum * sum * size / (count * (size - count)) } else { 0.0 };
                total_gain += gain - prefix.gain;
                *prefix = Prefix { count, sum, gain, rank };
                previous_rank = rank;
            }
        }
        Ok((splits, common))
    }

    /// Applies to each leaf its entry of `conditions`, unless that leaves one side empty.
    pub fn split_leaves(&mut self, conditions: &[Option<Condition>]) {
        let mut counts = vec![[0, 0]; conditions.len()];
        let get_side = |row: usize, leaf: usize| {
            conditions[leaf].is_some_and(|condition| condition.holds(self.axes, row))
        };
        for (row, &leaf) in self.row_leaves.iter().enumerate() {
            counts[leaf as usize][usize::from(get_side(row, leaf as usize))] += 1;
        }
        let mut upper_leaves: Vec<u16> = (0..conditions.len() as u16).collect();
        for (leaf, condition) in
            conditions.iter().enumerate().filter(|(leaf, _)| !counts[*leaf].contains(&0))
        {
            let [lower, upper] = self.leaves[leaf].split(condition.expect("both sides have rows"));
            self.nodes.extend([lower.clone(), upper.clone()]);
            upper_leaves[leaf] = self.leaves.len() as u16;
            self.leaves[leaf] = lower;
            self.leaves.push(upper);
        }
        for (row, leaf) in self.row_leaves.iter_mut().enumerate() {
            if get_side(row, *leaf as usize) {
                *leaf = upper_leaves[*leaf as usize];
            }
        }
    }

    /// CART (Breiman and others 1984), without pruning. Stops at `max_leaves`.
    pub fn grow(
        &mut self,
        ctx: &ExecutionContext,
        noise_variance: f64,
        max_leaves: usize,
    ) -> Result<()> {
        for _ in 0..MAX_DEPTH {
            let (splits, _) = self.find_splits(ctx, 0..self.axes.len())?;
            let conditions: Vec<_> = splits
                .iter()
                .map(|split| {
                    split.condition.filter(|_| split.gain > MIN_SPLIT_GAIN * noise_variance)
                })
                .collect();
            if conditions.iter().all(Option::is_none) || self.leaves.len() >= max_leaves {
                break;
            }
            self.split_leaves(&conditions);
        }
        Ok(())
    }

    /// An oblivious tree on `columns`: each split applies to all leaves, which makes a grid. It
    /// starts from their medians, because a parity or a chessboard rewards no first split.
    pub fn grow_oblivious(
        &mut self,
        ctx: &ExecutionContext,
        noise_variance: f64,
        columns: &[usize],
    ) -> Result<()> {
        for &axis in columns {
            let median = Condition {
                axis,
                is_above: true,
                threshold: self.axes[axis].distinct_count as u32 / 2,
            };
            self.split_leaves(&vec![Some(median); self.leaves.len()]);
        }
        while self.leaves.len() <= MAX_OBLIVIOUS_LEAVES / 2 {
            let (_, common) = self.find_splits(ctx, columns.iter().copied())?;
            if common.gain <= (MIN_SPLIT_GAIN + self.leaves.len() as f64 / 2.0) * noise_variance {
                break;
            }
            self.split_leaves(&vec![common.condition; self.leaves.len()]);
        }
        Ok(())
    }
}
