//! Total distance multivariance (Boettcher, Keller-Ressel and Schilling 2019).

use super::dcov;
use super::design::OrderedOutcome;
use super::statistic::{IndependenceTest, name_by_index};
use crate::backend::{MultiwayProduct, ProductFactor, ProductForm, RowTerm};
use crate::capabilities;
use crate::error::Result;
use crate::inference::Outcome;
use crate::input::Block;
use crate::numeric::ScaleFactor;
use crate::options::Options;
use crate::pairwise::CenteredMatrix;
use crate::permutation::Order;

pub(crate) const DEFINITION: IndependenceTest = IndependenceTest {
    capabilities: &capabilities::MULTIVARIANCE,
    multiway_capabilities: &capabilities::MULTIWAY_MULTIVARIANCE,
    unit: |x, y| {
        ScaleFactor::from_f64(compute_inverse_mean(x) * compute_inverse_mean(y) / x.n() as f64)
    },
    ..dcov::DEFINITION
};

/// The result of [`distance_multivariance`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DistanceMultivariance {
    /// The statistic and its calibration.
    pub outcome: Outcome,
    /// The order of the Monte Carlo resamples, if there were any.
    pub order: Option<Order>,
}

/// Tests whether the d blocks are mutually independent, by
/// n [mean(prod (1 + A)) - 1] / (2^d - d - 1), where A = -H D H / mean(D) for distances D.
///
/// ```
/// use distkern::{Options, independence::distance_multivariance, ndarray::array};
///
/// let (x, y, xor) = (array![0., 0., 1., 1.], array![0., 1., 0., 1.], array![0., 1., 1., 0.]);
/// let result = distance_multivariance([&x, &y, &xor], &Options::default())?;
/// assert!((result.outcome.statistic - 1.0).abs() < 1e-12);
/// # Ok::<(), distkern::Error>(())
/// ```
pub fn distance_multivariance<'a>(
    blocks: impl IntoIterator<Item: Into<Block<'a>>>,
    options: &Options,
) -> Result<DistanceMultivariance> {
    DEFINITION.run_test(&name_by_index(blocks), options, |ctx, design, blocks| {
        let OrderedOutcome { outcome, order } = if let [x, y] = &blocks[..] {
            DEFINITION.test_pair(ctx, design, [x, y])?.1
        } else {
            let factors: Vec<_> = blocks.iter().map(build_factor).collect();
            let double =
                |factor: &ProductFactor| factor.offsets.iter().map(|value| 2.0 * value).collect();
            let values = factors.iter().map(double).collect();
            let row_terms = vec![RowTerm { weight: 1.0 / blocks[0].n() as f64, values }];
            let form = ProductForm::Expanded;
            let product = MultiwayProduct { form, factors, row_terms, means: Vec::new() };
            let subset_count = 2f64.powi(blocks.len() as i32) - blocks.len() as f64 - 1.0;
            let unit = ScaleFactor::from_f64(subset_count).recip();
            DEFINITION.test_multiway(ctx, design, &product, 0.0, unit)?
        };
        Ok(DistanceMultivariance { outcome, order })
    })
}

/// The reciprocal of the mean distance, or 0 for a constant block, whose A is 0.
fn compute_inverse_mean(block: &CenteredMatrix) -> f64 {
    Some(block.compute_mean()).filter(|&mean| mean > 0.0).map_or(0.0, f64::recip)
}

fn build_factor<'p>(block: &'p CenteredMatrix<'p>) -> ProductFactor<'p> {
    let inverse = compute_inverse_mean(block);
    let half_mean = block.compute_mean() / 2.0;
    let n = block.n() as f64;
    let offsets =
        block.centering.row_sums.iter().map(|sum| (sum / n - half_mean) * inverse).collect();
    let cancellation_magnitude = 4.0 * half_mean * inverse;
    ProductFactor { block, scale: -inverse, offsets, cancellation_magnitude }
}
