//! One column, reduced to features with mean zero given `given`.
//!
//! Subtracting a function of `given` from a column, or dividing by one, leaves the hypothesis as it
//! is. So the column's mean and scale are removed first, and the remaining noise is expanded in
//! bounded polynomials. These depend on `given` only weakly, which makes their regression easy.
//! Polynomials in the column itself follow, as the other side may be a nonlinear function of that.

use std::f64::consts::TAU;
use std::sync::Arc;

use super::determined::{is_determined, list_levels};
use crate::error::Result;
use crate::linalg::feature_matrix::FeatureMatrix;
use crate::linalg::nystrom::compute_univariate_features;
use crate::linalg::vector::{
    add_scaled, as_slices, compute_mean, multiply_into, multiply_vectors, soft_clip, standardize,
    subtract_vectors,
};
use crate::numeric::{dot, sum_mapped};
use crate::regression::covariates::{Covariates, scale_rank};
use crate::regression::fit::{AdaptiveBasis, Fit, SearchSettings};
use crate::regression::local_process::ResidualAnalysis;
use crate::regression::model_selection::Criterion;
use crate::regression::normalization::NumericColumn;
use crate::regression::regressor::CrossFitter;
use crate::regression::ridge::Ridge;
use crate::regression::search::fit_target;
use crate::runtime::ExecutionContext;

/// The weight of each degree of polynomial, in the noise and in the column itself.
const NOISE_WEIGHTS: [f64; 4] = [1.0, 0.5, 0.12, 0.05];
const COLUMN_WEIGHTS: [f64; 4] = [0.8, 0.8, 0.6, 0.45];
/// If `given` explains less of a column's variance, the two sets are alike and one serves for both.
const MIN_EXPLAINED_VARIANCE: f64 = 0.03;
const MERGED_WEIGHTS: [f64; 4] = [1.0, 0.7, 0.4, 0.25];
const PRODUCT_WEIGHT: f64 = 0.3;
/// Soft limits, in standard deviations: of a polynomial's argument, a product, and a noise magnitude.
const POLYNOMIAL_LIMIT: f64 = 1.7;
const PRODUCT_LIMIT: f64 = 3.0;
const MAGNITUDE_LIMIT: f64 = 5.0;
/// Penalties are divided by these. The likeliest penalty shrinks both sides' fits alike, which
/// biases the test, while a smaller one only costs a few degrees of freedom.
const MEAN_UNDERSMOOTHING: f64 = 3.0;
const FEATURE_UNDERSMOOTHING: f64 = 6.0;
/// A local process is undersmoothed by the first of these that biases a z-score by at most
/// `MAX_LOCAL_BIAS`, but only while each step lowers the bias and leaves enough of the noise.
const LOCAL_UNDERSMOOTHING: [f64; 4] = [3.0, 9.0, 27.0, 81.0];
const MAX_LOCAL_BIAS: f64 = 0.25;
const MAX_BIAS_RATIO: f64 = 0.7;
const MIN_LOCAL_RETENTION: f64 = 0.15;
/// The gain in log likelihood that admits a group. For the mean, a needless group costs a little
/// power and a missing one the error rate. The others are far from normal, and overstate gains.
const MEAN_GAIN: f64 = 0.25;
const SCALE_GAIN: f64 = 2.0;
const SHAPE_GAIN: f64 = 3.0;
/// The further gain that a proposal needs for the scale.
const SCALE_PROPOSAL_COST: f64 = 3.0;
/// A floor on the scale, relative to its mean, so that rows with little noise do not magnify errors.
const MIN_SCALE: f64 = 0.6;
/// Two identical projections with leverage h understate a product's variance by 1 - h, which an
/// exponent of 1/4 on each side would correct. Penalized fits that differ understate it less.
const LEVERAGE_EXPONENT: f64 = 0.2;
/// The bandwidth and rank of a kernel on fitted values.
const LINK_KERNEL: (f64, usize) = (1.2, 12);
const ROUNDING_HARMONICS: usize = 4;
/// A binary column's sample size is at most this multiple of the count of its rarer value.
const ROWS_PER_EVENT: usize = 5;
/// The vectors of the rows' length that one column's regressions hold outside a `FeatureMatrix`.
const WORKING_VECTORS: usize = 64;

