//! Counting permutations, and enumerating them in lexicographic order.

use std::f64::consts::LN_10;
use std::ops::Mul;

/// A number of permutations: exact if it fits in a `u128`, and always as a logarithm.
#[derive(Clone, Copy)]
pub(crate) struct PermutationCount {
    pub exact: Option<u128>,
    ln: f64,
}

impl PermutationCount {
    pub const ONE: Self = Self { exact: Some(1), ln: 0.0 };

    pub fn from_factorial(n: usize) -> Self {
        Self { exact: (1..=n as u128).try_fold(1, u128::checked_mul), ln: compute_ln_factorial(n) }
    }

    pub fn from_power(base: usize, exponent: usize) -> Self {
        let exact = (base as u128).checked_pow(exponent as u32);
        Self { exact, ln: exponent as f64 * (base as f64).ln() }
    }

    fn from_binomial(n: usize, k: usize) -> Self {
        let apply_factor =
            |count: u128, i: usize| Some(count.checked_mul((n - i) as u128)? / (i as u128 + 1));
        Self {
            exact: (0..k.min(n - k)).try_fold(1, apply_factor),
            ln: compute_ln_factorial(n) - compute_ln_factorial(k) - compute_ln_factorial(n - k),
        }
    }

    /// The number of labelings with the given group sizes.
    pub fn from_multinomial(group_sizes: impl Iterator<Item = usize>) -> Self {
        let mut row_count = 0;
        group_sizes.fold(Self::ONE, |count, size| {
            row_count += size;
            count * Self::from_binomial(row_count, size)
        })
    }
}

fn compute_ln_factorial(n: usize) -> f64 {
    libm::lgamma(n as f64 + 1.0)
}

impl Mul for PermutationCount {
    type Output = Self;
    #[expect(clippy::suspicious_arithmetic_impl, reason = "logarithms add")]
    fn mul(self, other: Self) -> Self {
        let exact = self.exact.zip(other.exact).and_then(|(a, b)| a.checked_mul(b));
        Self { exact, ln: self.ln + other.ln }
    }
}

impl std::fmt::Display for PermutationCount {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let log10 = self.ln / LN_10;
        match self.exact {
            Some(count) => write!(f, "{count}"),
            None => write!(f, "about {:.1}e{}", 10f64.powf(log10.fract()), log10.trunc()),
        }
    }
}

/// Advances to the next distinct permutation, or wraps around to the first and returns false.
pub(super) fn advance_permutation(items: &mut [u32]) -> bool {
    let Some(pivot) = items.windows(2).rposition(|pair| pair[0] < pair[1]) else {
        items.reverse();
        return false;
    };
    let larger_count = items[pivot + 1..].partition_point(|&item| item > items[pivot]);
    items.swap(pivot, pivot + larger_count);
    items[pivot + 1..].reverse();
    true
}

/// Increments `shifts` as a mixed-radix number with the radices `lengths`.
pub(super) fn advance_shifts(shifts: &mut [usize], lengths: &[usize]) {
    for (shift, length) in shifts.iter_mut().zip(lengths).rev() {
        *shift = (*shift + 1) % length;
        if *shift > 0 {
            break;
        }
    }
}
