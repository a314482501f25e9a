//! The energy statistic as an integral of a few squares, in `f32` with a labeling in each lane.
//!
//! Let d[a] be the count of group a's rows up to some value, minus its expectation. With
//! C[a,b] = 2 / (n[a] + n[b]), the integrand is
//!
//! ```text
//! sum of w[a] d[a]^2 - sum of C[a,b] d[a] d[b],    where w[a] = sum over b of C[a,b] n[b] / n[a].
//! ```
//!
//! As the d sum to zero, C may be replaced by C[a,b] - C[a,z] - C[z,b] + C[z,z], for the largest
//! group z. That is positive semidefinite, zero for equal groups, and otherwise close to a matrix
//! of low rank, which a pivoted Cholesky factorization finds. So the cost is linear in the groups.

use crate::error::Result;
use crate::permutation::{BitsetWord, PackedLabels, RESAMPLES_PER_WORD};
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::*;

/// The factorization stops once its residual is at most this fraction of the first sum. Only about
/// that fraction of the labelings then need rescoring.
const MAX_RESIDUAL: f64 = 1.0 / 1024.0;
/// The tolerance for factors that cost nothing, because they fill up a block.
const NEGLIGIBLE_RESIDUAL: f64 = 1e-8;
/// The number of Cholesky factors that are applied together.
pub(super) const FACTOR_BLOCK_LEN: usize = 4;
/// The number of vectors of labelings that are scanned, and projected, together in registers.
const SCAN_UNROLL: usize = 8;
const PROJECTION_UNROLL: usize = 4;

/// A value for each labeling of a bitset word.
type PerLabeling<T> = [T; RESAMPLES_PER_WORD];

/// A term w[a] d[a]^2 of the integrand.
pub(super) struct GroupTerm {
    pub label: u32,
    /// The group's fraction of all rows.
    pub fraction: f64,
    pub weight: f64,
}

/// The coefficients of the integrand, which depend only on the group sizes.
pub(crate) struct EnergyIntegrand {
    pub sizes: Vec<f64>,
    /// For each group, the integrand when only one row has been scanned, and it is in that group.
    pub(super) first_row_values: Vec<f64>,
    pub(super) terms: Vec<GroupTerm>,
    /// By block of factors and then by group, the coefficients of d in the subtracted squares.
    pub(super) loadings: Vec<Vec<[f32; FACTOR_BLOCK_LEN]>>,
    /// With C scaled by w^(-1/2) on both sides: its trace, and that of the factorization's
    /// residual.
    pub(super) trace: f64,
    pub(super) residual: f64,
}

impl EnergyIntegrand {
    pub fn new(sizes: &[usize]) -> Self {
        let sizes: Vec<f64> = sizes.iter().map(|&size| size as f64).collect();
        let k = sizes.len();
        let n: f64 = sizes.iter().sum();
        let compute_first_value = |a: usize| {
            let others = (0..k).filter(|&b| b != a).map(|b| sizes[b] / (sizes[a] + sizes[b]));
            2.0 * others.sum::<f64>() / sizes[a]
        };
        let first_row_values = (0..k).map(compute_first_value).collect();
        let to_term =
            |a: usize, weight| GroupTerm { label: a as u32, fraction: sizes[a] / n, weight };
        if let [first, second] = sizes[..] {
            // d[1] = -d[0], so one term suffices.
            let terms = vec![to_term(usize::from(second < first), 2.0 * n / (first * second))];
            let loadings = Vec::new();
            return Self { sizes, first_row_values, terms, loadings, trace: 0.0, residual: 0.0 };
        }
        let compute_weight = |a: &f64| sizes.iter().map(|b| 2.0 * b / (a + b)).sum::<f64>() / a;
        let weights: Vec<f64> = sizes.iter().map(compute_weight).collect();
        let max_size = sizes.iter().fold(0.0, |max, size| size.max(max));
        // The four terms of the scaled C over their common denominator, in which nothing cancels.
        let compute_entry = |a: usize, b: usize| {
            let [x, y] =
                [a, b].map(|a| (max_size - sizes[a]) / (max_size + sizes[a]) / weights[a].sqrt());
            x * y * (sizes[a] + sizes[b] + 2.0 * max_size) / (sizes[a] + sizes[b]) / max_size
        };
        let mut diagonal: Vec<f64> = (0..k).map(|a| compute_entry(a, a)).collect();
        let trace = diagonal.iter().sum();
        let mut factors = Vec::<Vec<f64>>::new();
        let get_tolerance = |rank: usize| match rank % FACTOR_BLOCK_LEN {
            0 => MAX_RESIDUAL,
            _ => NEGLIGIBLE_RESIDUAL,
        };
        while diagonal.iter().sum::<f64>() > get_tolerance(factors.len()) {
            let pivot = (0..k).max_by(|&a, &b| diagonal[a].total_cmp(&diagonal[b])).unwrap_or(0);
            let compute_loading = |a: usize| {
                let explained: f64 = factors.iter().map(|factor| factor[a] * factor[pivot]).sum();
                (compute_entry(a, pivot) - explained) / diagonal[pivot].sqrt()
            };
            let factor: Vec<f64> = (0..k).map(compute_loading).collect();
            diagonal.iter_mut().zip(&factor).for_each(|(d, x)| *d = (*d - x * x).max(0.0));
            factors.push(factor);
        }
        let mut loadings =
            vec![vec![[0.0; FACTOR_BLOCK_LEN]; k]; factors.len().div_ceil(FACTOR_BLOCK_LEN)];
        for (r, factor) in factors.iter().enumerate() {
            for (a, row) in loadings[r / FACTOR_BLOCK_LEN].iter_mut().enumerate() {
                row[r % FACTOR_BLOCK_LEN] = (factor[a] * weights[a].sqrt()) as f32;
            }
        }
        let terms = (0..k).map(|a| to_term(a, weights[a])).collect();
        Self { sizes, first_row_values, terms, loadings, trace, residual: diagonal.iter().sum() }
    }
}