pub(super) struct ResidualFeature {
    /// Residuals from a regression on `given`.
    pub values: Vec<f64>,
    /// The same, enlarged for the noise that the regression absorbed in each row.
    pub corrected: Vec<f64>,
    /// A regression of the squares of `corrected` on `given`.
    pub variances: Vec<f64>,
    pub weight: f64,
    /// Whether it is a column's noise to the first degree.
    pub is_primary: bool,
    /// Whether its column has two values, so that its mean determines its variance.
    pub is_binary: bool,
    /// The mean leverage of its regression.
    pub leverage: f64,
    pub local_error: Option<LocalError>,
}

/// What a local process implies about the error of a column's regression.
pub(super) struct LocalError {
    /// The error's expected fraction of the residual variance.
    pub fraction: f64,
    /// Negative if the process varies so much between neighbors that it cannot be told from noise.
    pub resolution: f64,
    /// The standardized fit of the process.
    pub fitted: Vec<f64>,
}

pub(super) struct FeatureBuilder<'b> {
    pub covariates: &'b Covariates,
    pub cross_fitter: Option<&'b CrossFitter<'b>>,
    pub misfit_columns: Option<&'b [usize]>,
}

impl FeatureBuilder<'_> {
    /// No features, if `given` determines the column.
    pub fn build_features(
        &self,
        ctx: &ExecutionContext,
        column: &NumericColumn,
    ) -> Result<Vec<ResidualFeature>> {
        let n = column.values.len();
        let _memory = ctx.reserve_bytes(WORKING_VECTORS * n * size_of::<f64>())?;
        let is_binary = column.distinct_count == 2;
        let first_count = column.values.iter().filter(|&&value| value == column.values[0]).count();
        let sample_size =
            if is_binary { n.min(ROWS_PER_EVENT * first_count.min(n - first_count)) } else { n };
        let settings = SearchSettings {
            criterion: Criterion { min_gain: MEAN_GAIN, sample_size },
            extra_cost: 0.0,
            distinct_count: column.distinct_count,
            misfit_columns: self.misfit_columns,
            cross_fitter: self.cross_fitter,
        };
        let target = self.select_scale(ctx, column, settings.criterion)?;
        let mut fit = fit_target(ctx, AdaptiveBasis::new(self.covariates), target, settings)?;
        let has_jumps = fit.undersmooth_rules(ctx, sample_size)?;
        let resolution =
            fit.basis.basis.local.as_ref().map_or(0.0, |local| local.measure_resolution());
        let mut analysis = undersmooth_local(ctx, &mut fit)?;
        let ridge = Ridge::new(&fit.basis.basis, &fit.model.variances, MEAN_UNDERSMOOTHING)?;
        let mut noise = ridge.compute_residual(ctx, target)?;
        let retention = ridge.compute_retention(ctx)?;
        if is_determined(ctx, &fit, target, column.distinct_count, &noise, &retention)? {
            return Ok(Vec::new());
        }
        let mut local_error = None;
        if let Some(analysis) = &analysis {
            let mut fitted = subtract_vectors(
                ridge.compute_partial_residuals(ctx, &[target])?.column(0),
                &noise,
            );
            standardize(&mut fitted);
            local_error =
                Some(LocalError { fraction: analysis.error_fraction, resolution, fitted });
        }
        // The shape of a count or of a bounded column is mostly a function of its mean. A local
        // fit contains too much of the noise for that, and shapes the noise by its leverage.
        let local = fit.basis.basis.local.clone();
        let link_argument = local.as_ref().map_or_else(
            || subtract_vectors(target, &noise),
            |local| local.noise_variances.clone(),
        );
        if local.is_none() && fit.has_signal && (3..=n / 2).contains(&column.distinct_count) {
            fit.basis.add_group(ctx, compute_rounding_waves(ctx, target, &link_argument)?)?;
        }
        let explained_variance = add_link_kernel(ctx, &mut fit.basis, link_argument)?;

        let degree = NOISE_WEIGHTS.len().min(column.distinct_count - 1);
        let mut expansion: Vec<(Vec<f64>, f64)> = Vec::new();
        if is_binary {
            // Every function of two values is linear.
            let deviation = standardize(&mut noise);
            let scaled = target.iter().map(|value| value / deviation).collect();
            expansion.push((if local.is_some() { noise } else { scaled }, 1.0));
        } else {
            noise
                .iter_mut()
                .zip(&retention)
                .for_each(|(noise, retention)| *noise /= retention.sqrt());
            if local.is_none() {
                analysis = divide_by_scale(ctx, &mut fit, &mut noise, settings)?;
            }
            // Powers of a rough function are rougher, so those of the column would not be fitted.
            let is_merged =
                local.is_some() || has_jumps || explained_variance < MIN_EXPLAINED_VARIANCE;
            let weights = if is_merged { MERGED_WEIGHTS } else { NOISE_WEIGHTS };
            expansion.extend(compute_polynomials(noise, degree).into_iter().zip(weights));
            if !is_merged {
                expansion.extend(
                    compute_polynomials(target.to_vec(), degree).into_iter().zip(COLUMN_WEIGHTS),
                );
            }
        }
        let criterion = Criterion { min_gain: SHAPE_GAIN, sample_size };
        let mut features = regress_features(
            ctx,
            &fit.basis,
            analysis,
            &fit.model.variances,
            criterion,
            expansion,
        )?;
        features[0].is_primary = true;
        features[0].is_binary = is_binary;
        features[0].local_error = local_error;
        Ok(features)
    }

    /// Features for dependence that shows only in two columns together.
    pub fn build_product_features(
        &self,
        ctx: &ExecutionContext,
        columns: &[Vec<ResidualFeature>],
    ) -> Result<Vec<ResidualFeature>> {
        let pairs = (0..columns.len()).flat_map(|i| (0..i).map(move |j| (i, j)));
        let multiply = |(i, j): (usize, usize)| {
            let mut product = multiply_vectors(&columns[i][0].values, &columns[j][0].values);
            standardize(&mut product);
            (product.iter().map(|&value| soft_clip(value, PRODUCT_LIMIT)).collect(), PRODUCT_WEIGHT)
        };
        let criterion = Criterion { min_gain: MEAN_GAIN, sample_size: self.covariates.row_count() };
        let basis = AdaptiveBasis::new(self.covariates);
        regress_features(
            ctx,
            &basis,
            None,
            &self.covariates.initial_variances,
            criterion,
            pairs.map(multiply).collect(),
        )
    }

    /// Noise may be additive before or after a column's transform. The likelier scale is taken, as
    /// by Box and Cox.
    fn select_scale<'c>(
        &self,
        ctx: &ExecutionContext,
        column: &'c NumericColumn,
        criterion: Criterion,
    ) -> Result<&'c [f64]> {
        let Some((untransformed, log_jacobian)) = &column.untransformed else {
            return Ok(&column.values);
        };
        let basis = AdaptiveBasis::new(self.covariates);
        let compute_likelihood = |values: &[f64]| {
            basis
                .select_model(ctx, &[values], &self.covariates.initial_variances, criterion)
                .map(|model| model.log_likelihood)
        };
        let is_likelier = self.covariates.column_count() > 0
            && compute_likelihood(untransformed)?
                > compute_likelihood(&column.values)? + log_jacobian;
        Ok(if is_likelier { untransformed } else { &column.values })
    }
}

