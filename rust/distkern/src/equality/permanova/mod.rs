//! PERMANOVA (Anderson 2001), which with exponent 1 is DISCO (Rizzo and Szekely 2010).

mod freedman_lane;
mod projection;
mod quadratic_forms;

use std::borrow::Cow;

use super::design::{GroupDesign, SizeRequirement};
use super::samples::Samples;
use crate::backend::{GroupSums, StudentizedRatio};
use crate::capabilities;
use crate::error::{Error, Result, reject_argument, require_rows};
use crate::inference::{CalibrationPlan, CyclicShiftCost, ObservedScore, Outcome};
use crate::input::{VariableColumn, Variables, factorize_codes};
use crate::numeric::{DoubleDouble, ScaleFactor};
use crate::options::{Calibration, DEFAULT_STOP_AFTER, Options};
use crate::permutation::{PermutationDesign, PermutationTarget};
use crate::runtime::ExecutionContext;
use freedman_lane::{CovariateFit, SumsOfSquares};
use projection::DesignBasis;

/// Permutation is restricted to the cells of `given` if they allow this many labelings.
const MIN_LABELINGS_IN_CELLS: u128 = 1000;
/// If `given` also has numeric columns, the mean cell size must not exceed this. Larger cells
/// remove too few degrees of freedom to make the permutation of residuals conservative.
const MAX_MEAN_CELL_SIZE: usize = 10;

/// What [`permanova`] fits. Fields may be added, so end with `..Model::default()`.
#[derive(Clone, Debug)]
pub struct Model<'a> {
    /// Covariates, which are fitted before the groups. Numbers enter linearly.
    pub given: Option<Variables<'a>>,
    /// The power of the distances, above 0 and at most 2, which is the default. The measure's own
    /// exponent must be left at 1.
    pub exponent: f64,
    /// Whether to assume that the groups are equally dispersed, and so order resamples by F. By
    /// default, exponent 2 orders them by a studentized statistic, which allows for unequal
    /// dispersions, and resamples stay within the cells of categorical covariates.
    pub equal_var: bool,
}

impl Default for Model<'_> {
    fn default() -> Self {
        Self { given: None, exponent: 2.0, equal_var: false }
    }
}

/// The result of [`permanova`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Permanova {
    /// The statistic F, and its calibration. The z-score is that of the groups' sum of squares at
    /// which F would equal `robust_statistic`.
    pub outcome: Outcome,
    /// The statistic that orders the resamples: F with a denominator that allows for unequal
    /// dispersions. It is F itself under `equal_var` or an exponent below 2, unless there are
    /// clusters.
    pub robust_statistic: f64,
    /// The groups' sum of squares beyond `given`.
    pub sum_of_squares: f64,
    /// The compared groups, numbered by first appearance. Those without usable rows are dropped.
    pub groups: Vec<usize>,
    /// The number of rows used from each group.
    pub sizes: Vec<usize>,
    /// The fraction of the total sum of squares that the groups explain beyond `given`.
    pub r_squared: f64,
    /// The degrees of freedom of the groups, and of the residual.
    pub df: [usize; 2],
}

/// Tests whether the groups differ, by the F ratio of a linear model on distances.
///
/// Groups are weighted by size, so small groups do not reduce its power. On Euclidean rows,
/// exponent 2 compares means even if dispersions differ, and a lower exponent compares
/// distributions. With covariates, a resample permutes the design against the residual matrix
/// (Freedman and Lane 1983), within the cells of categorical covariates if those allow 1,000
/// labelings.
///
/// ```
/// use distkern::equality::{Model, Samples, permanova};
/// use distkern::{Labels, Options, ndarray::array};
///
/// let values = array![1.0, 2.0, 3.0, 7.0, 8.0, 9.0];
/// let samples = Samples::pooled(&values, Labels::new([0, 0, 0, 1, 1, 1]));
/// let result = permanova(&samples, &Model::default(), &Options::default())?;
/// assert!((result.outcome.statistic - 54.0).abs() < 1e-12 && result.df == [1, 4]);
/// # Ok::<(), distkern::Error>(())
/// ```
pub fn permanova(samples: &Samples, model: &Model, options: &Options) -> Result<Permanova> {
    model.validate_options(options)?;
    let run = |ctx: &ExecutionContext, design: &GroupDesign| run_test(ctx, design, model, options);
    samples.run_with_covariates(model.given.as_ref(), &model.adapt_options(options), run)
}

