//! The weights that turn a matrix's block sums into a statistic.

use std::borrow::Cow;
use std::ops::Index;

use ndarray::Array2;

use crate::backend::cyclic_fft::{BilinearForm, ShiftOperand};
use crate::error::Result;
use crate::inference::{MatrixSummary, NullMoments, ScoreModel};
use crate::numeric::{DoubleDouble, UNIT_ROUNDOFF, sum_compensated};
use crate::pairwise::{CenteredNorms, Matrix, UCentering};
use crate::runtime::ExecutionContext;

/// With more groups, a contrast that has one weight between all groups is not stored in full.
pub(super) const MAX_GROUPS_IN_FULL_TABLE: usize = 256;

/// A symmetric table over pairs of groups: a contrast's weights, or a matrix's block sums.
#[derive(Clone)]
pub(crate) enum GroupPairTable {
    Full(Array2<DoubleDouble>),
    /// All pairs of different groups share one cell: their common weight, or their joint sum.
    Diagonal {
        within: Vec<DoubleDouble>,
        between: DoubleDouble,
    },
}

impl GroupPairTable {
    /// The stored cells, in an order that depends only on the layout.
    pub fn iter_cells(&self) -> impl Iterator<Item = DoubleDouble> {
        let (cells, between) = match self {
            Self::Full(cells) => (cells.as_slice().unwrap_or_default(), None),
            Self::Diagonal { within, between } => (&within[..], Some(*between)),
        };
        cells.iter().copied().chain(between)
    }
}

impl Index<[usize; 2]> for GroupPairTable {
    type Output = DoubleDouble;

    fn index(&self, [a, b]: [usize; 2]) -> &DoubleDouble {
        match self {
            Self::Full(cells) => &cells[[a, b]],
            Self::Diagonal { within, .. } if a == b => &within[a],
            Self::Diagonal { between, .. } => between,
        }
    }
}

/// Defines a score: the sum, over ordered pairs of distinct rows, of the entry times the weight
/// w[a,b] of the rows' groups.
#[derive(Clone)]
pub(crate) struct Contrast {
    pub sizes: Vec<usize>,
    /// In extended precision, because the weighted sums cancel.
    pub weights: GroupPairTable,
}

impl Contrast {
    pub fn new(sizes: &[usize], get_weight: impl Fn(usize, usize) -> DoubleDouble) -> Self {
        let weights = Array2::from_shape_fn([sizes.len(); 2], |(a, b)| get_weight(a, b));
        Self { sizes: sizes.to_vec(), weights: GroupPairTable::Full(weights) }
    }

    /// A contrast with one weight `between` any two groups. Its memory is linear in the groups.
    pub fn from_diagonal(
        sizes: &[usize],
        within: Vec<DoubleDouble>,
        between: DoubleDouble,
    ) -> Self {
        if sizes.len() <= MAX_GROUPS_IN_FULL_TABLE {
            return Self::new(sizes, |a, b| if a == b { within[a] } else { between });
        }
        Self { sizes: sizes.to_vec(), weights: GroupPairTable::Diagonal { within, between } }
    }

    pub(super) fn score_block_sums(&self, sums: &GroupPairTable) -> f64 {
        let cells = self.weights.iter_cells().zip(sums.iter_cells());
        cells.map(|(weight, sum)| weight * sum).sum::<DoubleDouble>().to_f64()
    }

    /// The weight of every pair of different groups, if they all have the same one.
    fn find_common_weight(&self) -> Option<DoubleDouble> {
        let between = self.weights[[0, 1]];
        let GroupPairTable::Full(weights) = &self.weights else { return Some(between) };
        let mut cells = weights.indexed_iter();
        cells.all(|((a, b), &w)| a == b || (w - between).to_f64() == 0.0).then_some(between)
    }

    /// For each group a, the sum over all rows j of `transform` of w[a, group of j].
    fn sum_over_rows(&self, transform: impl Fn(DoubleDouble) -> DoubleDouble) -> Vec<DoubleDouble> {
        let row_count = self.sizes.iter().sum::<usize>();
        let sum_for_group = |(a, &size): (usize, &usize)| match &self.weights {
            GroupPairTable::Full(weights) => (weights.row(a).iter().zip(&self.sizes))
                .map(|(&weight, &size)| transform(weight) * size as f64)
                .sum(),
            GroupPairTable::Diagonal { within, between } => {
                transform(within[a]) * size as f64 + transform(*between) * (row_count - size) as f64
            }
        };
        self.sizes.iter().enumerate().map(sum_for_group).collect()
    }