/// Raises the variance of the fit's local process, if it has one, and analyzes the result.
fn undersmooth_local(ctx: &ExecutionContext, fit: &mut Fit) -> Result<Option<ResidualAnalysis>> {
    let Some(likeliest) = fit.basis.basis.local.clone() else { return Ok(None) };
    let undersmooth = |factor: f64| -> Result<_> {
        let process = likeliest.scale_variance(ctx, &fit.basis.covariates.columns, factor)?;
        let analysis = process.analyze_residuals(ctx, factor)?;
        Ok((process, analysis))
    };
    let (mut process, mut analysis) = undersmooth(LOCAL_UNDERSMOOTHING[0])?;
    for &factor in &LOCAL_UNDERSMOOTHING[1..] {
        if analysis.bias <= MAX_LOCAL_BIAS {
            break;
        }
        let next = undersmooth(factor)?;
        if next.1.bias > MAX_BIAS_RATIO * analysis.bias
            || compute_mean(&next.0.retention) < MIN_LOCAL_RETENTION
        {
            break;
        }
        (process, analysis) = next;
    }
    fit.basis.basis = fit.basis.basis.with_local(ctx, Some(Arc::new(process)))?;
    Ok(Some(analysis))
}

/// Adds a kernel on `argument` to `basis`. Returns the variance of `argument`.
fn add_link_kernel(
    ctx: &ExecutionContext,
    basis: &mut AdaptiveBasis,
    mut argument: Vec<f64>,
) -> Result<f64> {
    let variance = standardize(&mut argument).powi(2);
    if variance > 1e-12 {
        let (bandwidth, rank) = LINK_KERNEL;
        basis.add_group(
            ctx,
            compute_univariate_features(
                ctx,
                &argument,
                bandwidth,
                scale_rank(rank, argument.len()),
            )?,
        )?;
    }
    Ok(variance)
}

