//! The statistic of two prepared sides.
//!
//! A term is a feature of x, times one of y, times 1 or a modulator. Under the hypothesis every
//! term has mean zero. The terms make two weighted sums of squared sums: the products of primary
//! features, and all the others. In a single sum, either the many would dominate the few, or have
//! too little weight to count. The statistic is the larger, on a common scale.

use super::given::Modulators;
use super::residual_features::ResidualFeature;
use super::side::ResidualBlock;
use super::sign_flip::{RESAMPLES_PER_TASK, SignFlipForm};
use crate::error::Result;
use crate::linalg::feature_matrix::FeatureMatrix;
use crate::linalg::vector::{find_maximum, multiply_into, scale_vector};
use crate::numeric::dot;
use crate::runtime::ExecutionContext;

/// Terms with less weight are left out.
const MIN_WEIGHT: f64 = 0.03;
/// The second sum has at most this many terms, plus this many for each further primary term, up to
/// the last.
const BASE_TERM_COUNT: usize = 120;
const TERMS_PER_PRIMARY: usize = 8;
const MAX_TERM_COUNT: usize = 400;
/// A modulated term's weight is its modulator's fraction to `MODULATOR_EXPONENT`, times the first
/// factor if it is primary, and else the second times its features' weight to `FEATURE_EXPONENT`.
/// These were tuned for power, and do not affect the error rate.
const MODULATED_FACTORS: [f64; 2] = [1.2, 0.45];
const MODULATOR_EXPONENT: f64 = 0.7;
const FEATURE_EXPONENT: f64 = 1.5;
/// A term's variance is at least this fraction of what the two sides' variances imply. It is below
/// 1 so that chance alone seldom brings the rule into play.
const MIN_VARIANCE_RATIO: f64 = 0.7;
/// For two binary columns it is at most this multiple of that, plus this many of its largest square.
const MAX_BINARY_VARIANCE_RATIO: f64 = 2.0;
const MAX_BINARY_SQUARES: f64 = 1.5;

pub(crate) struct Statistic {
    pub value: f64,
    /// The approximate p-value.
    pub pvalue: f64,
    pub(super) sums: Vec<TermSum>,
}

/// One of the two sums.
pub(super) struct TermSum {
    form: SignFlipForm,
    pub observed: f64,
    /// The term that contributes most, and its z-score.
    pub leading_term: ProductTerm,
    pub leading_zscore: f64,
}

/// The indices of a term's factors.
#[derive(Clone, Copy)]
pub(super) struct ProductTerm {
    x: usize,
    y: usize,
    modulator: Option<usize>,
    weight: f64,
}

/// The sides' modulators differ only for a symmetric `given`. The choice between them is arbitrary,
/// but does not depend on which side is x.
fn get_modulators(sides: [&ResidualBlock; 2]) -> &Modulators {
    let score = |side: &ResidualBlock| {
        side.features.first().map_or(0.0, |feature| feature.values.iter().map(|v| v.abs()).sum())
    };
    &sides[usize::from(score(sides[1]) > score(sides[0]))].modulators
}

impl ProductTerm {
    pub fn get_factors<'s>(
        &self,
        sides: [&'s ResidualBlock; 2],
    ) -> ([&'s ResidualFeature; 2], Option<&'s [f64]>) {
        let modulator = self.modulator.map(|k| get_modulators(sides).values.column(k));
        ([&sides[0].features[self.x], &sides[1].features[self.y]], modulator)
    }
}

/// The primary terms, and the others.
fn list_terms([x, y]: [&ResidualBlock; 2], modulators: &Modulators) -> [Vec<ProductTerm>; 2] {
    let mut primary = Vec::new();
    let mut others = Vec::new();
    for (i, a) in x.features.iter().enumerate() {
        for (j, b) in y.features.iter().enumerate() {
            let term = ProductTerm { x: i, y: j, modulator: None, weight: a.weight * b.weight };
            let is_primary = a.is_primary && b.is_primary;
            if is_primary { &mut primary } else { &mut others }.push(term);
            let factor =
                MODULATED_FACTORS[usize::from(!is_primary)] * term.weight.powf(FEATURE_EXPONENT);
            let modulate = |(k, fraction): (usize, &f64)| ProductTerm {
                modulator: Some(k),
                weight: factor * fraction.powf(MODULATOR_EXPONENT),
                ..term
            };
            others.extend(modulators.fractions.iter().enumerate().map(modulate));
        }
    }
    others.sort_by(|a, b| b.weight.total_cmp(&a.weight));
    let max_count =
        (BASE_TERM_COUNT + TERMS_PER_PRIMARY * primary.len().saturating_sub(1)).min(MAX_TERM_COUNT);
    // Equal weights go or stay together, so that x and y can be exchanged.
    let min_weight = others.get(max_count).map_or(MIN_WEIGHT, |term| term.weight.max(MIN_WEIGHT));
    others.retain(|term| term.weight > min_weight);
    [primary, others]
}

impl TermSum {
    fn new(
        ctx: &ExecutionContext,
        [x, y]: [&ResidualBlock; 2],
        modulators: &Modulators,
        terms: &[ProductTerm],
    ) -> Result<Self> {
        let n = modulators.values.row_count();
        let ones = vec![1.0; n];
        let mut buffer = vec![0.0; n];
        let mut contributions = Vec::new();
        let mut zscores = Vec::new();
        let columns = FeatureMatrix::from_fn(ctx, n, terms.len(), |k, output| {
            let a = &x.features[terms[k].x];
            let b = &y.features[terms[k].y];
            let modulator =
                terms[k].modulator.map_or(&ones[..], |index| modulators.values.column(index));
            multiply_into(&a.values, modulator, &mut buffer);
            let sum = dot(&buffer, &b.values);
            multiply_into(&a.variances, modulator, &mut buffer);
            multiply_into(&b.variances, modulator, output);
            let model_variance = dot(&buffer, output);
            multiply_into(&a.corrected, modulator, &mut buffer);
            multiply_into(&buffer, &b.corrected, output);
            let sample_variance = dot(output, output);
            // For rare events, the sample variance is too small without coincidences, and with
            // them it grows as fast as the sum. The sides' variances bound it both ways.
            let mut variance = sample_variance.max(MIN_VARIANCE_RATIO * model_variance);
            if a.is_binary && b.is_binary {
                let largest = output.iter().map(|value| value * value).fold(0.0, f64::max);
                variance = variance
                    .min(MAX_BINARY_VARIANCE_RATIO * model_variance + MAX_BINARY_SQUARES * largest);
            }
            let weight = terms[k].weight / n as f64;
            scale_vector(
                output,
                if sample_variance > 0.0 {
                    (weight * variance / sample_variance).sqrt()
                } else {
                    0.0
                },
            );
            contributions.push(weight * sum * sum);
            zscores.push(sum / variance.sqrt().max(1e-300));
        })?;
        let (leading, _) = find_maximum(contributions.iter().copied());
        let form = SignFlipForm::new(ctx, columns)?;
        Ok(Self {
            form,
            observed: contributions.iter().sum(),
            leading_term: terms[leading],
            leading_zscore: zscores[leading],
        })
    }

