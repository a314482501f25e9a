//! A U-centered matrix as a linear operator in O(n) memory, and its Rayleigh-Ritz projection.

use super::concentration::EntryPowerSums;
use super::sorted_column::SortedColumn;
use super::subspace::*;
use crate::error::Result;
use crate::pairwise::{
    Matrix, SortedValues, TILE_COLUMNS, TileSpan, UCentering, count_tile_tasks, for_each_tile,
};
use crate::runtime::ExecutionContext;
use crate::simd::*;

pub(super) struct UCenteredOperator<'m> {
    matrix: &'m Matrix<'m>,
    centering: &'m UCentering,
    column: Option<SortedColumn>,
}

impl<'m> UCenteredOperator<'m> {
    pub fn new(
        ctx: &ExecutionContext,
        matrix: &'m Matrix<'m>,
        centering: &'m UCentering,
    ) -> Result<Self> {
        let column = SortedValues::from_matrix(ctx, matrix)?
            .map(|sorted| SortedColumn::new(sorted, &centering.row_effects));
        Ok(Self { matrix, centering, column })
    }

    /// The entries of each of `columns` in up to sixteen `rows`. The diagonal is not zeroed: it
    /// holds the matrix's diagonal minus twice the row effects.
    pub fn read_entries(
        &self,
        ctx: &ExecutionContext,
        rows: &[u32],
        columns: &[u32],
    ) -> Result<Vec<LaneArray>> {
        let mut reader = self.matrix.create_reader()?;
        let mut entries = vec![[0.0; LANES]; columns.len()];
        reader.set_rows(rows);
        let tiles = columns.chunks(TILE_COLUMNS).zip(entries.chunks_mut(TILE_COLUMNS));
        for (step, (columns, tile)) in tiles.enumerate() {
            ctx.check_cancelled_every(64, step)?;
            reader.fill_tile(columns, tile);
            vectorized!(ctx.simd_level, simd => self.centering.center_tile(simd, rows, columns, tile));
        }
        Ok(entries)
    }

    /// One step of subspace iteration: U times `vectors`. Unless the matrix is of one sorted
    /// column, the product is summed only over `columns`, which must be ascending.
    pub fn iterate_subspace(
        &self,
        ctx: &ExecutionContext,
        vectors: &[LaneArray],
        columns: &[u32],
    ) -> Result<Vec<LaneArray>> {
        if let Some(column) = &self.column {
            return column.multiply_vectors(ctx, vectors);
        }
        let sampled: Vec<LaneArray> =
            columns.iter().map(|&column| vectors[column as usize]).collect();
        let [images] = self.multiply_tiles(ctx, columns, [&sampled], 2, None)?;
        Ok(images)
    }

    /// U times all of `vector_sets[0]` and the first batch of `vector_sets[1]`; and U's power sums.
    pub fn multiply_vectors(
        &self,
        ctx: &ExecutionContext,
        vector_sets: [&[LaneArray]; 2],
    ) -> Result<([Vec<LaneArray>; 2], EntryPowerSums)> {
        if let Some(column) = &self.column {
            let [first, second] = vector_sets.map(|vectors| column.multiply_vectors(ctx, vectors));
            return Ok(([first?, second?], column.compute_power_sums(ctx)?));
        }
        let mut sums = EntryPowerSums::default();
        let all_rows = &self.matrix.source.row_indices;
        Ok((self.multiply_tiles(ctx, all_rows, vector_sets, 3, Some(&mut sums))?, sums))
    }

