//! Independence of two blocks given a third.

use crate::capabilities;
use crate::conditional::{
    CheckedPair, Given, ResidualBlock, Statistic, report_peak_memory, test_pair,
};
use crate::error::{Error, Result, require_rows};
use crate::inference::{
    CalibrationPlan, CyclicShiftCost, ObservedScore, Outcome, PermutationStatistic, ScoreEstimate,
    Scorer,
};
use crate::input::{Block, Variables};
use crate::numeric::ScaleFactor;
use crate::options::{Calibration, Options};
use crate::permutation::{PermutationBatch, PermutationDesign, PermutationLayout};
use crate::regression::regressor::Regressor;
use crate::runtime::ExecutionContext;

/// With fewer rows, the regressions leave too little to test.
pub(crate) const MIN_ROWS: usize = 20;

/// The result of [`conditional_hsic`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ConditionalHsic {
    /// The statistic and its calibration.
    pub outcome: Outcome,
    /// For x and for y, whether it is constant or a function of `given`, as far as can be told. If
    /// either is, the statistic is 0 and the p-value 1.
    pub determined: [bool; 2],
}

/// Tests whether `x` and `y` are independent given `given`, in time and memory linear in the rows.
///
/// Bounded features of each side are regressed on `given`, and the statistic measures how far
/// their residuals covary, overall and from place to place. No test of this hypothesis has an
/// exact level (Shah and Peters 2020): this one needs independent rows, and regressions that can
/// be learned from them. If regression errors that `x` and `y` share could explain a small p-value,
/// the result is [`Error::GivenUndersampled`].
///
/// [`Calibration::Auto`] means [`Calibration::Approximate`] here, and Monte Carlo draws give half
/// of the rows a negative sign. Exact calibration, cycles, strata and dependent rows are refused.
///
/// ```
/// use distkern::{Options, independence::conditional_hsic, ndarray::Array1};
///
/// let noise = |seed: f64| Array1::from_shape_fn(300, |i| (seed * (i * i) as f64).sin());
/// let (z, options) = (noise(1.0), Options::default());
/// let (x, y) = (&z * &z + noise(2f64.sqrt()) / 4.0, z.cos() + noise(3f64.sqrt()) / 4.0);
/// assert!(conditional_hsic(&x, &y, &z, &options)?.outcome.pvalue > 0.05);
/// assert!(conditional_hsic(&x, &(&y + &x), &z, &options)?.outcome.pvalue < 1e-6);
/// # Ok::<(), distkern::Error>(())
/// ```
pub fn conditional_hsic<'x, 'y, 'z>(
    x: impl Into<Variables<'x>>,
    y: impl Into<Variables<'y>>,
    given: impl Into<Variables<'z>>,
    options: &Options,
) -> Result<ConditionalHsic> {
    run_test([&x.into(), &y.into(), &given.into()], None, options)
}

/// [`conditional_hsic`], whose regressions also use the cross-fitted predictions of `regressor`.
pub fn conditional_hsic_with_regressor<'x, 'y, 'z>(
    x: impl Into<Variables<'x>>,
    y: impl Into<Variables<'y>>,
    given: impl Into<Variables<'z>>,
    regressor: &dyn Regressor,
    options: &Options,
) -> Result<ConditionalHsic> {
    run_test([&x.into(), &y.into(), &given.into()], Some(regressor), options)
}

fn run_test(
    [x, y, given]: [&Variables; 3],
    regressor: Option<&dyn Regressor>,
    options: &Options,
) -> Result<ConditionalHsic> {
    let run = |ctx: &ExecutionContext| {
        capabilities::CONDITIONAL_HSIC.validate_options(options, false)?;
        x.validate_label_columns("x")?;
        y.validate_label_columns("y")?;
        let blocks =
            [Block::from(x.values()).with_name("x"), Block::from(y.values()).with_name("y")];
        let rows = given.select_usable_rows(ctx, &[&blocks[0], &blocks[1]], options.nan_policy)?;
        require_rows("x", rows.len(), MIN_ROWS)?;
        let width = x.width() + y.width() + given.width();
        let _columns = ctx.reserve_bytes(width * rows.len() * size_of::<f64>())?;
        let columns = [x.read_columns(ctx, "x", &rows)?, y.read_columns(ctx, "y", &rows)?];
        let given =
            Given::new(ctx, rows.len(), given.read_columns(ctx, "given", &rows)?, regressor)?;
        // Single columns get a thread each, and wider sides distribute their own columns.
        let cost_ns = if x.width() + y.width() == 2 { 1000.0 * rows.len() as f64 } else { 0.0 };
        let sides =
            ctx.map_parallel(&columns, cost_ns, |ctx, side| ResidualBlock::new(ctx, &given, side))?;
        let pair = test_pair(ctx, &given, [&sides[0], &sides[1]])?;
        Ok(ConditionalHsic {
            outcome: calibrate_pair(ctx, &pair, rows.len(), options)?,
            determined: pair.determined,
        })
    };
    options.run_with_context(|ctx| {
        run(ctx).map_err(|error| report_peak_memory(error, ctx, [x, y], given))
    })
}

pub(crate) fn calibrate_pair(
    ctx: &ExecutionContext,
    pair: &CheckedPair,
    n: usize,
    options: &Options,
) -> Result<Outcome> {
    if pair.is_biased && options.calibration != Calibration::None {
        return Err(Error::GivenUndersampled);
    }
    let statistic = &pair.statistic;
    let observed =
        ObservedScore::new(statistic.value, statistic.bound_rounding_error(), ScaleFactor::ONE);
    let observed = ObservedScore { is_nonnegative: true, ..observed };
    if matches!(options.calibration, Calibration::Auto | Calibration::Approximate) {
        let pvalue = if observed.is_zero() { 1.0 } else { statistic.pvalue };
        return Ok(Outcome::from_approximation(&observed, n, options.rng.resolve_seed()?, pvalue));
    }
    let plan = CalibrationPlan::new(options, PermutationDesign::from_sign_flips(n))?;
    plan.calibrate_statistic(ctx, &observed, statistic, CyclicShiftCost::NEVER, || Ok(None))
}

impl PermutationStatistic for Statistic {
    fn create_scorer(
        &self,
        _ctx: &ExecutionContext,
        _layout: &PermutationLayout,
    ) -> Result<Box<dyn Scorer + '_>> {
        Ok(Box::new(self))
    }

    /// Features are bounded, so no term is an outlier.
    fn compute_typical_to_max_ratio(&self, _ctx: &ExecutionContext) -> Result<f64> {
        Ok(1.0)
    }
}

impl Scorer for &Statistic {
    fn estimate_scores(
        &mut self,
        ctx: &ExecutionContext,
        resamples: PermutationBatch,
    ) -> Result<Vec<ScoreEstimate>> {
        let scores = self.score_resamples(ctx, &resamples.iter().collect::<Vec<_>>())?;
        Ok(scores.into_iter().map(|score| ScoreEstimate { score, error_bound: 0.0 }).collect())
    }

    fn is_exact_score_quadratic(&self) -> bool {
        false
    }

    fn compute_exact_scores(
        &self,
        ctx: &ExecutionContext,
        resamples: &[&[u32]],
    ) -> Result<Vec<f64>> {
        self.score_resamples(ctx, resamples)
    }
}