/// Waves that repeat from each value of a rounded `target` to the next. The distribution of its
/// noise depends on where `fitted` lies between two values, and both sides may share that pattern.
fn compute_rounding_waves(
    ctx: &ExecutionContext,
    target: &[f64],
    fitted: &[f64],
) -> Result<FeatureMatrix> {
    let levels = list_levels(target);
    let compute_phase = |&fitted: &f64| {
        let above = levels.partition_point(|&level| level <= fitted).clamp(1, levels.len() - 1);
        TAU * ((fitted - levels[above - 1]) / (levels[above] - levels[above - 1])).clamp(0.0, 1.0)
    };
    let phases: Vec<f64> = fitted.iter().map(compute_phase).collect();
    FeatureMatrix::from_fn(ctx, target.len(), 2 * ROUNDING_HARMONICS, |j, output| {
        let harmonic = (1 + j / 2) as f64;
        let wave = [f64::sin, f64::cos][j % 2];
        output
            .iter_mut()
            .zip(&phases)
            .for_each(|(output, phase)| *output = wave(harmonic * phase) / harmonic);
    })
}

/// Equalizes the magnitude of `noise`, and adds the functions that this took to `fit`. Returns the
/// analysis of a local process among them.
fn divide_by_scale(
    ctx: &ExecutionContext,
    fit: &mut Fit,
    noise: &mut [f64],
    settings: SearchSettings,
) -> Result<Option<ResidualAnalysis>> {
    let unit = sum_mapped(noise, f64::abs) / noise.len() as f64;
    let magnitudes: Vec<f64> =
        noise.iter().map(|value| soft_clip(value.abs() / unit, MAGNITUDE_LIMIT)).collect();
    let criterion = Criterion { min_gain: SCALE_GAIN, ..settings.criterion };
    let settings = SearchSettings {
        criterion,
        extra_cost: SCALE_PROPOSAL_COST,
        distinct_count: noise.len(),
        misfit_columns: None,
        cross_fitter: None,
    };
    let mut scale_fit = fit_target(ctx, fit.basis.clone(), &magnitudes, settings)?;
    if !scale_fit.has_signal {
        return Ok(None);
    }
    let ridge = Ridge::new(&scale_fit.basis.basis, &scale_fit.model.variances, 1.0)?;
    let scales = subtract_vectors(&magnitudes, &ridge.compute_residual(ctx, &magnitudes)?);
    noise
        .iter_mut()
        .zip(&scales)
        .for_each(|(value, scale)| *value /= scale.max(0.0).hypot(MIN_SCALE));
    let analysis = undersmooth_local(ctx, &mut scale_fit)?;
    if analysis.is_none() {
        add_link_kernel(ctx, &mut scale_fit.basis, scales)?;
    }
    let variances = scale_fit.model.variances.iter_mut().zip(&fit.model.variances);
    variances.for_each(|(variance, of_mean)| *variance = variance.max(*of_mean));
    fit.basis = scale_fit.basis;
    fit.model = scale_fit.model;
    Ok(analysis)
}

