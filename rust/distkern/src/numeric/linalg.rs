//! Sums, dot products, norms and eigenvalues in `f64`. `docs/numerics.md` states the error model.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::evd::{ComputeEigenvectors, self_adjoint_evd, self_adjoint_evd_scratch};
use faer::{MatMut, MatRef, Par, diag::Diag};

use super::scale::{get_exponent, power_of_two};

/// Uses eight accumulators, so that the compiler can vectorize it.
#[inline(always)]
pub(crate) fn dot(a: &[f64], b: &[f64]) -> f64 {
    let (a, a_tail) = a.as_chunks::<8>();
    let (b, b_tail) = b.as_chunks::<8>();
    let mut sums = [0.0; 8];
    for (a, b) in a.iter().zip(b) {
        (0..8).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    sums.iter().sum::<f64>() + a_tail.iter().zip(b_tail).map(|(a, b)| a * b).sum::<f64>()
}

/// The sum of `term(value)`, in four accumulators so that the compiler can vectorize it.
#[inline(always)]
pub(crate) fn sum_mapped(values: &[f64], term: impl Fn(f64) -> f64) -> f64 {
    let (chunks, remainder) = values.as_chunks::<4>();
    let mut sums = [0.0; 4];
    chunks.iter().for_each(|chunk| (0..4).for_each(|k| sums[k] += term(chunk[k])));
    remainder.iter().fold(sums.iter().sum(), |sum, &value| sum + term(value))
}

/// The Euclidean norm of `values` minus their mean, rescaled so that the squares do not underflow.
pub(crate) fn compute_centered_norm(values: &[f64]) -> f64 {
    let mean = sum_mapped(values, |value| value) / values.len() as f64;
    let scale = power_of_two(-get_exponent(sum_mapped(values, |value| (value - mean).abs())));
    sum_mapped(values, |value| ((value - mean) * scale).powi(2)).sqrt() / scale
}

/// The sum of `first[i] second[rows[i]]`, with an error of at most n roundoffs of its terms.
#[inline(always)]
pub(crate) fn dot_gathered(first: &[f64], second: &[f64], rows: &[u32]) -> f64 {
    let (chunks, remainder) = first.as_chunks::<4>();
    let (row_chunks, row_remainder) = rows.as_chunks::<4>();
    let mut sums = [0.0; 4];
    for (values, rows) in chunks.iter().zip(row_chunks) {
        (0..4).for_each(|k| sums[k] += values[k] * second[rows[k] as usize]);
    }
    let pairs = remainder.iter().zip(row_remainder);
    pairs.fold(sums.iter().sum(), |sum, (value, &row)| sum + value * second[row as usize])
}

/// The eigenvalues in ascending order, from the lower triangle of `matrix`; `None` if the iteration
/// does not converge. `vectors` receives the eigenvectors as columns. It runs on one thread
/// whatever faer's global setting, so that rounding is reproducible.
pub(crate) fn compute_symmetric_eigenvalues(
    matrix: MatRef<f64>,
    vectors: Option<MatMut<f64>>,
) -> Option<Vec<f64>> {
    let mode = if vectors.is_some() { ComputeEigenvectors::Yes } else { ComputeEigenvectors::No };
    let size = matrix.nrows();
    let params = Default::default();
    let layout = self_adjoint_evd_scratch::<f64>(size, mode, Par::Seq, params);
    let mut values = Diag::zeros(size);
    let mut memory = MemBuffer::new(layout);
    let stack = MemStack::new(&mut memory);
    self_adjoint_evd(matrix, values.as_mut(), vectors, Par::Seq, stack, params).ok()?;
    Some(values.column_vector().iter().copied().collect())
}
