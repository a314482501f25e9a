//! The sums over one group's pairs, computed once for all the comparisons that contain its rows.

use std::sync::OnceLock;

use ndarray::Array2;

use super::block_sums::{CachedReferenceSums, GroupSums};
use super::contrast::{Contrast, GroupPairTable};
use super::submatrix::SubmatrixReader;
use super::witness::RowSumsByGroup;
use crate::error::Result;
use crate::numeric::{DoubleDouble, ScaleFactor, UNIT_ROUNDOFF};
use crate::pairwise::{Matrix, UCentering};
use crate::runtime::ExecutionContext;

/// The number of serialized values that precede the row sums.
const HEADER_LEN: usize = 8;

/// Everything that a comparison of two groups needs from the pairs within one of them.
pub(crate) struct WithinGroupSums {
    /// The unit of the matrix that was summed.
    unit: ScaleFactor,
    /// Whether its entries were a kernel minus 1.
    pub is_kernel_minus_one: bool,
    /// Over ordered pairs of distinct rows.
    total: DoubleDouble,
    squares: f64,
    max_abs_entry: f64,
    /// The norm of the U-centered matrix.
    norm: f64,
    row_sums: Vec<f64>,
}

impl WithinGroupSums {
    pub fn new(ctx: &ExecutionContext, matrix: &Matrix) -> Result<Self> {
        let _reservation = ctx.reserve_bytes(GroupSums::estimate_bytes(matrix.n(), 1))?;
        let sums = GroupSums::from_single_group(ctx, matrix)?;
        Ok(Self {
            unit: matrix.unit,
            is_kernel_minus_one: matrix.is_kernel_minus_one(),
            total: sums.block_sums[[0, 0]],
            squares: sums.squares,
            max_abs_entry: sums.max_abs_entry,
            norm: sums.compute_centered_norms(ctx)?.norm,
            row_sums: sums.centering.row_sums,
        })
    }

    pub fn count_serialized_values(row_count: usize) -> usize {
        HEADER_LEN + row_count
    }

    pub fn serialize_values(&self) -> impl Iterator<Item = f64> {
        let (mantissa, exponent) = split_scale(self.unit);
        let [high, low] = self.split_total();
        let flag = self.is_kernel_minus_one.into();
        let Self { squares, max_abs_entry, norm, .. } = *self;
        let header: [f64; HEADER_LEN] =
            [mantissa, exponent.into(), flag, high, low, squares, max_abs_entry, norm];
        header.into_iter().chain(self.row_sums.iter().copied())
    }

    pub fn from_serialized(values: &[f64]) -> Option<Self> {
        let (&[mantissa, exponent, flag, high, low, squares, max_abs_entry, norm], row_sums) =
            values.split_first_chunk::<HEADER_LEN>()?;
        Some(Self {
            unit: ScaleFactor::from_f64(mantissa) * ScaleFactor::from_exponent(exponent as i32),
            is_kernel_minus_one: flag != 0.0,
            total: DoubleDouble::from_sum(high, low),
            squares,
            max_abs_entry,
            norm,
            row_sums: row_sums.to_vec(),
        })
    }

    fn split_total(&self) -> [f64; 2] {
        [self.total.to_f64(), (self.total - self.total.to_f64()).to_f64()]
    }

