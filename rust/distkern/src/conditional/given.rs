//! What is prepared once from `given`, whatever is tested against it.

use std::sync::Arc;

use faer::Mat;

use crate::error::{Result, reject_argument};
use crate::input::VariableColumn;
use crate::linalg::dense::create_numerical_error;
use crate::linalg::feature_matrix::FeatureMatrix;
use crate::linalg::nystrom::compute_features;
use crate::linalg::tall_product::{combine_columns, compute_gram};
use crate::linalg::vector::{scale_vector, soft_clip, standardize};
use crate::numeric::compute_symmetric_eigenvalues;
use crate::regression::covariates::{Covariates, count_coordinates};
use crate::regression::regressor::Regressor;
use crate::runtime::ExecutionContext;

/// Time is cubic in their number, and each step should stay short enough to interrupt.
const MAX_COORDINATES: usize = 2000;
/// Modulators are the leading principal components of a kernel with this rank, these many landmark
/// candidates, and this bandwidth for one column.
const MAX_MODULATORS: usize = 8;
const MODULATOR_KERNEL: (usize, usize, f64) = (24, 96, 2.0);
/// A component needs this fraction of the first one's variance.
const MIN_VARIANCE_RATIO: f64 = 0.02;
const MODULATOR_LIMIT: f64 = 2.0;

pub(crate) struct Given<'r> {
    pub(super) columns: Vec<VariableColumn>,
    pub(super) regressor: Option<&'r dyn Regressor>,
    pub(super) covariates: Covariates,
    pub(super) modulators: Arc<Modulators>,
}

/// Standardized functions of `given`, with which the dependence of x and y may vary.
pub(super) struct Modulators {
    pub values: FeatureMatrix,
    /// Each one's fraction of their total variance in the kernel.
    pub fractions: Vec<f64>,
}

impl<'r> Given<'r> {
    pub fn new(
        ctx: &ExecutionContext,
        row_count: usize,
        columns: Vec<VariableColumn>,
        regressor: Option<&'r dyn Regressor>,
    ) -> Result<Self> {
        let count = count_coordinates(&columns);
        if count > MAX_COORDINATES {
            let problem = format!(
                "has {count} columns, counting each class of its labels, but at most \
                 {MAX_COORDINATES} are possible; for many classes, use another test's strata"
            );
            return reject_argument("given", problem);
        }
        let covariates = Covariates::new(ctx, row_count, &columns, None)?;
        let modulators = Arc::new(Modulators::new(ctx, &covariates)?);
        Ok(Self { columns, regressor, covariates, modulators })
    }

    pub fn row_count(&self) -> usize {
        self.covariates.row_count()
    }
}

impl Modulators {
    pub fn new(ctx: &ExecutionContext, covariates: &Covariates) -> Result<Self> {
        if covariates.column_count() == 0 {
            return Ok(Self {
                values: FeatureMatrix::zeros(ctx, covariates.row_count(), 0)?,
                fractions: Vec::new(),
            });
        }
        let (rank, candidate_count, bandwidth) = MODULATOR_KERNEL;
        let bandwidth = bandwidth * (covariates.column_count() as f64).sqrt();
        let candidates = covariates.tree.sample_rows(candidate_count, None);
        let mut features =
            compute_features(ctx, &covariates.coordinates(), &candidates, bandwidth, rank)?;
        for column in features.columns_mut() {
            let deviation = standardize(column);
            scale_vector(column, deviation);
        }
        let mut vectors = Mat::zeros(features.width(), features.width());
        let gram = compute_gram(ctx, &features.columns())?;
        let mut variances = compute_symmetric_eigenvalues(gram.as_ref(), Some(vectors.as_mut()))
            .ok_or_else(create_numerical_error)?;
        variances.reverse();
        let count = variances
            .iter()
            .take(MAX_MODULATORS)
            .take_while(|&&v| v > MIN_VARIANCE_RATIO * variances[0])
            .count();
        let leading = vectors.reverse_cols().get(.., ..count).to_owned();
        let mut values = combine_columns(ctx, &features.columns(), leading.as_ref())?;
        for column in values.columns_mut() {
            standardize(column);
            column.iter_mut().for_each(|value| *value = soft_clip(*value, MODULATOR_LIMIT));
            standardize(column);
        }
        let total: f64 = variances[..count].iter().sum();
        Ok(Self {
            values,
            fractions: variances[..count].iter().map(|variance| variance / total).collect(),
        })
    }
}
