//! The first three moments of a score under permutation, exactly.
//!
//! The k-th power of a score sums over k pairs or rows. Its mean depends only on which of their
//! indices coincide, and factors over the matrices. Each such index pattern is expanded once, into
//! a polynomial in the sums of a [`MatrixSummary`].

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::summary::MatrixSummary;
use crate::numeric::DoubleDouble;

/// A matrix whose rows are permuted at random. With U and l as in [`MatrixSummary`], a pair of rows
/// has the value `pair_mean + U[i,j] + pair_slope (l[i] + l[j])` and one row has `row_mean + l[i]`.
pub(crate) struct PermutedMatrix {
    pub summary: MatrixSummary,
    pub pair_mean: DoubleDouble,
    pub pair_slope: f64,
    pub row_mean: DoubleDouble,
}

impl From<MatrixSummary> for PermutedMatrix {
    fn from(summary: MatrixSummary) -> Self {
        Self { summary, pair_mean: 0.0.into(), pair_slope: 0.0, row_mean: 0.0.into() }
    }
}

/// A score that is, up to a constant, `pair_weight` times the sum over ordered pairs of the
/// matrices' product, plus `row_weight` times that over rows.
pub(crate) struct ScoreModel {
    pub n: usize,
    pub matrices: Vec<PermutedMatrix>,
    pub pair_weight: f64,
    pub row_weight: f64,
    /// The score's mean over all permutations.
    pub mean: f64,
}

impl ScoreModel {
    /// The effective weight of the rows' product. With three or more kernels, the pairs' row
    /// effects cancel all of `row_weight` but a multiple of `pair_weight`.
    pub(super) fn compute_net_row_weight(&self) -> f64 {
        let max_weight =
            if self.matrices.len() > 2 { 2.0 * self.pair_weight } else { f64::INFINITY };
        self.row_weight.abs().min(max_weight)
    }
}

/// The indices of U[i,j], or of l[i].
type FactorIndices = Vec<u8>;

/// A sum over distinct indices in which every index occurs at least twice.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SummaryTerm {
    One,
    Squares,
    Cubes,
    Triangles,
    LinearSquares,
    LinearCubes,
    SquaresByLinear,
    Bilinear,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Monomial {
    sum: SummaryTerm,
    /// The number of distinct indices over which it is averaged.
    indices: usize,
    /// Powers of the pair mean, the pair slope and the row mean.
    powers: [usize; 3],
}

/// One way for the indices of some pairs and rows to coincide.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct IndexPattern {
    pairs: usize,
    rows: usize,
    indices: usize,
    /// A matrix's mean product over such indices, as monomials with their coefficients.
    mean: Vec<(Monomial, i32)>,
}

/// Each distinct pattern, with its multiplicity.
static PATTERNS: LazyLock<Vec<(IndexPattern, u32)>> =
    LazyLock::new(|| enumerate_patterns(|_| true));
/// The same for matrices that have no means and no slope, where most monomials vanish.
static CENTERED_PATTERNS: LazyLock<Vec<(IndexPattern, u32)>> =
    LazyLock::new(|| enumerate_patterns(|monomial| monomial.powers == [0; 3]));

fn enumerate_patterns(keep: fn(&Monomial) -> bool) -> Vec<(IndexPattern, u32)> {
    let mut patterns = BTreeMap::new();
    let mut layer: Vec<Vec<FactorIndices>> = vec![Vec::new()];
    for _order in 1..=3 {
        layer = layer.iter().flat_map(|terms| list_extensions(terms)).collect();
        for terms in &layer {
            let mut mean = BTreeMap::new();
            expand_product(terms, &[], [0; 3], &mut mean);
            mean.retain(|monomial, coefficient| *coefficient != 0 && keep(monomial));
            let pairs = terms.iter().filter(|term| term.len() == 2).count();
            let rows = terms.len() - pairs;
            let indices = collect_distinct_indices(terms).len();
            let mean = mean.into_iter().collect();
            *patterns.entry(IndexPattern { pairs, rows, indices, mean }).or_default() += 1;
        }
    }
    patterns.into_iter().collect()
}

fn collect_distinct_indices(terms: &[FactorIndices]) -> Vec<u8> {
    let mut indices = terms.concat();
    indices.sort_unstable();
    indices.dedup();
    indices
}

/// Every way to add one row or one ordered pair, with new indices numbered as they appear.
fn list_extensions(terms: &[FactorIndices]) -> Vec<Vec<FactorIndices>> {
    let index_count = collect_distinct_indices(terms).len() as u8;
    let pairs = (0..=index_count).flat_map(|i| {
        (0..=index_count.max(i + 1)).filter(move |&j| j != i).map(move |j| vec![i, j])
    });
    (0..=index_count).map(|i| vec![i]).chain(pairs).map(|term| [terms, &[term]].concat()).collect()
}