impl Model<'_> {
    pub(crate) fn validate_options(&self, options: &Options) -> Result<()> {
        if !(self.exponent > 0.0 && self.exponent <= 2.0) {
            let reason = format!("must be above 0 and at most 2, not {}", self.exponent);
            return reject_argument("exponent", reason);
        }
        let has_given = self.given.as_ref().is_some_and(|given| given.width() > 0);
        let capabilities =
            if has_given { capabilities::ADJUSTED_PERMANOVA } else { capabilities::PERMANOVA };
        capabilities.validate_options(options, false)
    }

    /// The options for the [`GroupDesign`]. Covariates use a separate permutation design, whose
    /// size alone determines whether exact calibration is possible.
    pub(crate) fn adapt_options<'o>(&self, options: &'o Options) -> Cow<'o, Options> {
        match (&self.given, options.calibration) {
            (Some(_), Calibration::Exact) => {
                Cow::Owned(Options { calibration: Calibration::Auto, ..options.clone() })
            }
            _ => Cow::Borrowed(options),
        }
    }

    fn read_covariates(&self, design: &GroupDesign) -> Result<Vec<VariableColumn>> {
        let Some(given) = &self.given else { return Ok(Vec::new()) };
        let rows = design.list_first_rows();
        let columns = (0..given.width()).map(|index| given.read_column("given", index, &rows));
        let columns: Vec<VariableColumn> = columns.collect::<Result<_>>()?;
        if self.exponent < 2.0 && columns.iter().any(VariableColumn::has_three_numbers) {
            return reject_argument(
                "given",
                "can hold numbers only if exponent is 2: at a lower exponent, a linear fit does \
                 not remove their effect. Bin them and pass them as strata, or use conditional_hsic",
            );
        }
        Ok(columns)
    }
}

/// The cell (stratum crossed with categorical covariates) of each row, if permutation is to be
/// restricted to cells. That is exact for categorical covariates, whereas residuals are correlated
/// within a cell and retain its dispersion.
fn find_cells(design: &GroupDesign, covariates: &[VariableColumn]) -> Option<Vec<u32>> {
    let row_count = design.unit_count();
    let categorical: Vec<Vec<u32>> =
        covariates.iter().filter_map(VariableColumn::to_codes).collect();
    let cross = |cells: Vec<u32>, codes: &[u32]| factorize_codes(cells.into_iter().zip(codes));
    let cells = categorical.iter().map(Vec::as_slice).fold(vec![0; row_count], cross);
    let cell_count = cells.iter().max().map_or(0, |&last| last as usize + 1);
    if categorical.len() < covariates.len() && MAX_MEAN_CELL_SIZE * cell_count < row_count {
        return None;
    }
    let cells = design.plan.design.strata().into_iter().fold(cells, cross);
    let target = PermutationTarget::Labels(design.labels.clone());
    let labelings = PermutationDesign::new(target, Some(cells.clone()));
    (cell_count > 1 && labelings.has_size(MIN_LABELINGS_IN_CELLS)).then_some(cells)
}

/// The plan that permutes the rows of the design.
fn plan_with_covariates(
    design: &GroupDesign,
    cells: Option<Vec<u32>>,
    options: &Options,
) -> Result<CalibrationPlan> {
    let mut options = options.clone();
    // The approximation assumes unrestricted permutation, so it is invalid within cells.
    if cells.is_some() && options.calibration == Calibration::Approximate {
        options.calibration = Calibration::Auto;
        options.stop_after.get_or_insert(DEFAULT_STOP_AFTER);
    }
    let strata = cells.or_else(|| design.plan.design.strata().map(<[u32]>::to_vec));
    let target = PermutationTarget::Rows { row_count: design.unit_count(), block_count: 2 };
    CalibrationPlan::new(&options, PermutationDesign::new(target, strata))
}

