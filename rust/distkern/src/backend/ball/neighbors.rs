//! Each center's neighbors in order of distance, with ties marked.
//!
//! Comparing computed distances splits true ties, and a plain tolerance merges radii that differ.
//! So around the center c, the point v ties with the first point u of its tie class when
//!
//! |v-c|^2 - |u-c|^2 <= 16 eps (|u-v| |c| + |u-c| |u| + |v-c| |v|),
//!
//! which is the difference that rounding the three points can cause. The right side omits integer
//! columns, which were not rounded.

use std::cmp::Ordering;

use bytemuck::{Pod, Zeroable};

use crate::error::Result;
use crate::numeric::{DoubleDouble, ScaleFactor, get_exponent, power_of_two};
use crate::pairwise::{Matrix, PointSet, TILE_COLUMNS, TileReader, count_tile_tasks};
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::{LANES, LaneArray, vectorized};
use crate::sort::RadixSorter;

/// The maximum size of the cache of neighbor lists. Larger lists are sorted again at each pass.
const MAX_CACHE_BYTES: usize = 512 << 20;
const SORT_NS_PER_NEIGHBOR: f64 = 5.0;
const TIE_TOLERANCE: f64 = 16.0 * f64::EPSILON;
/// Up to this value, squared distances of integers are exact, and so is the order of their roots.
const MAX_EXACT_SQUARE: f64 = (1u64 << 50) as f64;

/// A row index, with the top bit set if the next neighbor lies at the same radius.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Neighbor(u32);

impl Neighbor {
    #[inline(always)]
    pub fn row(self) -> usize {
        (self.0 & u32::MAX >> 1) as usize
    }

    #[inline(always)]
    pub fn is_tied_with_next(self) -> bool {
        self.0 >> 31 == 1
    }
}

/// The sorted neighbors of every center.
pub(super) struct NeighborLists<'m> {
    pub distances: &'m Matrix<'m>,
    tie_resolver: RadiusTieResolver<'m>,
    cache: Option<AlignedBuffer<Neighbor>>,
}

impl<'m> NeighborLists<'m> {
    pub fn estimate_bytes(ctx: &ExecutionContext, n: usize) -> usize {
        let thread_count = ctx.worker_count().min(count_tile_tasks(n));
        thread_count * (n + TILE_COLUMNS) * (size_of::<LaneArray>() + 64)
    }

    pub fn new(ctx: &ExecutionContext, distances: &'m Matrix<'m>, is_reused: bool) -> Result<Self> {
        let n = distances.n();
        let tie_resolver = RadiusTieResolver::new(ctx, distances)?;
        let bytes = n * n * size_of::<Neighbor>();
        if !(is_reused && bytes <= MAX_CACHE_BYTES && ctx.has_available_bytes(bytes, 2)) {
            return Ok(Self { distances, tie_resolver, cache: None });
        }
        let mut cache = AlignedBuffer::new_reserved(ctx, n * n)?;
        let panels = cache.chunks_mut(LANES * n).zip((0..n).step_by(LANES));
        let cost_ns = SORT_NS_PER_NEIGHBOR * (n * n) as f64;
        let create_sorter = || NeighborSorter::new(&tie_resolver);
        ctx.map_with_scratch(panels, cost_ns, create_sorter, |ctx, sorter, panel| {
            let (lists, first_center) = panel;
            sorter.load_distances(ctx, first_center)?;
            let mut lists = lists.chunks_exact_mut(n).zip(first_center..);
            lists.try_for_each(|(list, center)| sorter.sort_neighbors(ctx, center, list))
        })?;
        Ok(Self { distances, tie_resolver, cache: Some(cache) })
    }

    /// Calls `visit` with a task's state, a center and its neighbors, for every center, and returns
    /// the states. `neighbor_ns` is the cost of `visit` for one neighbor.
    pub fn fold_centers<T: Send>(
        &self,
        ctx: &ExecutionContext,
        neighbor_ns: f64,
        init: impl Fn() -> T + Sync,
        visit: impl Fn(&ExecutionContext, &mut T, usize, &[Neighbor]) -> Result<()> + Sync,
    ) -> Result<Vec<T>> {
        let n = self.distances.n();
        let tasks = count_tile_tasks(n);
        let sort_ns = if self.cache.is_some() { 0.0 } else { SORT_NS_PER_NEIGHBOR };
        let cost_ns = (n * n) as f64 * (neighbor_ns + sort_ns);
        let create_scratch = || match self.cache {
            Some(_) => Ok(None),
            None => Ok(Some((NeighborSorter::new(&self.tie_resolver)?, vec![Neighbor(0); n]))),
        };
        ctx.map_with_scratch(0..tasks, cost_ns, create_scratch, |ctx, scratch, task| {
            let mut state = init();
            for first_center in (task * LANES..n).step_by(tasks * LANES) {
                if let Some((sorter, _)) = scratch {
                    sorter.load_distances(ctx, first_center)?;
                }
                for center in first_center..n.min(first_center + LANES) {
                    ctx.check_cancelled()?;
                    if let Some(cache) = &self.cache {
                        visit(ctx, &mut state, center, &cache[center * n..][..n])?;
                    } else if let Some((sorter, list)) = scratch {
                        sorter.sort_neighbors(ctx, center, list)?;
                        visit(ctx, &mut state, center, list)?;
                    }
                }
                ctx.advance_progress(LANES as f64 / n as f64);
            }
            Ok(state)
        })
    }
}