    /// The result of [`GroupSums::new`] for two consecutive groups, of which `self` has the sums of
    /// `group`. Reads only the entries in the other group's rows.
    pub fn extend_with_group<'m>(
        &self,
        ctx: &ExecutionContext,
        matrix: &'m Matrix<'m>,
        group: usize,
        contrast: Contrast,
        needs_row_sums: bool,
    ) -> Result<GroupSums<'m>> {
        let ranges = [0..contrast.sizes[0], contrast.sizes[0]..matrix.n()];
        let [reference_rows, other_rows] = [group, 1 - group].map(|k| ranges[k].clone());
        let others = &matrix.source.row_indices[other_rows.clone()];
        let reader = SubmatrixReader::new(matrix);
        let within = reader.sum_within(ctx, others)?;
        let between =
            reader.sum_between(ctx, others, &matrix.source.row_indices[reference_rows.clone()])?;

        let [from, to] = [self.unit, matrix.unit].map(split_scale);
        let scale =
            ScaleFactor::from_f64(from.0 / to.0) * ScaleFactor::from_exponent(from.1 - to.1);
        let cached_sums: Vec<f64> =
            self.row_sums.iter().map(|&sum| scale.scale_value(sum)).collect();
        let [high, low] = self.split_total().map(|value| scale.scale_value(value));
        let mut sums = Array2::from_elem((2, 2), between.total);
        sums[[group; 2]] = DoubleDouble::from_sum(high, low);
        sums[[1 - group; 2]] = within.total.mul_power_of_two(2.0);

        // Each row's sums with the reference and with the other group, then put in group order.
        let (other_sums, reference_sums) = between.row_sums.split_at(others.len());
        let rows =
            cached_sums.iter().zip(reference_sums).chain(other_sums.iter().zip(&within.row_sums));
        let mut rows: Vec<[f64; 2]> = rows.map(|(&a, &b)| [a, b]).collect();
        if group == 1 {
            rows.rotate_left(reference_rows.len());
            rows.iter_mut().for_each(|sums| sums.reverse());
        }
        let totals = rows.iter().map(|sums| sums[0] + sums[1]).collect();
        let max_computed = within.norms.max_abs.max(between.norms.max_abs);
        Ok(GroupSums {
            matrix,
            contrast,
            centering: UCentering::from_row_sums(totals),
            block_sums: GroupPairTable::Full(sums),
            max_abs_entry: scale.scale_value(self.max_abs_entry).max(max_computed),
            squares: (scale * scale).scale_value(self.squares)
                + 2.0 * (within.norms.squares + between.norms.squares).to_f64(),
            centered_norms: OnceLock::new(),
            row_sums_by_group: needs_row_sums.then_some(RowSumsByGroup(rows)),
            cached: Some(CachedReferenceSums {
                reference_rows,
                other_rows,
                row_effects: UCentering::from_row_sums(cached_sums).row_effects,
                norm: scale.scale_value(self.norm),
                // A unit raised to a power has 3 roundings. Their ratio and its use have 3 more.
                relative_error: if split_scale(scale).0 == 0.5 { 0.0 } else { 9.0 * UNIT_ROUNDOFF },
            }),
        })
    }

    /// The result of [`GroupSums::new`] for the same rows in two consecutive groups. Row i of
    /// `matrix` is row `indices[i]` of `self`. The sum within the second group is not read: it is
    /// the grand total minus the others, a difference that is accurate in double-double.
    pub fn split_into_groups<'m>(
        &self,
        ctx: &ExecutionContext,
        matrix: &'m Matrix<'m>,
        indices: &[u32],
        contrast: Contrast,
        needs_row_sums: bool,
    ) -> Result<GroupSums<'m>> {
        let n = matrix.n();
        let (first, second) = matrix.source.row_indices.split_at(contrast.sizes[0]);
        let within = SubmatrixReader::new(matrix).sum_within(ctx, first)?;
        let between = SubmatrixReader::new(matrix).sum_between(ctx, first, second)?;
        let mut sums = Array2::from_elem((2, 2), between.total);
        sums[[0, 0]] = within.total.mul_power_of_two(2.0);
        sums[[1, 1]] = self.total - (within.total + between.total).mul_power_of_two(2.0);
        let totals: Vec<f64> = indices.iter().map(|&index| self.row_sums[index as usize]).collect();
        let first_sums = [&within.row_sums[..], &between.row_sums[first.len()..]];
        let by_group =
            needs_row_sums.then(|| RowSumsByGroup::from_totals(0, &first_sums.concat(), &totals));
        let centering = UCentering::from_row_sums(totals);
        Ok(GroupSums {
            matrix,
            contrast,
            cached: Some(CachedReferenceSums {
                reference_rows: 0..n,
                other_rows: n..n,
                row_effects: centering.row_effects.clone(),
                norm: self.norm,
                relative_error: 0.0,
            }),
            centering,
            block_sums: GroupPairTable::Full(sums),
            max_abs_entry: self.max_abs_entry,
            squares: self.squares,
            centered_norms: OnceLock::new(),
            row_sums_by_group: by_group,
        })
    }
}

/// The mantissa, in [1/2, 1), and the binary exponent.
fn split_scale(scale: ScaleFactor) -> (f64, i32) {
    let exponent = scale.get_exponent();
    ((scale * ScaleFactor::from_exponent(-exponent)).scale_value(1.0), exponent)
}