pub(crate) fn run_test(
    ctx: &ExecutionContext,
    design: &GroupDesign,
    model: &Model,
    options: &Options,
) -> Result<Permanova> {
    if design.block.measure.exponent != 1.0 {
        return reject_argument("exponent", "of permanova must be set in Model, not in Measure");
    }
    design.require_group_rows(1)?;
    let subsampled = design.subsample_clusters(ctx, SizeRequirement::Bounded)?;
    let design = subsampled.as_ref().unwrap_or(design);
    let row_count = design.unit_count();
    let sizes = &design.sizes;
    let covariates = model.read_covariates(design)?;
    let mut basis = DesignBasis::default();
    covariates.iter().try_for_each(|column| basis.add_column(ctx, column))?;
    let covariate_rank = basis.vectors.len();
    let mut group_df = sizes.len() - 1;
    if covariate_rank > 0 {
        let groups =
            VariableColumn::Labels { codes: design.labels.clone(), class_count: sizes.len() };
        basis.add_column(ctx, &groups)?;
        group_df = basis.vectors.len() - covariate_rank;
    }
    if group_df == 0 {
        return Err(Error::GroupsDetermined);
    }
    let min_rows = covariate_rank + group_df + 2;
    require_rows("permanova with these groups and given", row_count, min_rows)?;
    let df = [group_df, row_count - 1 - covariate_rank - group_df];

    let bytes = GroupSums::estimate_diagonal_bytes(row_count, sizes.len());
    let (matrix, _reservation) = &design.build_power_matrix(ctx, model.exponent, bytes)?;
    let sums = GroupSums::from_anova_contrast(ctx, matrix, &design.labels, sizes)?;
    let is_studentized =
        design.aggregates_clusters() || (model.exponent == 2.0 && !model.equal_var);
    let robust_denominator;
    let (squares, outcome) = if covariate_rank > 0 {
        let cells = (!model.equal_var).then(|| find_cells(design, &covariates)).flatten();
        let has_cells = cells.is_some();
        let plan = plan_with_covariates(design, cells, options)?;
        let name = &design.block.name;
        let mut fit =
            CovariateFit::new(ctx, name, matrix, &sums, &basis, covariate_rank, is_studentized)?;
        robust_denominator = fit.squares.get_floored_denominator();
        let outcome = if has_cells {
            fit.calibrate_within_cells(ctx, &plan)
        } else {
            fit.calibrate_ratio(ctx, &plan)
        };
        (fit.squares, design.with_sample_size(outcome?))
    } else {
        if model.given.is_some() {
            // With constant covariates the groups' design applies, and its size is not yet
            // validated.
            CalibrationPlan::new(options, design.plan.design.clone())?;
        }
        let (squares, outcome) =
            test_one_factor(ctx, design, &sums, matrix.is_definite(), is_studentized)?;
        robust_denominator = squares.get_floored_denominator();
        (squares, outcome)
    };

    let total = sums.compute_total_sum_of_squares();
    let get_fraction = |part: f64| if part == 0.0 { 0.0 } else { part / total };
    let null_expectation = df[0] as f64 * squares.weighted_residual / df[1] as f64;
    Ok(Permanova {
        outcome: Outcome {
            effect_corrected: get_fraction(squares.between - null_expectation),
            ..convert_to_ratios(outcome, &squares, df)
        },
        robust_statistic: compute_ratio(squares.between, robust_denominator, df),
        sum_of_squares: matrix.unit.scale_value(squares.between),
        groups: design.groups.clone(),
        sizes: sizes.clone(),
        r_squared: get_fraction(squares.between),
        df,
    })
}

fn test_one_factor(
    ctx: &ExecutionContext,
    design: &GroupDesign,
    sums: &GroupSums,
    is_nonnegative: bool,
    is_studentized: bool,
) -> Result<(SumsOfSquares, Outcome)> {
    let sizes = &design.sizes;
    let observed = ObservedScore {
        is_nonnegative,
        ..ObservedScore::new(sums.compute_score(), sums.compute_error_bound(), ScaleFactor::ONE)
    };
    let within =
        sizes.iter().enumerate().map(|(a, &size)| sums.block_sums[[a, a]] / (2 * size) as f64);
    let residual = within.sum::<DoubleDouble>().to_f64();
    let mut squares = SumsOfSquares {
        between: observed.compute_statistic(),
        residual,
        weighted_residual: residual,
        error: observed.compute_statistic_error(),
    };
    let shift_cost = CyclicShiftCost::from_groups(sizes);
    let ratio =
        (is_studentized && !design.is_balanced()).then(|| StudentizedRatio::new(sums)).flatten();
    let Some(ratio) = ratio else {
        return Ok((squares, design.calibrate_statistic(ctx, &observed, sums, shift_cost)?));
    };
    squares.weighted_residual = ratio.compute_weighted_residual();
    let observed = ratio.compute_observed_score();
    Ok((squares, design.calibrate_statistic(ctx, &observed, &ratio, shift_cost)?))
}

fn compute_ratio(between: f64, residual: f64, df: [usize; 2]) -> f64 {
    if between == 0.0 { 0.0 } else { between / residual.max(0.0) * (df[1] as f64 / df[0] as f64) }
}

/// Converts `outcome` from the between-group sum of squares to F. Studentized ratios of resamples
/// are rescaled so that they reach F exactly when they reach the observed ratio.
fn convert_to_ratios(mut outcome: Outcome, squares: &SumsOfSquares, df: [usize; 2]) -> Outcome {
    let SumsOfSquares { between, residual, error, .. } = *squares;
    outcome.statistic = compute_ratio(between, residual, df);
    let upper = compute_ratio(between.abs() + error, residual - error, df);
    outcome.statistic_error =
        if upper.is_finite() { upper - outcome.statistic.abs() } else { upper };
    let scale = if residual > 0.0 { squares.get_floored_denominator() / residual } else { 1.0 };
    for value in &mut outcome.null_distribution {
        *value = scale * compute_ratio(*value, residual + (between - *value), df);
    }
    outcome
}