/// Expands the product of `terms`, each a sum of a mean and of U and l factors, into `mean`.
fn expand_product(
    terms: &[FactorIndices],
    factors: &[FactorIndices],
    powers: [usize; 3],
    mean: &mut BTreeMap<Monomial, i32>,
) {
    let Some((term, rest)) = terms.split_first() else {
        let indices = collect_distinct_indices(factors).len();
        return eliminate_free_indices(factors, 1, &mut |sum, sign| {
            *mean.entry(Monomial { sum, indices, powers }).or_default() += sign
        });
    };
    let increment_power = |base: usize| std::array::from_fn(|k| powers[k] + usize::from(k == base));
    let append_factor = |factor: &[u8]| [factors, &[factor.to_vec()]].concat();
    expand_product(rest, &append_factor(term), powers, mean);
    if term.len() == 2 {
        expand_product(rest, factors, increment_power(0), mean);
        term.chunks(1)
            .for_each(|end| expand_product(rest, &append_factor(end), increment_power(1), mean));
    } else {
        expand_product(rest, factors, increment_power(2), mean);
    }
}

/// U and l sum to zero along an index. So the sum over an index that occurs once, and is distinct
/// from the others, is minus the sum of its values at the others.
fn eliminate_free_indices(
    factors: &[FactorIndices],
    sign: i32,
    emit: &mut dyn FnMut(SummaryTerm, i32),
) {
    if factors.iter().any(|factor| matches!(factor[..], [i, j] if i == j)) {
        return;
    }
    let indices = collect_distinct_indices(factors);
    let occurs_once = |&index: &&u8| factors.iter().flatten().filter(|&i| i == index).count() == 1;
    if let Some(&free_index) = indices.iter().find(occurs_once) {
        for &other in indices.iter().filter(|&&other| other != free_index) {
            let substitute = |factor: &FactorIndices| {
                factor.iter().map(|&i| if i == free_index { other } else { i }).collect()
            };
            let merged: Vec<_> = factors.iter().map(substitute).collect();
            eliminate_free_indices(&merged, -sign, emit);
        }
        return;
    }
    let pairs = factors.iter().filter(|factor| factor.len() == 2).count();
    let sum = match (pairs, factors.len() - pairs) {
        (2, 0) => SummaryTerm::Squares,
        (3, 0) if indices.len() == 2 => SummaryTerm::Cubes,
        (3, 0) => SummaryTerm::Triangles,
        (0, 2) => SummaryTerm::LinearSquares,
        (0, 3) => SummaryTerm::LinearCubes,
        (2, 1) => SummaryTerm::SquaresByLinear,
        (1, 2) => SummaryTerm::Bilinear,
        _ => SummaryTerm::One,
    };
    emit(sum, sign);
}

fn compute_powers(base: DoubleDouble) -> [DoubleDouble; 4] {
    [1.0.into(), base, base * base, base * base * base]
}

/// Multiplies each pattern's running product by its mean for `matrix`.
fn multiply_pattern_means(
    matrix: &PermutedMatrix,
    patterns: &[(IndexPattern, u32)],
    per_tuple: &[DoubleDouble],
    products: &mut [DoubleDouble],
) {
    let bases = [matrix.pair_mean, matrix.pair_slope.into(), matrix.row_mean].map(compute_powers);
    let summary = &matrix.summary;
    let evaluate = |&(monomial, coefficient): &(Monomial, i32)| {
        let sum = match monomial.sum {
            SummaryTerm::One => 1.0,
            SummaryTerm::Squares => summary.squares,
            SummaryTerm::Cubes => summary.cubes,
            SummaryTerm::Triangles => summary.triangles,
            SummaryTerm::LinearSquares => summary.linear_squares,
            SummaryTerm::LinearCubes => summary.linear_cubes,
            SummaryTerm::SquaresByLinear => summary.squares_by_linear,
            SummaryTerm::Bilinear => summary.bilinear,
        };
        let raised = bases.iter().zip(monomial.powers).filter(|&(_, power)| power > 0);
        let mean = per_tuple[monomial.indices] * sum * f64::from(coefficient);
        raised.fold(mean, |product, (base, power)| product * base[power])
    };
    for (product, (pattern, _)) in products.iter_mut().zip(patterns) {
        *product = *product * pattern.mean.iter().map(evaluate).sum::<DoubleDouble>();
    }
}

