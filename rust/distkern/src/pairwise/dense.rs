//! Public functions that materialize a distance or Gram matrix.

use ndarray::Array2;

use super::construction::MatrixKind;
use super::matrix::Matrix;
use crate::error::{Result, require_rows};
use crate::input::{Block, select_complete_rows};
use crate::options::Options;
use crate::simd::LANES;

/// Returns the distances of `x`, raised to its exponent. Of the options, those on threads, memory,
/// missing values and monitoring apply.
///
/// ```
/// use distkern::{Options, distance_matrix, ndarray::array};
///
/// let offset_rows = array![[1e8, 0.0], [1e8 + 1.0, 0.0]];
/// assert_eq!(distance_matrix(&offset_rows, &Options::default())?, array![[0.0, 1.0], [1.0, 0.0]]);
/// # Ok::<(), distkern::Error>(())
/// ```
pub fn distance_matrix<'a>(x: impl Into<Block<'a>>, options: &Options) -> Result<Array2<f64>> {
    materialize_matrix(x.into(), MatrixKind::Distance, options)
}

/// Returns the Gram matrix of `x`, under its kernel and bandwidth. Options apply as for
/// [`distance_matrix`].
///
/// ```
/// use distkern::{Options, gram_matrix, ndarray::array};
///
/// let gram = gram_matrix(&array![0.0, 3.0], &Options::default())?;
/// assert!((gram[[0, 1]] - (-0.5f64).exp()).abs() < 1e-15);
/// # Ok::<(), distkern::Error>(())
/// ```
pub fn gram_matrix<'a>(x: impl Into<Block<'a>>, options: &Options) -> Result<Array2<f64>> {
    materialize_matrix(x.into(), MatrixKind::Kernel, options)
}

fn materialize_matrix(block: Block, kind: MatrixKind, options: &Options) -> Result<Array2<f64>> {
    let block = block.with_name("x");
    options.run_with_context(|ctx| {
        let rows = select_complete_rows(ctx, &[&block], &[], options.nan_policy)?;
        let n = rows.len();
        require_rows("x", n, 1)?;
        let _reservation = ctx.reserve_bytes((n * n).saturating_mul(size_of::<f64>()))?;
        let mut matrix = Matrix::new(ctx, &block, &rows, kind)?;
        matrix.remove_kernel_offset();
        let [a, b, c] = matrix.unit.split_factors();
        let mut result = Array2::zeros((n, n));
        let panels = result.axis_chunks_iter_mut(ndarray::Axis(0), LANES);
        let cost_ns = 4.0 * matrix.estimate_cost_ns(n * n);
        let columns = &matrix.source.row_indices;
        matrix.for_each_row_panel(ctx, (columns, cost_ns), panels, |panel, _, offset, tile| {
            for (lane, mut row) in panel.rows_mut().into_iter().enumerate() {
                for (j, lanes) in tile.iter().enumerate() {
                    row[offset + j] = lanes[lane] * a * b * c;
                }
            }
        })?;
        Ok(result)
    })
}