    /// The given `columns` of U times `batch_count` batches of vectors, taken from `vector_sets` in
    /// order.
    fn multiply_tiles<const SETS: usize>(
        &self,
        ctx: &ExecutionContext,
        columns: &[u32],
        vector_sets: [&[LaneArray]; SETS],
        batch_count: usize,
        sums: Option<&mut EntryPowerSums>,
    ) -> Result<[Vec<LaneArray>; SETS]> {
        let mut images = vector_sets.map(|_| Vec::new());
        let n = self.matrix.n();
        let with_sums = sums.is_some();
        let work = (columns, self.matrix.estimate_cost_ns(n * columns.len()) * batch_count as f64);
        let zeros =
            std::iter::repeat((vec![[0.0; LANES]; batch_count * VECTOR_BATCH], [[0.0; LANES]; 5]));
        let row_panels = self.matrix.for_each_row_panel(ctx, work, zeros, |(images, powers), rows, first, tile| {
            let columns = &columns[first..][..tile.len()];
            let diagonal_start = columns.partition_point(|&column| column < rows[0]);
            vectorized!(ctx.simd_level, simd => {
                self.centering.center_tile(simd, rows, columns, tile);
                for (lanes, column) in tile.iter_mut().zip(columns).skip(diagonal_start).take(LANES) {
                    if let Some(entry) = lanes.get_mut((column - rows[0]) as usize) {
                        *entry = 0.0;
                    }
                }
                if with_sums {
                    accumulate_powers(simd, tile, powers);
                }
                for (k, images) in images.chunks_exact_mut(VECTOR_BATCH).enumerate() {
                    let vectors = &vector_sets[k / 2][first..];
                    accumulate_products(simd, tile, vectors, k % 2 * VECTOR_BATCH, images);
                }
            })
        })?;
        for (set, image) in images.iter_mut().enumerate() {
            *image = vec![[0.0; LANES]; n];
            for (rows, (row_panel, _)) in image.chunks_mut(LANES).zip(&row_panels) {
                for (lane, lanes) in row_panel[set * LANES..].iter().take(LANES).enumerate() {
                    rows.iter_mut().zip(lanes).for_each(|(row, &value)| row[lane] = value);
                }
            }
        }
        if let Some(sums) = sums {
            let iter_rows =
                |k: usize| row_panels.iter().flat_map(move |row_panel| row_panel.1[k]).take(n);
            *sums = reduce_powers(iter_rows(0).collect(), 1.0, iter_rows);
        }
        Ok(images)
    }

    /// V' U V for the first batch V of `vectors`; and U's power sums. This reads each pair of rows
    /// once, where U V reads it twice.
    pub fn project_vectors(
        &self,
        ctx: &ExecutionContext,
        vectors: &[LaneArray],
    ) -> Result<(LaneMatrix, EntryPowerSums)> {
        if let Some(column) = &self.column {
            let images = column.multiply_vectors(ctx, vectors)?;
            let bilinears = compute_inner_products(ctx, vectors, &images)?;
            return Ok((bilinears, column.compute_power_sums(ctx)?));
        }
        let all_rows = &self.matrix.source.row_indices;
        let n = self.matrix.n();
        let create_sums = || UpperTriangleSums { row_squares: vec![0.0; n], ..Default::default() };
        let views = [self.matrix.as_view()];
        let task_count = count_tile_tasks(n);
        let parts = for_each_tile(ctx, &views, task_count, create_sums, |part, span, tile| {
            vectorized!(ctx.simd_level, simd => {
                let columns = &all_rows[span.columns.clone()];
                self.centering.center_tile(simd, &all_rows[span.first_row..], columns, tile);
                span.mask_tile(tile);
                part.add_tile(simd, span, tile, vectors);
            });
        })?;
        let mut upper = LaneMatrix::default();
        let mut row_squares = vec![0.0; n];
        let add_terms = |sums: &mut [f64], terms: &[f64]| {
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term)
        };
        for part in &parts {
            add_terms(upper.as_flattened_mut(), part.products.as_flattened());
            add_terms(&mut row_squares, &part.row_squares);
        }
        let iter_lanes = |k: usize| parts.iter().flat_map(move |part| part.powers[k]);
        let sums = reduce_powers(row_squares, 2.0, iter_lanes);
        Ok((std::array::from_fn(|a| std::array::from_fn(|b| upper[a][b] + upper[b][a])), sums))
    }
}

/// One task's sums over the entries above the diagonal.
#[derive(Default)]
struct UpperTriangleSums {
    /// The current row panel's part of the product with each vector.
    images: [LaneArray; VECTOR_BATCH],
    products: LaneMatrix,
    powers: [LaneArray; 5],
    row_squares: Vec<f64>,
}