/// The means of the score, of its square and of its cube.
pub(super) fn compute_raw_moments(score: &ScoreModel) -> [DoubleDouble; 3] {
    let mut tuples = [DoubleDouble::from(1.0); 7];
    for k in 1..tuples.len() {
        tuples[k] = tuples[k - 1] * (score.n + 1 - k) as f64;
    }
    let per_tuple = tuples.map(|count| DoubleDouble::from(1.0) / count);
    let pair_weights = compute_powers(score.pair_weight.into());
    let row_weights = compute_powers(score.row_weight.into());
    let get_weight = |(pattern, multiplicity): &(IndexPattern, u32)| {
        tuples[pattern.indices]
            * f64::from(*multiplicity)
            * pair_weights[pattern.pairs]
            * row_weights[pattern.rows]
    };
    let is_centered = score.matrices.iter().all(|matrix| {
        [matrix.pair_mean.to_f64(), matrix.pair_slope, matrix.row_mean.to_f64()] == [0.0; 3]
    });
    let patterns = if is_centered { &*CENTERED_PATTERNS } else { &*PATTERNS };
    let mut products: Vec<DoubleDouble> = patterns.iter().map(get_weight).collect();
    for matrix in &score.matrices {
        multiply_pattern_means(matrix, patterns, &per_tuple, &mut products);
    }
    let mut moments = [DoubleDouble::default(); 3];
    for ((pattern, _), product) in patterns.iter().zip(products) {
        moments[pattern.pairs + pattern.rows - 1] += product;
    }
    moments
}

#[cfg(test)]
mod tests {
    use super::*;

    const N: usize = 6;

    /// A matrix with its value for each pair of rows, and on the diagonal that of each row.
    fn create_example(seed: f64) -> (PermutedMatrix, [[f64; N]; N]) {
        let noise = |i: usize, j: usize| (seed * (1 + i * j + 7 * (i + j)) as f64).sin();
        let all = || 0..N;
        let row_sum = |i: usize| all().filter(|&j| j != i).map(|j| noise(i, j)).sum::<f64>();
        let row_effect = |i: usize| (row_sum(i) - all().map(row_sum).sum::<f64>() / 10.0) / 4.0;
        let u = |i: usize, j: usize| {
            if i == j { 0.0 } else { noise(i, j) - row_effect(i) - row_effect(j) }
        };
        let l = |i: usize| noise(i, i) - all().map(|k| noise(k, k)).sum::<f64>() / N as f64;
        let pairs =
            |term: &dyn Fn(usize, usize) -> f64| (0..N * N).map(|e| term(e / N, e % N)).sum();
        let summary = MatrixSummary {
            squares: pairs(&|i, j| u(i, j).powi(2)),
            cubes: pairs(&|i, j| u(i, j).powi(3)),
            triangles: pairs(&|i, j| all().map(|k| u(i, j) * u(j, k) * u(k, i)).sum()),
            linear_squares: all().map(|i| l(i).powi(2)).sum(),
            linear_cubes: all().map(|i| l(i).powi(3)).sum(),
            squares_by_linear: pairs(&|i, j| u(i, j).powi(2) * l(i)),
            bilinear: pairs(&|i, j| l(i) * u(i, j) * l(j)),
            ..MatrixSummary::default()
        };
        let value = |i, j| if i == j { 0.2 + l(i) } else { 0.4 + u(i, j) + 0.7 * (l(i) + l(j)) };
        let matrix = PermutedMatrix {
            summary,
            pair_mean: 0.4.into(),
            pair_slope: 0.7,
            row_mean: 0.2.into(),
        };
        (matrix, std::array::from_fn(|i| std::array::from_fn(|j| value(i, j))))
    }

    #[test]
    fn moments_of_three_matrices_equal_full_enumeration() {
        let (matrices, values): (Vec<_>, Vec<_>) =
            [1.0, 2.3, 3.7].map(create_example).into_iter().unzip();
        let permutations: Vec<[usize; N]> = (0..N.pow(N as u32))
            .map(|code| std::array::from_fn(|k| code / N.pow(k as u32) % N))
            .filter(|permutation: &[usize; N]| (0..N).all(|row| permutation.contains(&row)))
            .collect();
        let mut expected = [0.0; 3];
        for (p, q) in permutations.iter().flat_map(|p| permutations.iter().map(move |q| (p, q))) {
            let term = |(i, j): (usize, usize)| {
                let weight = if i == j { -1.5 } else { 0.5 };
                weight * values[0][i][j] * values[1][p[i]][p[j]] * values[2][q[i]][q[j]]
            };
            let score: f64 = (0..N * N).map(|e| term((e / N, e % N))).sum();
            (0..3).for_each(|k| expected[k] += score.powi(k as i32 + 1) / (720.0 * 720.0));
        }
        let score = ScoreModel { n: N, matrices, pair_weight: 0.5, row_weight: -1.5, mean: 0.0 };
        for (actual, expected) in compute_raw_moments(&score).iter().zip(expected) {
            assert!((actual.to_f64() / expected - 1.0).abs() < 1e-10, "{actual:?} != {expected}");
        }
    }
}
