//! The harness that tests every backend's estimates against their error bounds, on seeded data
//! that is designed to make rounding errors accumulate.
//!
//! A backend's test calls [`check_error_bounds`], builds its scorer for each [`BoundTestCase`], and
//! passes that to [`BoundTestCase::assert_estimates_within_bounds`]. This command prints the
//! largest ratio of error to bound for each:
//!
//! ```text
//! cargo test -p distkern --lib within_bound -- --nocapture
//! ```
//!
//! `BOUND_SCALE=0.01` multiplies every bound, to show that a test fails if its bound is too small.

use std::cell::{Cell, RefCell};

use ndarray::Array2;
use rand_pcg::Pcg64;
use rand_pcg::rand_core::Rng;

use crate::error::Result;
use crate::inference::Scorer;
use crate::input::{Bandwidth, Block, Kernel, Measure, Metric};
use crate::numeric::DoubleDouble;
use crate::options::Options;
use crate::pairwise::{CenteredMatrix, Matrix, MatrixKind};
use crate::permutation::{PermutationBatch, PermutationLayout};
use crate::runtime::ExecutionContext;
use crate::simd::InstructionSet;

const BLOCK_COUNT: usize = 4;

/// One data set, on one instruction set.
pub(crate) struct BoundTestCase<'t> {
    pub ctx: &'t ExecutionContext<'t>,
    pub n: usize,
    name: &'t str,
    kind: InputKind,
    arrays: &'t [Array2<f64>],
    rng: RefCell<Pcg64>,
    bound_scale: f64,
    /// The largest ratio of an error to its bound so far.
    max_ratio: Cell<f64>,
}

/// Calls `run_case` for every row count, input kind, distribution and instruction set.
pub(crate) fn check_error_bounds(
    backend: &str,
    row_counts: &[usize],
    kinds: &[InputKind],
    run_case: impl Fn(&BoundTestCase) -> Result<()>,
) {
    let bound_scale = std::env::var("BOUND_SCALE").map_or(1.0, |text| text.parse().unwrap());
    let mut worst = (0.0, String::new());
    for (&n, &kind) in row_counts.iter().flat_map(|n| kinds.iter().map(move |kind| (n, kind))) {
        for distribution in TestDistribution::ALL {
            let arrays: &Vec<_> =
                &(0..BLOCK_COUNT).map(|k| kind.generate_array(distribution, n, k)).collect();
            for set in InstructionSet::available() {
                let name =
                    &format!("{backend}: {distribution:?} {kind:?}, n = {n}, {}", set.name());
                let options =
                    Options { instruction_set: Some(set), workers: Some(1), ..Options::default() };
                let ratio = options.run_with_context(|ctx| {
                    let rng = RefCell::new(Pcg64::new(n as u128, 1));
                    let max_ratio = Cell::new(0.0);
                    let case =
                        BoundTestCase { ctx, n, name, kind, arrays, rng, bound_scale, max_ratio };
                    run_case(&case).map(|()| case.max_ratio.get())
                });
                let ratio = ratio.unwrap_or_else(|error| panic!("{name}: {error}"));
                if ratio > worst.0 {
                    worst = (ratio, name.clone());
                }
            }
        }
    }
    println!("maximum error / bound = {:.3} for {}", worst.0, worst.1);
    assert!(worst.0 > 0.0, "{backend}: every error was 0, so the backend did not run");
}