/// Orthonormal polynomials, from degree 1, in a bounded function of `values`, whose mean is 0.
fn compute_polynomials(mut values: Vec<f64>, degree: usize) -> Vec<Vec<f64>> {
    let n = values.len() as f64;
    // A normal's standard deviation is 1.25 times its mean absolute value.
    let deviation = 1.25 * sum_mapped(&values, f64::abs) / n;
    values.iter_mut().for_each(|value| *value = soft_clip(*value / deviation, POLYNOMIAL_LIMIT));
    standardize(&mut values);
    let mut polynomials = vec![values];
    while polynomials.len() < degree {
        let mut next = multiply_vectors(&polynomials[0], &polynomials[polynomials.len() - 1]);
        for earlier in &polynomials {
            let coefficient = dot(&next, earlier) / n;
            add_scaled(&mut next, -coefficient, earlier);
        }
        if standardize(&mut next) < 1e-4 {
            break;
        }
        polynomials.push(next);
    }
    polynomials
}

/// The residuals of each weighted column of `expansion`, in one model that contains `initial`.
fn regress_features(
    ctx: &ExecutionContext,
    basis: &AdaptiveBasis,
    analysis: Option<ResidualAnalysis>,
    initial: &[f64],
    criterion: Criterion,
    expansion: Vec<(Vec<f64>, f64)>,
) -> Result<Vec<ResidualFeature>> {
    let (targets, weights): (Vec<_>, Vec<_>) = expansion.into_iter().unzip();
    let model = basis.select_model(ctx, &as_slices(&targets), initial, criterion)?;
    let ridge = Ridge::new(&basis.basis, &model.variances, FEATURE_UNDERSMOOTHING)?;
    let mut residuals = ridge.compute_residuals(ctx, &as_slices(&targets))?;
    let retention = ridge.compute_retention(ctx)?;
    let leverage = 1.0 - compute_mean(&retention);
    let mut corrections: Vec<f64> =
        retention.iter().map(|retention| retention.powf(-LEVERAGE_EXPONENT)).collect();
    if let (Some(local), Some(analysis)) = (&basis.basis.local, analysis) {
        // The local process's part of the correction is known exactly.
        let exact = local.retention.iter().zip(analysis.variance_inflation);
        for (correction, (retention, inflation)) in corrections.iter_mut().zip(exact) {
            *correction =
                (*correction * retention.powf(LEVERAGE_EXPONENT)).max(1.0) * inflation.powf(0.25);
        }
    }
    for column in residuals.columns_mut() {
        basis.ambiguous_rows.iter().for_each(|&row| column[row as usize] = 0.0);
    }
    let corrected: Vec<Vec<f64>> =
        residuals.columns().iter().map(|values| multiply_vectors(values, &corrections)).collect();
    let squares = FeatureMatrix::from_fn(ctx, corrections.len(), corrected.len(), |k, output| {
        multiply_into(&corrected[k], &corrected[k], output)
    })?;
    let deviations = Ridge::new(&basis.basis, &model.variances, 1.0)?
        .compute_partial_residuals(ctx, &squares.columns())?;
    let create_feature = |(k, corrected)| ResidualFeature {
        values: residuals.column(k).to_vec(),
        corrected,
        variances: squares
            .column(k)
            .iter()
            .zip(deviations.column(k))
            .map(|(square, deviation)| (square - deviation).max(0.0))
            .collect(),
        weight: weights[k],
        is_primary: false,
        is_binary: false,
        leverage,
        local_error: None,
    };
    Ok(corrected.into_iter().enumerate().map(create_feature).collect())
}