impl UpperTriangleSums {
    #[inline(always)]
    fn add_tile<S: Simd>(
        &mut self,
        simd: S,
        span: &TileSpan,
        tile: &[LaneArray],
        vectors: &[LaneArray],
    ) {
        accumulate_powers(simd, tile, &mut self.powers);
        for (sum, lanes) in self.row_squares[span.columns.clone()].iter_mut().zip(tile) {
            let values = F64x16::load(simd, lanes);
            *sum += (values * values).reduce_sum();
        }
        accumulate_products(simd, tile, &vectors[span.columns.start..], 0, &mut self.images);
        if span.columns.end < vectors.len() {
            return;
        }
        let images = std::mem::take(&mut self.images);
        let squares = std::mem::take(&mut self.powers[0]);
        for (lane, vector) in vectors[span.first_row..].iter().take(LANES).enumerate() {
            self.row_squares[span.first_row + lane] += squares[lane];
            for (product, image) in self.products.iter_mut().zip(&images) {
                *product = (F64x16::load(simd, vector) * image[lane] + F64x16::load(simd, product))
                    .to_array();
            }
        }
    }
}

/// Each row's sums of the powers 2, 3, 4 and 8, and its largest square.
#[inline(always)]
fn accumulate_powers<S: Simd>(simd: S, tile: &[LaneArray], totals: &mut [LaneArray; 5]) {
    let mut sums = [F64x16::splat(simd, 0.0); 5];
    for k in 0..5 {
        sums[k] = F64x16::load(simd, &totals[k]);
    }
    for lanes in tile {
        let value = F64x16::load(simd, lanes);
        let square = value * value;
        let fourth = square * square;
        sums = [
            sums[0] + square,
            square.mul_add(value, sums[1]),
            sums[2] + fourth,
            fourth.mul_add(fourth, sums[3]),
            sums[4].max(square),
        ];
    }
    for k in 0..5 {
        totals[k] = sums[k].to_array();
    }
}

/// Reduces the totals of [`accumulate_powers`], in which each entry represents `multiplicity` pairs.
fn reduce_powers<I: Iterator<Item = f64>>(
    row_squares: Vec<f64>,
    multiplicity: f64,
    iter_totals: impl Fn(usize) -> I,
) -> EntryPowerSums {
    let [cubes, fourths, eighths] = [1, 2, 3].map(|k| multiplicity * iter_totals(k).sum::<f64>());
    let max_abs = iter_totals(4).fold(0.0, f64::max).sqrt();
    EntryPowerSums { row_squares, cubes, fourths, eighths, max_abs }
}

/// The lane that holds l during a multiplication: the last of the first batch.
pub(super) const LINEAR_LANE: usize = VECTOR_BATCH - 1;

pub(super) struct RitzProjection {
    pub sums: EntryPowerSums,
    /// The sum of l[i] U[i,j] l[j].
    pub bilinear: f64,
    /// The eigenvalues of U projected on the subspace.
    pub eigenvalues: Vec<f64>,
    /// An estimate of the trace of U cubed.
    pub triangles: f64,
}