impl<'t> BoundTestCase<'t> {
    /// One of four blocks. They are nearly proportional, so the identity permutation is extreme.
    pub fn build_matrix(&self, index: usize) -> Result<Matrix<'t>> {
        let (block, kind) = self.kind.create_block(&self.arrays[index]);
        Matrix::new(self.ctx, &block, &self.list_rows(), kind)
    }

    /// The first `count` blocks, centered.
    pub fn build_blocks(&self, count: usize) -> Result<Vec<CenteredMatrix<'t>>> {
        let blocks = self.arrays[..count].iter().map(|array| self.kind.create_block(array));
        blocks
            .map(|(block, kind)| CenteredMatrix::new(self.ctx, &block, &self.list_rows(), kind))
            .collect()
    }

    /// A block's entries without any rounding, for the kinds in [`InputKind::EXACT`].
    pub fn compute_exact_entries(&self, index: usize) -> Result<Array2<DoubleDouble>> {
        let array = &self.arrays[index];
        let get_entry = |(i, j): (usize, usize)| match (self.kind, [array[[i, 0]], array[[j, 0]]]) {
            (InputKind::Univariate, [a, b]) => DoubleDouble::from_sum(a.max(b), -a.min(b)),
            _ => array[[i, j]].into(),
        };
        let scale = self.build_matrix(index)?.unit.recip().scale_value(1.0);
        Ok(Array2::from_shape_fn((self.n, self.n), |pair| get_entry(pair).mul_power_of_two(scale)))
    }

    fn list_rows(&self) -> Vec<u32> {
        (0..self.n as u32).collect()
    }

    fn shuffle_items(&self, items: &[u32]) -> Vec<u32> {
        let mut items = items.to_vec();
        for i in 1..items.len() {
            items.swap(i, (sample_uniform(&mut self.rng.borrow_mut()) * (i + 1) as f64) as usize);
        }
        items
    }

    /// Blocks in reverse order, and rows shuffled except for the large rows of `Absorption`.
    pub fn sample_layout(&self, block_count: usize) -> PermutationLayout {
        let rows = self.list_rows();
        let (head, tail) = rows.split_at(4.min(self.n / 2));
        let fixed_rows = [head, &self.shuffle_items(tail)].concat();
        PermutationLayout { fixed_rows, block_order: (0..block_count).rev().collect() }
    }

    /// Resamples for a test of independence.
    pub fn sample_permutations(&self, layout: &PermutationLayout) -> Vec<Vec<u32>> {
        let blocks: Vec<_> = layout.block_order[1..]
            .iter()
            .map(|_| self.sample_orders(&layout.fixed_rows))
            .collect();
        let concatenate = |k: usize| blocks.iter().flat_map(|orders| orders[k].clone()).collect();
        (0..blocks[0].len()).map(concatenate).collect()
    }

    /// Resamples for a test of equality. Rows ascend, so the first two separate the groups fully.
    pub fn sample_labelings(&self, sizes: &[usize]) -> Vec<Vec<u32>> {
        let labels = sizes.iter().zip(0..).flat_map(|(&size, label)| vec![label; size]);
        self.sample_orders(&labels.collect::<Vec<_>>())
    }

    /// The `items` in order, reversed, and shuffled 3 to 19 times.
    fn sample_orders(&self, items: &[u32]) -> Vec<Vec<u32>> {
        let mut orders = vec![items.to_vec(), items.iter().rev().copied().collect()];
        orders.extend((0..(600 / self.n).clamp(3, 19)).map(|_| self.shuffle_items(items)));
        orders
    }

    /// For each of the `group_counts` up to n: balanced sizes, and sizes with one large group.
    pub fn list_group_sizes(&self, group_counts: &[usize]) -> Vec<Vec<usize>> {
        let n = self.n;
        let create_sizes = |&k: &usize| {
            let mut unbalanced = vec![2.min(n / k); k];
            unbalanced[1] = n - unbalanced[0] * (k - 1);
            [(0..k).map(|group| (n + group) / k).collect(), unbalanced]
        };
        group_counts.iter().filter(|&&k| k <= n).flat_map(create_sizes).collect()
    }

    /// Panics unless each resample's estimate is within its bound of the exact score.
    pub fn assert_estimates_within_bounds(
        &self,
        scorer: &mut dyn Scorer,
        resamples: &[Vec<u32>],
    ) -> Result<()> {
        let slices: Vec<_> = resamples.iter().map(Vec::as_slice).collect();
        let estimates = scorer
            .estimate_scores(self.ctx, PermutationBatch::new(&slices.concat(), slices[0].len()))?;
        let scores = scorer.compute_exact_scores(self.ctx, &slices)?;
        assert_eq!([estimates.len(), scores.len()], [slices.len(); 2], "{}", self.name);
        for (estimate, score) in estimates.iter().zip(scores) {
            self.assert_within_bound(estimate.score - score, estimate.error_bound);
        }
        Ok(())
    }

    pub fn assert_within_bound(&self, error: f64, bound: f64) {
        let bound = bound * self.bound_scale;
        let is_within = error.abs() <= bound && bound.is_finite();
        assert!(is_within, "{}: error {error:e} exceeds the bound {bound:e}", self.name);
        if error != 0.0 {
            self.max_ratio.set(self.max_ratio.get().max(error.abs() / bound));
        }
    }
}

fn sample_uniform(rng: &mut Pcg64) -> f64 {
    (rng.next_u64() >> 11) as f64 / (1u64 << 53) as f64
}

/// The distribution of the generated values.
#[derive(Clone, Copy, Debug)]
enum TestDistribution {
    Exponential,
    /// Far from the origin, so that few bits vary.
    Offset,
    /// One row is so extreme that centering leaves only a few bits of its entries.
    Outlier,
    /// Over thirty orders of magnitude, so that small terms are added to large sums.
    LogUniform,
    /// Two distinct rows, with this fraction of the first. Equal terms have equal rounding errors.
    Ties(f64),
    /// Two tight clusters, in which terms are nearly equal.
    Clusters,
    /// A few large rows, then many smaller by this many bits, whose terms are absorbed in a sum.
    Absorption(i32),
}