    /// For a row of each group, the sum of its weights with all other rows.
    fn compute_row_totals(&self) -> Vec<DoubleDouble> {
        let totals = self.sum_over_rows(|weight| weight).into_iter().enumerate();
        totals.map(|(a, total)| total - self.weights[[a, a]]).collect()
    }

    /// The sum over rows of `get_term` of the row's group.
    fn sum_by_size(&self, get_term: impl Fn(usize) -> DoubleDouble) -> DoubleDouble {
        self.sizes.iter().enumerate().map(|(a, &size)| get_term(a) * size as f64).sum()
    }

    pub(super) fn find_largest_group(&self) -> usize {
        (0..self.sizes.len()).rev().max_by_key(|&group| self.sizes[group]).unwrap_or(0)
    }

    pub(super) fn find_max_weight(&self) -> f64 {
        self.weights.iter_cells().fold(0.0, |max, weight| weight.to_f64().abs().max(max))
    }

    /// Equivalent weights, for a matrix with zero row sums, that are zero for the largest group.
    pub(super) fn eliminate_largest_group(&self) -> Array2<f64> {
        let w = &self.weights;
        let z = self.find_largest_group();
        Array2::from_shape_fn([self.sizes.len(); 2], |(a, b)| {
            ((w[[a, b]] - w[[a, z]]) - (w[[z, b]] - w[[z, z]])).to_f64()
        })
    }

    /// Equivalent weights that are small between groups: zero, if the groups have equal sizes.
    pub(super) fn subtract_between_weight(&self) -> Array2<f64> {
        let w = &self.weights;
        Array2::from_shape_fn([self.sizes.len(); 2], |(a, b)| (w[[a, b]] - w[[0, 1]]).to_f64())
    }

    /// Each group's non-zero weight, if some equivalent weights are zero between all groups.
    pub(super) fn compute_within_group_weights(&self) -> Option<Vec<(usize, f64)>> {
        let weights = if self.sizes.len() == 2 {
            self.eliminate_largest_group().diag().to_vec()
        } else {
            let between = self.find_common_weight()?;
            (0..self.sizes.len()).map(|a| (self.weights[[a, a]] - between).to_f64()).collect()
        };
        Some(weights.into_iter().enumerate().filter(|&(_, weight)| weight != 0.0).collect())
    }

    /// The largest |t[a]|, where any of the equivalent weights above are w[a,b] + t[a] + t[b].
    pub(super) fn find_max_shift(&self) -> f64 {
        let w = &self.weights;
        let z = self.find_largest_group();
        let shifts = (0..self.sizes.len()).map(|a| w[[a, z]] - w[[z, z]].mul_power_of_two(0.5));
        shifts.fold(w[[0, 1]].to_f64().abs() / 2.0, |max, shift| shift.to_f64().abs().max(max))
    }

    /// Returns `(slopes, intercept)`, such that the score of the matrix a[i] + a[j] of
    /// `row_effects` is `intercept` plus the sum of a[i] `slopes[group of i]`.
    ///
    /// The largest group's slope is zero. With equal groups all are, so an outlier adds a constant.
    pub(super) fn compute_linear_part(&self, row_effects: &[f64]) -> (Vec<f64>, f64) {
        let totals = self.compute_row_totals();
        let base = totals[self.find_largest_group()];
        let slopes = totals.iter().map(|&total| 2.0 * (total - base).to_f64()).collect();
        (slopes, 2.0 * (base * sum_compensated(row_effects.iter().copied())).to_f64())
    }