impl RitzProjection {
    /// Reads only the upper triangle; `None` unless a few combinations of `columns` span nearly all
    /// of U. `products` is their Gram matrix, and they hold `diagonal` instead of U's zero
    /// diagonal.
    pub fn from_low_rank(
        ctx: &ExecutionContext,
        u: &UCenteredOperator,
        columns: &[LaneArray],
        products: LaneMatrix,
        diagonal: &[f64],
        linear: &[f64],
    ) -> Result<Option<Self>> {
        let squares: f64 = diagonal.iter().map(|entry| entry * entry).sum();
        let mut squared_norms: LaneArray = std::array::from_fn(|k| products[k][k]);
        let median_squared_norm =
            *squared_norms.select_nth_unstable_by(LANES / 2, f64::total_cmp).1;
        let OrthonormalBasis { transform, rank, residual_fraction } =
            OrthonormalBasis::from_gram(products, LINEAR_LANE);
        // With few rows or an outlier, the diagonal is too large a part of the columns.
        if residual_fraction > 1e-3 || squares > 0.1 * median_squared_norm * columns.len() as f64 {
            return Ok(None);
        }
        let mut basis = columns.to_vec();
        transform_vectors(ctx, &mut basis, &transform)?;
        basis.iter_mut().zip(linear).for_each(|(lanes, &l)| lanes[LINEAR_LANE] = l);
        let (bilinears, sums) = u.project_vectors(ctx, &basis)?;
        let projected = extract_submatrix(&bilinears, rank);
        let projected_squares = sum_entry_products(&projected, &projected);
        let residual_squares = sums.row_squares.iter().sum::<f64>() - projected_squares;
        // The residual is due to the diagonal, which is zero in U.
        let cubes: f64 = diagonal.iter().map(|entry| entry * entry * entry).sum();
        let diagonal_cubes =
            -cubes * (residual_squares / squares.max(f64::MIN_POSITIVE)).clamp(0.0, 1.0);
        let triangles = sum_entry_products(&projected.dot(&projected), &projected) + diagonal_cubes;
        let is_spanned = residual_squares <= squares + 0.01 * projected_squares;
        let bilinear = bilinears[LINEAR_LANE][LINEAR_LANE];
        Ok(is_spanned.then(|| {
            let eigenvalues = compute_eigenvalues(&projected);
            Self { sums, bilinear, eigenvalues, triangles }
        }))
    }

    /// Reads the matrix twice. The first pass, over the `sampled` rows, is a step of subspace
    /// iteration on `columns`. `probes` are other columns, which estimate the residual.
    pub fn from_subspace_iteration(
        ctx: &ExecutionContext,
        u: &UCenteredOperator,
        mut columns: Vec<LaneArray>,
        sampled: &[u32],
        mut probes: Vec<LaneArray>,
        linear: &[f64],
    ) -> Result<Self> {
        orthonormalize_vectors(ctx, &mut columns)?;
        let mut basis = u.iterate_subspace(ctx, &columns, sampled)?;
        let rank = orthonormalize_vectors(ctx, &mut basis)?;
        columns.copy_from_slice(&basis);
        transform_vectors(ctx, &mut columns, &compute_inner_products(ctx, &basis, &probes)?)?;
        for ((probe, projection), &l) in probes.iter_mut().zip(columns).zip(linear) {
            (0..LINEAR_LANE).for_each(|k| probe[k] -= projection[k]);
            probe[LINEAR_LANE] = l;
        }
        let ([images, probe_images], sums) = u.multiply_vectors(ctx, [&basis, &probes])?;
        let bilinears = compute_inner_products(ctx, &probes, &probe_images)?;
        let probe_gram = compute_inner_products(ctx, &probes, &probes)?;
        let get_trace = |square| extract_submatrix(square, LINEAR_LANE).diag().sum();
        // Outside the subspace, the probes give the ratio of cubed to squared eigenvalues.
        let ratio = get_trace(&bilinears) / get_trace(&probe_gram).max(f64::MIN_POSITIVE);
        let projected = extract_submatrix(&compute_inner_products(ctx, &basis, &images)?, rank);
        let image_gram = extract_submatrix(&compute_inner_products(ctx, &images, &images)?, rank);
        let residual_gram = image_gram - projected.t().dot(&projected);
        let squares: f64 = sums.row_squares.iter().sum();
        let projected_squares = sum_entry_products(&projected, &projected);
        let residual_squares = (squares - projected_squares + residual_gram.diag().sum()).max(0.0);
        let triangles = sum_entry_products(&projected.dot(&projected), &projected)
            + 3.0 * sum_entry_products(&projected, &residual_gram)
            + ratio * residual_squares;
        let eigenvalues = compute_eigenvalues(&projected);
        Ok(Self { sums, bilinear: bilinears[LINEAR_LANE][LINEAR_LANE], eigenvalues, triangles })
    }
}
