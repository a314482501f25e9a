//! The Hilbert-Schmidt independence criterion (Gretton et al. 2008).

use super::dcov;
use super::design::OrderedOutcome;
use super::statistic::{IndependenceTest, name_pair};
use crate::capabilities;
use crate::error::Result;
use crate::inference::Outcome;
use crate::input::Block;
use crate::numeric::ScaleFactor;
use crate::options::Options;
use crate::pairwise::{CenteredMatrix, MatrixKind};
use crate::permutation::Order;

pub(crate) const DEFINITION: IndependenceTest = IndependenceTest {
    family: MatrixKind::Kernel,
    capabilities: &capabilities::HSIC,
    multiway_capabilities: &capabilities::HSIC,
    unit: |x, y| {
        x.matrix.unit * y.matrix.unit * ScaleFactor::from_f64((x.n() * x.n()) as f64).recip()
    },
    ..dcov::DEFINITION
};

/// The result of [`hsic`] or [`dhsic`](super::dhsic()).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Hsic {
    /// The statistic and its calibration. With a bandwidth grid, the statistic is the maximum
    /// z-score, and the other fields describe the selected bandwidths.
    pub outcome: Outcome,
    /// The order of the Monte Carlo resamples, if there were any.
    pub order: Option<Order>,
    /// Each block's bandwidth in its own units. NaN for a Gram matrix, and for the median of a
    /// constant block.
    pub bandwidths: Vec<f64>,
}

impl Hsic {
    pub(super) fn new<'p>(
        OrderedOutcome { outcome, order }: OrderedOutcome,
        blocks: impl IntoIterator<Item = &'p CenteredMatrix<'p>>,
    ) -> Self {
        let bandwidths = blocks.into_iter().map(|block| block.matrix.bandwidth).collect();
        Self { outcome, order, bandwidths }
    }
}

/// Tests whether `x` and `y` are independent, by tr(K H L H) / n^2 for their Gram matrices K, L.
///
/// ```
/// use distkern::{Options, independence::hsic, ndarray::array};
///
/// let result = hsic(&array![0.0, 1.0, 3.0], &array![5.0, 5.0, 9.0], &Options::default())?;
/// assert_eq!(result.bandwidths, [2.0, 4.0]);
/// # Ok::<(), distkern::Error>(())
/// ```
pub fn hsic<'a>(
    x: impl Into<Block<'a>>,
    y: impl Into<Block<'a>>,
    options: &Options,
) -> Result<Hsic> {
    DEFINITION.run_test(&name_pair(x, y), options, |ctx, design, blocks| {
        let (pair, calibrated) = DEFINITION.test_pair(ctx, design, [&blocks[0], &blocks[1]])?;
        Ok(Hsic::new(calibrated, pair.blocks))
    })
}