/// The rows from one end of a sorted column to its fill value, each with the gap to the next value.
pub(super) struct ColumnTail {
    pub rows: Vec<u32>,
    /// The square root of each gap, and that times the count of rows up to it.
    pub gap_roots: Vec<[f32; 2]>,
}

/// For each bitset word's labelings, the integral of the weighted squares and, with `HAS_FACTORS`,
/// that of the subtracted ones. `CHUNK_LEN` rows are summed in `f32`.
#[inline(always)]
pub(super) fn integrate_squares<S: Simd, const CHUNK_LEN: usize, const HAS_FACTORS: bool>(
    simd: S,
    ctx: &ExecutionContext,
    tails: &[ColumnTail; 2],
    EnergyIntegrand { terms, loadings, .. }: &EnergyIntegrand,
    labels: &PackedLabels,
) -> Result<Vec<[PerLabeling<f64>; 2]>> {
    let mut totals = vec![[[0.0; RESAMPLES_PER_WORD]; 2]; labels.word_count()];
    let counts =
        &mut AlignedBuffer::<PerLabeling<f32>>::new_zeroed(labels.word_count() * terms.len())?[..];
    let mut deviations =
        AlignedBuffer::new_zeroed(if HAS_FACTORS { terms.len() * CHUNK_LEN } else { 0 })?;
    let deviations = deviations.as_chunks_mut::<CHUNK_LEN>().0;
    let mut masks = [BitsetWord::default(); CHUNK_LEN];
    let mut planes = vec![masks; labels.plane_count()];
    for ColumnTail { rows, gap_roots } in tails {
        counts.fill([0.0; RESAMPLES_PER_WORD]);
        for start in (0..rows.len()).step_by(CHUNK_LEN) {
            ctx.check_cancelled_every((4096 / terms.len()).max(1), start / CHUNK_LEN)?;
            let end = rows.len().min(start + CHUNK_LEN);
            labels.prefetch_rows(&rows[end..rows.len().min(end + CHUNK_LEN)]);
            let roots = &gap_roots[start..end];
            for (word, [weighted, subtracted]) in totals.iter_mut().enumerate() {
                labels.gather_rows(&rows[start..end], word, &mut planes);
                for (a, term) in terms.iter().enumerate() {
                    PackedLabels::mask_label(&planes, term.label, &mut masks);
                    let counts = &mut counts[word * terms.len() + a];
                    let output = if HAS_FACTORS { Some(&mut deviations[a]) } else { None };
                    let sums =
                        scan_group(simd, term.fraction as f32, roots, &masks, counts, output);
                    for lane in 0..RESAMPLES_PER_WORD {
                        weighted[lane] += term.weight * f64::from(sums[lane]);
                    }
                }
                for loadings in loadings.iter().filter(|_| HAS_FACTORS) {
                    let sums = sum_squared_projections(simd, deviations, roots.len(), loadings);
                    for lane in 0..RESAMPLES_PER_WORD {
                        subtracted[lane] += f64::from(sums[lane]);
                    }
                }
            }
        }
    }
    Ok(totals)
}