    /// The p-value of this sum alone.
    pub fn approximate_pvalue(&self) -> f64 {
        self.form.null.compute_pvalue(self.observed)
    }
}

/// The probability that either sum reaches `statistic`. Treating two sums as independent is
/// conservative, by the Gaussian correlation inequality, but too coarse for large p-values. So the
/// first term of their joint distribution's Laguerre expansion corrects it.
fn approximate_pvalue(ctx: &ExecutionContext, sums: &[TermSum], statistic: f64) -> Result<f64> {
    let compute_tail =
        |sum: &TermSum| sum.form.null.compute_pvalue(sum.form.convert_from_score(statistic));
    let [first, second] = sums else { return Ok(sums.first().map_or(1.0, compute_tail)) };
    let [a, b] = [first, second].map(compute_tail);
    let moments = [first, second]
        .map(|sum| sum.form.compute_partial_moment(sum.form.convert_from_score(statistic)));
    let excess = second.form.compute_correlation(ctx, &first.form)? * moments[0] * moments[1];
    Ok((a + b * (1.0 - a) - excess.max(0.0)).max(a).max(b))
}

impl Statistic {
    pub(super) fn new(ctx: &ExecutionContext, sides: [&ResidualBlock; 2]) -> Result<Self> {
        let modulators = get_modulators(sides);
        let term_lists =
            list_terms(sides, modulators).into_iter().filter(|terms| !terms.is_empty());
        let mut sums = term_lists
            .map(|terms| TermSum::new(ctx, sides, modulators, &terms))
            .collect::<Result<Vec<_>>>()?;
        // If a single row carries all the terms, every choice of signs ties.
        sums.retain(|sum| sum.form.null.variance > 1e-9 * sum.form.null.mean.powi(2));
        let value =
            sums.iter().map(|sum| sum.form.convert_to_score(sum.observed)).fold(0.0, f64::max);
        let pvalue = approximate_pvalue(ctx, &sums, value)?;
        Ok(Self { value, pvalue, sums })
    }

    /// The statistic of each resample.
    pub fn score_resamples(
        &self,
        ctx: &ExecutionContext,
        resamples: &[&[u32]],
    ) -> Result<Vec<f64>> {
        let entry_count: usize = self.sums.iter().map(|sum| sum.form.count_entries()).sum();
        let cost_ns = 0.1 * (resamples.len() * entry_count) as f64;
        let chunks =
            ctx.map_parallel(resamples.chunks(RESAMPLES_PER_TASK), cost_ns, |ctx, chunk| {
                let mut scores = vec![0.0f64; chunk.len()];
                for TermSum { form, .. } in &self.sums {
                    let values = scores.iter_mut().zip(form.evaluate(ctx, chunk)?);
                    values.for_each(|(score, value)| {
                        *score = score.max(form.convert_to_score(value))
                    });
                }
                ctx.advance_progress(chunk.len() as f64 / resamples.len() as f64);
                Ok(scores)
            })?;
        Ok(chunks.concat())
    }

    /// A bound on the rounding error of a resample near the statistic.
    pub fn bound_rounding_error(&self) -> f64 {
        self.sums.iter().map(|sum| sum.form.bound_rounding_error(self.value)).fold(0.0, f64::max)
    }
}
