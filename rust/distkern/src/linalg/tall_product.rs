//! Matrix products in which one dimension is the number of rows.
//!
//! Tasks depend on the data's size alone and are joined in order, so no sum depends on the threads.

use std::ops::Range;

use faer::{Mat, MatRef};

use super::dense::{add_lower_gram, add_product};
use super::feature_matrix::FeatureMatrix;
use super::vector::add_scaled;
use crate::error::Result;
use crate::numeric::dot;
use crate::runtime::ExecutionContext;
use crate::simd::vectorized;

/// Rows in a panel: few enough that a few hundred columns of them stay in cache.
const PANEL_ROWS: usize = 256;
/// A sum over rows is split into at most this many tasks, each of which holds a partial sum.
const MAX_PARTIAL_SUMS: usize = 8;
/// A product with up to this many columns is memory-bound, so the other factor is read in place.
const MAX_THIN_WIDTH: usize = 8;
const THIN_PANEL_ROWS: usize = 1024;
const MULTIPLICATION_COST_NS: f64 = 0.04;

fn split_panels(rows: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    rows.clone().step_by(size).map(move |start| start..rows.end.min(start + size))
}

fn pack_panel<'s>(
    columns: &[&[f64]],
    panel: Range<usize>,
    buffer: &'s mut [f64],
) -> MatRef<'s, f64> {
    let packed = &mut buffer[..panel.len() * columns.len()];
    for (column, output) in columns.iter().zip(packed.chunks_exact_mut(panel.len())) {
        output.copy_from_slice(&column[panel.clone()]);
    }
    MatRef::from_column_major_slice(packed, panel.len(), columns.len())
}

/// A `right`, where `fill_panel` writes any range of the rows of A in column-major order.
pub(crate) fn multiply_by_panels(
    ctx: &ExecutionContext,
    row_count: usize,
    fill_panel: &(dyn Fn(Range<usize>, &mut [f64]) + Sync),
    right: MatRef<f64>,
) -> Result<FeatureMatrix> {
    let (depth, width) = right.shape();
    let mut product = FeatureMatrix::zeros(ctx, row_count, width)?;
    let mut remainder = product.view_mut();
    let mut tasks = Vec::new();
    for panel in split_panels(0..row_count, PANEL_ROWS) {
        let (output, below) = remainder.split_at_row_mut(panel.len());
        tasks.push((panel, output));
        remainder = below;
    }
    let cost_ns = MULTIPLICATION_COST_NS * (row_count * depth * (width + 8)) as f64;
    let buffer_length = PANEL_ROWS.min(row_count) * depth;
    let _buffers =
        ctx.reserve_bytes(ctx.worker_count().min(tasks.len()) * buffer_length * size_of::<f64>())?;
    let create_buffer = || Ok(vec![0.0; buffer_length]);
    ctx.map_with_scratch(tasks, cost_ns, create_buffer, |_, buffer, (panel, output)| {
        let packed = &mut buffer[..panel.len() * depth];
        fill_panel(panel.clone(), packed);
        add_product(output, MatRef::from_column_major_slice(packed, panel.len(), depth), right);
        Ok(())
    })?;
    Ok(product)
}

/// A `right`, where A has one or more `columns`.
pub(crate) fn combine_columns(
    ctx: &ExecutionContext,
    columns: &[&[f64]],
    right: MatRef<f64>,
) -> Result<FeatureMatrix> {
    let row_count = columns[0].len();
    if right.ncols() > MAX_THIN_WIDTH {
        let fill_panel = |panel, buffer: &mut [f64]| _ = pack_panel(columns, panel, buffer);
        return multiply_by_panels(ctx, row_count, &fill_panel, right);
    }
    let mut product = FeatureMatrix::zeros(ctx, row_count, right.ncols())?;
    for panel in split_panels(0..row_count, THIN_PANEL_ROWS) {
        ctx.check_cancelled()?;
        vectorized!(ctx.simd_level, _simd => {
            for (i, column) in columns.iter().enumerate() {
                for (j, sums) in product.columns_mut().enumerate() {
                    add_scaled(&mut sums[panel.clone()], right[(i, j)], &column[panel.clone()]);
                }
            }
        });
    }
    Ok(product)
}

/// A' B, from the columns of A and of B.
pub(crate) fn compute_cross_product(
    ctx: &ExecutionContext,
    left: &[&[f64]],
    right: &[&[f64]],
) -> Result<Mat<f64>> {
    if right.len() > MAX_THIN_WIDTH {
        return sum_over_panels(ctx, left, Some(right));
    }
    let mut product = Mat::zeros(left.len(), right.len());
    for panel in split_panels(0..left[0].len(), THIN_PANEL_ROWS) {
        ctx.check_cancelled()?;
        vectorized!(ctx.simd_level, _simd => {
            for (i, a) in left.iter().enumerate() {
                for (j, b) in right.iter().enumerate() {
                    product[(i, j)] += dot(&a[panel.clone()], &b[panel.clone()]);
                }
            }
        });
    }
    Ok(product)
}

/// A' A, from the columns of A.
pub(crate) fn compute_gram(ctx: &ExecutionContext, columns: &[&[f64]]) -> Result<Mat<f64>> {
    let mut gram = sum_over_panels(ctx, columns, None)?;
    for j in 0..columns.len() {
        (0..j).for_each(|i| gram[(i, j)] = gram[(j, i)]);
    }
    Ok(gram)
}

/// Without `right`, computes the lower triangle of the product of `left` with itself.
fn sum_over_panels(
    ctx: &ExecutionContext,
    left: &[&[f64]],
    right: Option<&[&[f64]]>,
) -> Result<Mat<f64>> {
    let height = left.len();
    let width = right.unwrap_or(left).len();
    let row_count = left.first().map_or(0, |column| column.len());
    let task_rows = row_count.div_ceil(MAX_PARTIAL_SUMS).next_multiple_of(2 * PANEL_ROWS).max(1);
    let cost_ns = MULTIPLICATION_COST_NS * (row_count * height * (width + 8)) as f64;
    let task_bytes = (height * width + PANEL_ROWS * (height + width)) * size_of::<f64>();
    let _partial_sums = ctx.reserve_bytes(row_count.div_ceil(task_rows) * task_bytes)?;
    let create_buffer = || Ok(vec![0.0; PANEL_ROWS * (height + right.map_or(0, <[_]>::len))]);
    let tasks = split_panels(0..row_count, task_rows);
    let sums = ctx.map_with_scratch(tasks, cost_ns, create_buffer, |ctx, buffer, rows| {
        let (left_buffer, right_buffer) = buffer.split_at_mut(PANEL_ROWS * height);
        let mut sum = Mat::zeros(height, width);
        for panel in split_panels(rows, PANEL_ROWS) {
            ctx.check_cancelled()?;
            let a = pack_panel(left, panel.clone(), left_buffer);
            match right.map(|right| pack_panel(right, panel, right_buffer)) {
                Some(b) => add_product(sum.as_mut(), a.transpose(), b),
                None => add_lower_gram(sum.as_mut(), a, 1.0),
            }
        }
        Ok(sum)
    })?;
    Ok(sums.into_iter().reduce(|a, b| a + b).unwrap_or_else(|| Mat::zeros(height, width)))
}