/// Sorts the neighbors of the centers in one row panel.
struct NeighborSorter<'m> {
    tie_resolver: &'m RadiusTieResolver<'m>,
    reader: TileReader<'m>,
    tile: AlignedBuffer<LaneArray>,
    /// Row-major: n distances for each center.
    distances: AlignedBuffer<f64>,
    sorter: RadixSorter,
}

impl<'m> NeighborSorter<'m> {
    fn new(tie_resolver: &'m RadiusTieResolver<'m>) -> Result<Self> {
        let n = tie_resolver.distances.n();
        let reader = tie_resolver.distances.create_reader()?;
        let tile = AlignedBuffer::new_zeroed(TILE_COLUMNS.min(n))?;
        let distances = AlignedBuffer::new_zeroed(LANES * n)?;
        Ok(Self { tie_resolver, reader, tile, distances, sorter: RadixSorter::default() })
    }

    fn load_distances(&mut self, ctx: &ExecutionContext, first_center: usize) -> Result<()> {
        let Self { tie_resolver, reader, tile, distances, .. } = self;
        let all_rows = &tie_resolver.distances.source.row_indices;
        reader.set_rows(&all_rows[first_center..]);
        reader.scan_columns(ctx, all_rows, tile, |first_column, tile| {
            for (lane, row) in distances.chunks_exact_mut(all_rows.len()).enumerate() {
                let entries = row[first_column..].iter_mut().zip(&*tile);
                entries.for_each(|(distance, column)| *distance = column[lane]);
            }
        })
    }

    fn sort_neighbors(
        &mut self,
        ctx: &ExecutionContext,
        center: usize,
        list: &mut [Neighbor],
    ) -> Result<()> {
        let distances = &self.distances[center % LANES * list.len()..][..list.len()];
        self.sorter.argsort_into(ctx, distances, bytemuck::cast_slice_mut(list))?;
        // Only runs of nearly equal distances can contain ties, or be out of order.
        let (factor, margin) = self.tie_resolver.compute_separation(center);
        let is_close = |pair: &[Neighbor]| {
            distances[pair[1].row()] <= distances[pair[0].row()] * factor + margin
        };
        let mut remaining = list;
        let mut scratch = Vec::new();
        while let Some(start) = remaining.windows(2).position(is_close) {
            let len = 1 + remaining[start..].windows(2).take_while(|pair| is_close(pair)).count();
            let (run, tail) = remaining[start..].split_at_mut(len);
            self.tie_resolver.resolve_ties(center, distances, run, &mut scratch);
            remaining = tail;
        }
        Ok(())
    }
}

/// Applies the tie rule in the module comment.
struct RadiusTieResolver<'m> {
    distances: &'m Matrix<'m>,
    /// `None` if the computed distances can be compared directly.
    points: Option<&'m PointSet>,
    /// The columns that may have been rounded, and each row's Euclidean norm over them.
    rounded_columns: Vec<usize>,
    row_norms: Vec<f64>,
}

impl<'m> RadiusTieResolver<'m> {
    fn new(ctx: &ExecutionContext, distances: &'m Matrix<'m>) -> Result<Self> {
        let direct = Self { distances, points: None, rounded_columns: vec![], row_norms: vec![] };
        let points = distances.source.points().filter(|points| !points.is_discrete());
        let Some(points) = points else { return Ok(direct) };
        let all_rows = &distances.source.row_indices;
        let unit = ScaleFactor::from_exponent(points.unit_exponent);
        let [a, b, c] = unit.split_factors();
        let is_integer = |x: f64| x.abs() < (1u64 << 53) as f64 && x == x as i64 as f64;
        let is_rounded = |&k: &usize| {
            !all_rows.iter().all(|&row| is_integer(points.get_row(row)[k] * a * b * c))
        };
        let rounded_columns: Vec<usize> = (0..points.width).filter(is_rounded).collect();
        let max_square = unit.scale_value(points.max_distance).powi(2);
        if rounded_columns.is_empty() && max_square <= MAX_EXACT_SQUARE {
            return Ok(direct);
        }
        let compute_norm = |&row: &u32| {
            ctx.check_cancelled_every(1024, row as usize)?;
            // Label codes are arbitrary, so a label's magnitude is the distance between two labels.
            let values = rounded_columns.iter().map(|&k| match points.get_cap(k) {
                cap if cap.is_finite() => cap,
                _ => points.get_row(row)[k],
            });
            let max_abs = values.clone().fold(0.0, |max, value| value.abs().max(max));
            let scale = power_of_two(-get_exponent(max_abs));
            Ok(values.map(|value| (value * scale).powi(2)).sum::<f64>().sqrt() / scale)
        };
        let row_norms = all_rows.iter().map(compute_norm).collect::<Result<_>>()?;
        Ok(Self { distances, points: Some(points), rounded_columns, row_norms })
    }