/// Advances one group's `counts` over a chunk of rows, and returns the sums of its squared
/// deviations, which are d times the root of the gap. Also writes those deviations to any `output`.
#[inline(always)]
fn scan_group<S: Simd, const CHUNK_LEN: usize>(
    simd: S,
    fraction: f32,
    gap_roots: &[[f32; 2]],
    masks: &[BitsetWord; CHUNK_LEN],
    counts: &mut PerLabeling<f32>,
    mut output: Option<&mut [PerLabeling<f32>; CHUNK_LEN]>,
) -> PerLabeling<f32> {
    let width = S::f32s::LEN;
    let minus_one = S::f32s::splat(simd, -1.0);
    let mut totals = [0.0; RESAMPLES_PER_WORD];
    for first in (0..RESAMPLES_PER_WORD / width / SCAN_UNROLL).map(|k| k * SCAN_UNROLL) {
        let mut sums = [S::f32s::splat(simd, 0.0); SCAN_UNROLL];
        let mut running = sums;
        for v in 0..SCAN_UNROLL {
            running[v] = S::f32s::from_slice(simd, &counts[(first + v) * width..][..width]);
        }
        for i in 0..gap_roots.len().min(CHUNK_LEN) {
            let root = S::f32s::splat(simd, gap_roots[i][0]);
            let offset = S::f32s::splat(simd, -gap_roots[i][1] * fraction);
            for v in 0..SCAN_UNROLL {
                // Subtracting zero changes no value, not even -0, so this can be one instruction.
                running[v] -= mask_lanes(simd, minus_one, &masks[i], first + v);
                let deviation = running[v].mul_add(root, offset);
                sums[v] = deviation.mul_add(deviation, sums[v]);
                if let Some(output) = &mut output {
                    deviation.store_slice(&mut output[i][(first + v) * width..][..width]);
                }
            }
        }
        for v in 0..SCAN_UNROLL {
            running[v].store_slice(&mut counts[(first + v) * width..][..width]);
            sums[v].store_slice(&mut totals[(first + v) * width..][..width]);
        }
    }
    totals
}

/// The sums, over `row_count` rows, of the squared projections of the groups' `deviations`.
#[inline(always)]
fn sum_squared_projections<S: Simd, const CHUNK_LEN: usize>(
    simd: S,
    deviations: &[[PerLabeling<f32>; CHUNK_LEN]],
    row_count: usize,
    loadings: &[[f32; FACTOR_BLOCK_LEN]],
) -> PerLabeling<f32> {
    let width = S::f32s::LEN;
    let zero = S::f32s::splat(simd, 0.0);
    let mut totals = [0.0; RESAMPLES_PER_WORD];
    for first in (0..RESAMPLES_PER_WORD / width / PROJECTION_UNROLL).map(|k| k * PROJECTION_UNROLL)
    {
        let mut sums = [zero; PROJECTION_UNROLL];
        for i in 0..row_count.min(CHUNK_LEN) {
            let mut projections = [[zero; FACTOR_BLOCK_LEN]; PROJECTION_UNROLL];
            for (deviations, loadings) in deviations.iter().zip(loadings) {
                for v in 0..PROJECTION_UNROLL {
                    let d =
                        S::f32s::from_slice(simd, &deviations[i][(first + v) * width..][..width]);
                    for r in 0..FACTOR_BLOCK_LEN {
                        let loading = S::f32s::splat(simd, loadings[r]);
                        projections[v][r] = d.mul_add(loading, projections[v][r]);
                    }
                }
            }
            for v in 0..PROJECTION_UNROLL {
                for r in 0..FACTOR_BLOCK_LEN {
                    sums[v] = projections[v][r].mul_add(projections[v][r], sums[v]);
                }
            }
        }
        for v in 0..PROJECTION_UNROLL {
            sums[v].store_slice(&mut totals[(first + v) * width..][..width]);
        }
    }
    totals
}
