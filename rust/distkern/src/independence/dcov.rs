//! Distance covariance (Szekely, Rizzo and Bakirov 2007).

use super::design::OrderedOutcome;
use super::statistic::{IndependenceTest, name_pair};
use crate::capabilities;
use crate::error::Result;
use crate::inference::Outcome;
use crate::input::Block;
use crate::numeric::{ScaleFactor, signed_sqrt};
use crate::options::{Calibration, Options};
use crate::pairwise::MatrixKind;
use crate::permutation::Order;

pub(crate) const DEFINITION: IndependenceTest = IndependenceTest {
    family: MatrixKind::Distance,
    is_squared_norm: true,
    capabilities: &capabilities::DISTANCE_COVARIANCE,
    multiway_capabilities: &capabilities::DISTANCE_COVARIANCE,
    is_symmetric: true,
    min_rows: |_| 2,
    unit: |x, y| x.matrix.unit * y.matrix.unit * ScaleFactor::from_f64(x.n() as f64).recip(),
};

/// The result of [`distance_covariance`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DistanceCovariance {
    /// The statistic n V^2, and its calibration.
    pub outcome: Outcome,
    /// The order of the Monte Carlo resamples, if there were any.
    pub order: Option<Order>,
    /// V. If precomputed distances make V^2 negative, this root keeps the sign, as does `dcor`.
    pub dcov: f64,
    /// The distance correlation.
    pub dcor: f64,
    /// V of x with itself.
    pub dvar_x: f64,
    /// V of y with itself.
    pub dvar_y: f64,
    /// The squared correlation from U-centered distances. It is signed, and NaN below four rows.
    pub dcor2_unbiased: f64,
}

/// Tests whether `x` and `y` are independent, by n V^2: V^2 is the mean product of their doubly
/// centered distance matrices.
///
/// ```
/// use distkern::{Options, independence::distance_covariance, ndarray::array};
///
/// let x = array![0.0, 1.0, 3.0, 7.0, 8.0];
/// let result = distance_covariance(&x, &x, &Options::default())?;
/// assert_eq!(result.outcome.pvalue, 1.0 / 120.0);
/// # Ok::<(), distkern::Error>(())
/// ```
pub fn distance_covariance<'a>(
    x: impl Into<Block<'a>>,
    y: impl Into<Block<'a>>,
    options: &Options,
) -> Result<DistanceCovariance> {
    DEFINITION.run_test(&name_pair(x, y), options, |ctx, design, blocks| {
        let (pair, OrderedOutcome { outcome, order }) =
            DEFINITION.test_pair(ctx, design, [&blocks[0], &blocks[1]])?;
        let compute_root = |sum: f64, a: usize, b: usize| {
            let unit = (blocks[a].matrix.unit * blocks[b].matrix.unit).powf(0.5);
            unit.scale_value(signed_sqrt(sum) / blocks[0].n() as f64)
        };
        let dcor = signed_sqrt(pair.compute_correlation());
        Ok(DistanceCovariance {
            dcov: if dcor == 0.0 { 0.0 } else { compute_root(pair.sum, 0, 1) },
            dcor,
            dvar_x: compute_root(pair.compute_squared_norm(0), 0, 0),
            dvar_y: compute_root(pair.compute_squared_norm(1), 1, 1),
            dcor2_unbiased: outcome.effect_corrected,
            outcome,
            order,
        })
    })
}

/// The distance correlation alone. Options that concern calibration are ignored.
///
/// ```
/// use distkern::{Options, independence::distance_correlation, ndarray::array};
///
/// let (x, y) = (array![0.0, 1.0, 3.0, 7.0, 8.0, 12.0], array![2.0, 0.0, 5.0, 4.0, 11.0, 9.0]);
/// assert!((distance_correlation(&x, &y, &Options::default())? - 0.858672804590705).abs() < 1e-14);
/// # Ok::<(), distkern::Error>(())
/// ```
pub fn distance_correlation<'a>(
    x: impl Into<Block<'a>>,
    y: impl Into<Block<'a>>,
    options: &Options,
) -> Result<f64> {
    let options = Options {
        calibration: Calibration::None,
        strata: None,
        confidence_level: None,
        ..options.clone()
    };
    Ok(distance_covariance(x, y, &options)?.dcor)
}