    /// Returns `(factor, margin)`: a computed distance above `factor` times another plus `margin`
    /// is certainly greater, and not tied with it.
    fn compute_separation(&self, center: usize) -> (f64, f64) {
        self.points.map_or((1.0, 0.0), |_| {
            let factor = 1.0 + 4.0 * (TIE_TOLERANCE + self.distances.relative_error);
            (factor, 4.0 * TIE_TOLERANCE * self.row_norms[center])
        })
    }

    /// Sorts a `run` of nearly equidistant neighbors, and marks its ties. `sorted` is scratch.
    fn resolve_ties(
        &self,
        center: usize,
        distances: &[f64],
        run: &mut [Neighbor],
        sorted: &mut Vec<(DoubleDouble, u32)>,
    ) {
        // Scaling by the run's radius keeps squares in range, whatever the data's dynamic range.
        let scale = power_of_two(-get_exponent(distances[run[run.len() - 1].row()]));
        sorted.clear();
        vectorized!(self.distances.source.simd_level, _simd => for neighbor in run.iter() {
            let row = neighbor.row() as u32;
            let key = match self.points {
                Some(points) => compute_squared_distance(points, [row, center as u32], scale),
                None => distances[row as usize].into(),
            };
            sorted.push((key, row));
        });
        // The rule depends on the first point of a tie class, so the row order must not select it.
        let get_key = |row: u32| {
            self.points.into_iter().flat_map(move |points| {
                let numeric_columns =
                    (0..points.width).filter(|&k| points.get_cap(k).is_infinite());
                let values = numeric_columns.map(move |k| points.get_row(row)[k]);
                values.clone().map(f64::abs).chain(values)
            })
        };
        sorted.sort_unstable_by(|a, b| {
            let order = a.0.partial_cmp(&b.0).filter(|order| order.is_ne());
            order.or_else(|| get_key(a.1).partial_cmp(get_key(b.1))).unwrap_or(Ordering::Equal)
        });
        let mut first = sorted[0];
        for (k, neighbor) in run.iter_mut().enumerate() {
            let is_tied = sorted.get(k + 1).is_some_and(|&next| {
                let is_tied = next.0 == sorted[k].0
                    || (next.0 - first.0).to_f64()
                        <= self.compute_tolerance(center as u32, first.1, next.1, scale);
                if !is_tied {
                    first = next;
                }
                is_tied
            });
            *neighbor = Neighbor(sorted[k].1 | u32::from(is_tied) << 31);
        }
    }

    /// The right side of the tie rule, times `scale` squared.
    fn compute_tolerance(&self, c: u32, u: u32, v: u32, scale: f64) -> f64 {
        let Some(points) = self.points else { return 0.0 };
        let compute_term = |i: u32, j: u32, norm_row: u32| {
            let [x, y] = [i, j].map(|row| points.get_row(row));
            // Labels are not rounded, but the distance between two labels is, in each radius.
            let is_rounded = |&&k: &&usize| norm_row != c || points.get_cap(k).is_infinite();
            let columns = self.rounded_columns.iter().filter(is_rounded);
            let squares =
                columns.map(|&k| ((x[k] - y[k]).abs().min(points.get_cap(k)) * scale).powi(2));
            squares.sum::<f64>().sqrt() * self.row_norms[norm_row as usize] * scale
        };
        TIE_TOLERANCE * (compute_term(u, v, c) + compute_term(u, c, u) + compute_term(v, c, v))
    }
}

#[inline(always)]
fn compute_squared_distance(points: &PointSet, [i, j]: [u32; 2], scale: f64) -> DoubleDouble {
    let mut sum = DoubleDouble::default();
    for (column, (&a, &b)) in points.get_row(i).iter().zip(points.get_row(j)).enumerate() {
        let cap = points.get_cap(column);
        let difference =
            if (a - b).abs() > cap { cap.into() } else { DoubleDouble::from_sum(a, -b) };
        let difference = difference.mul_power_of_two(scale);
        sum += difference * difference;
    }
    sum
}