impl TestDistribution {
    const ALL: [Self; 11] = [
        Self::Exponential,
        Self::Offset,
        Self::Outlier,
        Self::LogUniform,
        Self::Ties(0.45),
        Self::Ties(0.97),
        Self::Clusters,
        // Products are absorbed in `f32`. Products, and then the values, are absorbed in `f64`.
        Self::Absorption(12),
        Self::Absorption(27),
        Self::Absorption(31),
        Self::Absorption(53),
    ];

    /// The value for `row` of `n`, which increases with the probability `p` in [0, 1).
    fn compute_quantile(self, p: f64, row: usize, n: usize) -> f64 {
        let select_level = |fraction: f64| if p < fraction && row < n - 1 { 0.1 } else { 0.8 };
        match self {
            Self::Exponential => -(1.0 - p).ln(),
            Self::Offset => 1e12 + p,
            Self::Outlier => p + if row == n - 1 { 1e13 } else { 0.0 },
            Self::LogUniform => 1e30f64.powf(p),
            Self::Ties(fraction) => select_level(fraction),
            Self::Clusters => select_level(0.45) + 1e-7 * p,
            Self::Absorption(_) if row < 4.min(n / 2) => -1.0,
            Self::Absorption(bits) => 0.5f64.powi(bits) * (p + 0.5),
        }
    }
}

/// How the generated values become a matrix.
#[derive(Clone, Copy, Debug)]
pub(crate) enum InputKind {
    /// Distances within one column.
    Univariate,
    /// Distances between rows of three columns.
    Multivariate,
    /// A Gaussian kernel at the median bandwidth.
    Kernel,
    /// A Gaussian kernel that is near 0 for most pairs.
    NarrowKernel,
    Laplacian,
    /// A kernel of the discrete metric.
    Discrete,
    /// A precomputed Gram matrix, with entries of either sign.
    Gram,
    /// A diagonal Gram matrix, whose U-centered part is zero.
    Diagonal,
    /// A Gram matrix of a[i] + a[j], whose U-centered part is only rounding error.
    Additive,
}

impl InputKind {
    /// The kinds that occur in practice.
    pub const COMMON: [Self; 5] =
        [Self::Univariate, Self::Multivariate, Self::Kernel, Self::NarrowKernel, Self::Gram];
    /// The kinds whose entries are known without rounding.
    pub const EXACT: [Self; 4] = [Self::Univariate, Self::Gram, Self::Diagonal, Self::Additive];

    /// The first column ascends. Blocks differ by a factor, and in their other columns.
    fn generate_array(self, distribution: TestDistribution, n: usize, block: usize) -> Array2<f64> {
        let mut rng = Pcg64::new((n << 8 | block) as u128, 1);
        let is_tied =
            matches!(distribution, TestDistribution::Ties(_) | TestDistribution::Clusters);
        let mut generate_rows = |width: usize| {
            Array2::from_shape_fn((n, width), |(row, column)| {
                let ascending = (row as f64 + sample_uniform(&mut rng)) / n as f64;
                let p = if column > 0 && !is_tied { sample_uniform(&mut rng) } else { ascending };
                distribution.compute_quantile(p, row, n) * (1.0 + 0.37 * block as f64)
            })
        };
        let get_entry: fn(f64, f64, bool) -> f64 = match self {
            Self::Gram => |a, b, _| (a - 0.5) * (b - 0.5),
            Self::Diagonal => |a, _, is_diagonal| if is_diagonal { a } else { 0.0 },
            Self::Additive => |a, b, is_diagonal| (a + b) * if is_diagonal { 2.0 } else { 1.0 },
            Self::Univariate => return generate_rows(1),
            _ => return generate_rows(3),
        };
        let values = generate_rows(1);
        Array2::from_shape_fn((n, n), |(i, j)| get_entry(values[[i, 0]], values[[j, 0]], i == j))
    }

    fn create_block(self, array: &Array2<f64>) -> (Block<'_>, MatrixKind) {
        let default = Measure::default();
        let measure = match self {
            Self::Univariate | Self::Multivariate => return (array.into(), MatrixKind::Distance),
            Self::Gram | Self::Diagonal | Self::Additive => {
                return (Block::gram(array), MatrixKind::Kernel);
            }
            Self::Kernel => default,
            Self::NarrowKernel => Measure { bandwidth: Bandwidth::Fixed(0.03), ..default },
            Self::Laplacian => Measure { kernel: Kernel::Laplacian, ..default },
            Self::Discrete => Measure { metric: Metric::Discrete, ..default },
        };
        (Block::from(array).with(measure), MatrixKind::Kernel)
    }
}