    /// The score in the form for circular shifts: the weighted sum of U = M - a[i] - a[j], plus the
    /// linear part. That holds for any `row_effects` a, so their errors do not matter.
    pub(crate) fn to_bilinear_form<'m>(
        &self,
        matrix: &'m Matrix<'m>,
        row_effects: Cow<'m, [f64]>,
    ) -> BilinearForm<'m> {
        let k = self.sizes.len();
        let get_weight = |a: usize, b: usize| self.weights[[a, b]].to_f64();
        let labels = match self.find_common_weight() {
            Some(between) => ShiftOperand::DiagonalLabels {
                within: (0..k).map(|a| get_weight(a, a)).collect(),
                between: between.to_f64(),
            },
            None => ShiftOperand::Labels(Array2::from_shape_fn([k; 2], |(a, b)| get_weight(a, b))),
        };
        let row_magnitudes = self.sum_over_rows(|weight| weight.to_f64().abs().into());
        let max_magnitude =
            row_magnitudes.into_iter().map(DoubleDouble::to_f64).fold(0.0, f64::max);
        let effect_terms = 2.0 * max_magnitude * row_effects.iter().map(|a| a.abs()).sum::<f64>();
        // An entry of U has an error of one roundoff each of |U| and of |a[i] + a[j]|, and a weight
        // of one. The univariate score reads no entries, which adds one more roundoff of each.
        let bound =
            move |norms: [f64; 2]| 4.0 * UNIT_ROUNDOFF * (norms[0] * norms[1] + effect_terms);
        let (slopes, constant) = self.compute_linear_part(&row_effects);
        BilinearForm {
            linear: [row_effects.to_vec(), slopes],
            constant,
            operands: [ShiftOperand::Rows(matrix, row_effects), labels],
            bound_mismatch: Box::new(bound),
        }
    }

    /// The summary of the weights that the asymptotic approximation needs.
    pub(crate) fn compute_summary(&self, ctx: &ExecutionContext) -> Result<MatrixSummary> {
        MatrixSummary::from_groups(ctx, &self.sizes, |a, b| self.weights[[a, b]].to_f64())
    }

    /// The score as a random variable, from the `summaries` of a matrix and of the weights, and the
    /// matrix's off-diagonal `total`.
    pub(crate) fn build_approximation(
        &self,
        summaries: [MatrixSummary; 2],
        total: DoubleDouble,
    ) -> ScoreModel {
        let n = self.sizes.iter().sum::<usize>();
        let totals = self.compute_row_totals();
        ScoreModel {
            n,
            matrices: summaries.map(Into::into).into(),
            pair_weight: 1.0,
            row_weight: 2.0 * (n as f64 - 2.0),
            mean: (self.sum_by_size(|a| totals[a]) * total).to_f64()
                / (n as f64 * (n as f64 - 1.0)),
        }
    }

    /// The same for an explicit `matrix`.
    pub(super) fn approximate_matrix(
        &self,
        ctx: &ExecutionContext,
        matrix: &Matrix,
        centering: &UCentering,
    ) -> Result<ScoreModel> {
        let summary =
            MatrixSummary::from_matrix(ctx, matrix, centering, 1.0, &centering.row_effects)?;
        let total = sum_compensated(centering.row_sums.iter().copied());
        Ok(self.build_approximation([summary, self.compute_summary(ctx)?], total))
    }

    /// The score's moments under unrestricted permutation.
    pub(crate) fn compute_null_moments(&self, score: f64, matrix: CenteredNorms) -> NullMoments {
        let totals = self.compute_row_totals();
        let n = self.sizes.iter().sum::<usize>();
        let mean = self.sum_by_size(|a| totals[a]) / n as f64;
        let squares = self.sum_by_size(|a| (totals[a] - mean) * (totals[a] - mean));
        // The weights are U-centered too, with one row effect for each group.
        let effect_sum = mean * n as f64 / (2.0 * (n - 1) as f64);
        let effects: Vec<f64> =
            totals.iter().map(|&total| (total - effect_sum).to_f64() / (n as f64 - 2.0)).collect();
        let deviation = (-(mean * matrix.row_effect_sum).mul_power_of_two(2.0) + score).to_f64();
        let pair_norms = [matrix.norm, self.compute_residual_norm(&effects)];
        let row_norms = [matrix.row_effect_norm, 2.0 * squares.to_f64().sqrt()];
        NullMoments::new(n, deviation, pair_norms, row_norms)
    }

    /// The Frobenius norm of w[a,b] - effects[a] - effects[b] over pairs of distinct rows.
    fn compute_residual_norm(&self, effects: &[f64]) -> f64 {
        let sizes = &self.sizes;
        let sum_block = |a: usize, b: usize| {
            (sizes[a] * (sizes[b] - usize::from(a == b))) as f64
                * (self.weights[[a, b]].to_f64() - effects[a] - effects[b]).powi(2)
        };
        let GroupPairTable::Diagonal { between, .. } = self.weights else {
            let pairs = (0..sizes.len()).flat_map(|a| (0..sizes.len()).map(move |b| (a, b)));
            return pairs.map(|(a, b)| sum_block(a, b)).sum::<f64>().sqrt();
        };
        // Between groups a residual is r[a] + r[b], so running moments of r give all the pairs.
        let mut moments = [0.0; 3];
        let mut squares = 0.0;
        for (a, &size) in sizes.iter().enumerate() {
            let r = between.to_f64() / 2.0 - effects[a];
            let with_earlier = r * r * moments[0] + 2.0 * r * moments[1] + moments[2];
            squares += sum_block(a, a) + 2.0 * size as f64 * with_earlier;
            (0..3).for_each(|power| moments[power] += size as f64 * r.powi(power as i32));
        }
        squares.max(0.0).sqrt()
    }
}
