//! One side of the test: the features of all its columns, prepared once against `given`.

use std::sync::Arc;

use super::given::{Given, Modulators};
use super::residual_features::{FeatureBuilder, ResidualFeature};
use crate::error::Result;
use crate::input::VariableColumn;
use crate::linalg::vector::{add_scaled, standardize};
use crate::numeric::{dot, hash_index};
use crate::regression::covariates::{Covariates, sort_classes};
use crate::regression::normalization::{NormalizedColumn, NumericColumn};
use crate::regression::regressor::CrossFitter;
use crate::runtime::{ExecutionContext, MemoryReservation};

/// A wider side is summed into this many columns.
const MAX_TARGETS: usize = 24;
/// Up to this many columns, the products of pairs are features too.
const MAX_PRODUCT_TARGETS: usize = 5;
/// Three vectors for each of at most ten features, the target on two scales, its local process,
/// and the side's own modulators.
pub(super) const VECTORS_PER_TARGET: usize = 42;

/// A side that `given` determines has no features.
pub(crate) struct ResidualBlock {
    targets: Vec<NumericColumn>,
    /// Whether the targets are several columns, and not the classes of one.
    is_multivariate: bool,
    pub(super) features: Vec<ResidualFeature>,
    pub(super) modulators: Arc<Modulators>,
    _memory: MemoryReservation,
}

impl ResidualBlock {
    pub fn new(ctx: &ExecutionContext, given: &Given, columns: &[VariableColumn]) -> Result<Self> {
        Self::from_targets(
            ctx,
            given,
            encode_targets(ctx, given, columns)?,
            columns.len() > 1,
            None,
        )
    }

    /// The same side, fitted further on the columns of `given` whose indices are `misfit_columns`.
    pub(super) fn refit(
        &self,
        ctx: &ExecutionContext,
        given: &Given,
        misfit_columns: &[usize],
    ) -> Result<Self> {
        Self::from_targets(
            ctx,
            given,
            self.targets.clone(),
            self.is_multivariate,
            Some(misfit_columns),
        )
    }

    fn from_targets(
        ctx: &ExecutionContext,
        given: &Given,
        targets: Vec<NumericColumn>,
        is_multivariate: bool,
        misfit_columns: Option<&[usize]>,
    ) -> Result<Self> {
        let n = given.row_count();
        let _memory =
            ctx.reserve_bytes(VECTORS_PER_TARGET * targets.len() * n * size_of::<f64>())?;
        let mut modulators = Arc::clone(&given.modulators);
        let mut covariates = &given.covariates;
        let oriented;
        if covariates.is_symmetric && !targets.is_empty() {
            oriented =
                Covariates::new(ctx, n, &given.columns, Some(&compute_tie_breaker(&targets)))?;
            covariates = &oriented;
            modulators = Arc::new(Modulators::new(ctx, covariates)?);
        }
        let cross_fitter =
            given.regressor.map(|regressor| CrossFitter { regressor, columns: &given.columns });
        let misfit_columns = misfit_columns.map(|sources| covariates.find_columns(sources));
        let builder = FeatureBuilder {
            covariates,
            cross_fitter: cross_fitter.as_ref(),
            misfit_columns: misfit_columns.as_deref(),
        };
        let cost_ns = 1000.0 * (n * targets.len()) as f64;
        let mut features =
            ctx.map_parallel(&targets, cost_ns, |ctx, target| builder.build_features(ctx, target))?;
        features.retain(|features| !features.is_empty());
        if is_multivariate && (2..=MAX_PRODUCT_TARGETS).contains(&features.len()) {
            features.push(builder.build_product_features(ctx, &features)?);
        }
        Ok(Self {
            targets,
            is_multivariate,
            features: features.into_iter().flatten().collect(),
            modulators,
            _memory,
        })
    }

    /// The normalized HSIC of two sides' residual features, from 0 to 1.
    pub fn compute_correlation(&self, other: &Self) -> f64 {
        let compute_hsic = |x: &Self, y: &Self| -> f64 {
            let pairs = x.features.iter().flat_map(|a| y.features.iter().map(move |b| (a, b)));
            pairs.map(|(a, b)| a.weight * b.weight * dot(&a.values, &b.values).powi(2)).sum()
        };
        let scale = (compute_hsic(self, self) * compute_hsic(other, other)).sqrt();
        if scale > 0.0 { (compute_hsic(self, other) / scale).min(1.0) } else { 0.0 }
    }

    pub fn is_determined(&self) -> bool {
        self.features.is_empty()
    }
}

/// A function of the targets that does not depend on their order.
fn compute_tie_breaker(targets: &[NumericColumn]) -> Vec<f64> {
    let mut sums = vec![0.0; targets[0].values.len()];
    targets.iter().for_each(|target| add_scaled(&mut sums, 1.0, &target.values));
    standardize(&mut sums);
    sums
}

/// The columns to regress: numbers, and indicators of classes.
fn encode_targets(
    ctx: &ExecutionContext,
    given: &Given,
    columns: &[VariableColumn],
) -> Result<Vec<NumericColumn>> {
    let mut targets = Vec::<NumericColumn>::new();
    let mut count = 0;
    let mut add_target = |target: NumericColumn| {
        if count < MAX_TARGETS {
            targets.push(target);
        } else {
            // Sums with random signs keep inner products on average (a count sketch).
            let sum = &mut targets[count % MAX_TARGETS];
            add_scaled(
                &mut sum.values,
                if hash_index(count) & 1 == 0 { 1.0 } else { -1.0 },
                &target.values,
            );
            sum.untransformed = None;
            sum.distinct_count = given.row_count();
        }
        count += 1;
    };
    for column in columns {
        ctx.check_cancelled()?;
        match NormalizedColumn::new(ctx, column)? {
            NormalizedColumn::Constant => {}
            NormalizedColumn::Numeric(target) => add_target(target),
            NormalizedColumn::Categorical(mut codes, class_count) => {
                sort_classes(&mut codes, class_count, &given.covariates.row_scores);
                // Further classes share the indicators of earlier ones.
                codes.iter_mut().for_each(|code| *code %= MAX_TARGETS as u32);
                (0..class_count.min(MAX_TARGETS) as u32)
                    .for_each(|class| add_target(NumericColumn::from_class(&codes, class)));
            }
        }
    }
    targets.iter_mut().for_each(|target| _ = standardize(&mut target.values));
    Ok(targets)
}
