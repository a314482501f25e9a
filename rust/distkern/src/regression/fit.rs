//! The state of a search for basis functions.

use std::sync::Arc;

use super::axis::Axis;
use super::covariates::Covariates;
use super::model_selection::{Criterion, RidgeModel, select_model};
use super::regressor::CrossFitter;
use super::ridge::Basis;
use crate::error::Result;
use crate::linalg::feature_matrix::FeatureMatrix;
use crate::linalg::vector::{add_scaled, multiply_vectors, scale_vector};
use crate::numeric::dot;
use crate::runtime::ExecutionContext;

/// A model with this many rules gets slopes within them.
const MIN_TREE_RULES: usize = 4;
/// Rules bring at most one further function for this many rows, and this many in all. Each has
/// norm 1 and this prior variance.
const ROWS_PER_RULE_FUNCTION: usize = 4;
pub(crate) const MAX_RULE_FUNCTIONS: usize = 500;
const RULE_FUNCTION_VARIANCE: f64 = 1.0;

/// A basis, with the by-products of its proposals that later ones build on.
#[derive(Clone)]
pub(crate) struct AdaptiveBasis<'c> {
    pub covariates: &'c Covariates,
    pub basis: Basis,
    /// Derived variables, such as a phase, on which a tree may split.
    pub(super) axes: Vec<Arc<Axis>>,
    /// Standardized functions that may be multiplied with a covariate or with each other.
    pub(super) factors: Vec<Arc<Vec<f64>>>,
    /// The groups that are not additive in the covariates, quadratic, or along one direction.
    pub(super) interaction_groups: Vec<usize>,
    /// Each group of indicators of rules, and bands of rows beside their thresholds.
    pub(super) rule_groups: Vec<(usize, Vec<Vec<u32>>)>,
    /// Rows so near an estimated jump that they may lie on its wrong side.
    pub ambiguous_rows: Vec<u32>,
}

#[derive(Clone, Copy)]
pub(crate) struct SearchSettings<'s> {
    pub criterion: Criterion,
    /// The gain that a proposal needs beyond the cost of its search.
    pub extra_cost: f64,
    /// The number of distinct values of the target.
    pub distinct_count: usize,
    /// Covariates on which the regression error is known to depend.
    pub misfit_columns: Option<&'s [usize]>,
    pub cross_fitter: Option<&'s CrossFitter<'s>>,
}

pub(crate) struct Fit<'c> {
    pub basis: AdaptiveBasis<'c>,
    pub model: RidgeModel,
    /// Whether the model is clearly better than a constant.
    pub has_signal: bool,
    /// The total search cost of the proposals that entered.
    pub(super) search_cost: f64,
}

impl<'c> AdaptiveBasis<'c> {
    pub fn new(covariates: &'c Covariates) -> Self {
        Self {
            covariates,
            basis: covariates.basis.clone(),
            axes: Vec::new(),
            factors: Vec::new(),
            interaction_groups: vec![covariates.joint_group],
            rule_groups: Vec::new(),
            ambiguous_rows: Vec::new(),
        }
    }

    pub fn add_group(&mut self, ctx: &ExecutionContext, group: FeatureMatrix) -> Result<()> {
        self.basis = self.basis.with_groups(ctx, &[Arc::new(group)])?;
        Ok(())
    }

    /// The likeliest model that contains the prior variances `initial`.
    pub fn select_model(
        &self,
        ctx: &ExecutionContext,
        targets: &[&[f64]],
        initial: &[f64],
        criterion: Criterion,
    ) -> Result<RidgeModel> {
        select_model(ctx, &self.basis, targets, initial, &|_| true, criterion)
    }

    pub(super) fn without_local(&self, ctx: &ExecutionContext) -> Result<Self> {
        Ok(Self { basis: self.basis.with_local(ctx, None)?, ..self.clone() })
    }
}

impl Fit<'_> {
    /// A tree's thresholds are inexact, and some of its splits are too weak to find. Together these
    /// would bias a test. So this adds, without evidence for them, a mean for each band of rows
    /// beside a threshold, and slopes within the rules. Returns whether the model has any rule.
    pub fn undersmooth_rules(
        &mut self,
        ctx: &ExecutionContext,
        sample_size: usize,
    ) -> Result<bool> {
        let AdaptiveBasis { basis, covariates, rule_groups, .. } = &self.basis;
        let active = rule_groups.iter().filter(|(group, _)| self.model.variances[*group] > 0.0);
        let columns = basis.columns();
        let rules: Vec<&[f64]> = active
            .clone()
            .flat_map(|(group, _)| &columns[basis.ranges[*group].clone()])
            .copied()
            .collect();
        let bands: Vec<&Vec<u32>> = active.flat_map(|(_, bands)| bands).collect();
        let coordinates = covariates.coordinates();
        let slope_count =
            if rules.len() < MIN_TREE_RULES { 0 } else { rules.len() * coordinates.len() };
        let width = (bands.len() + slope_count)
            .min(sample_size / ROWS_PER_RULE_FUNCTION)
            .min(MAX_RULE_FUNCTIONS);
        let has_rules = !rules.is_empty();
        if width == 0 || self.model.is_exact {
            return Ok(has_rules);
        }
        let functions = FeatureMatrix::from_fn(ctx, covariates.row_count(), width, |j, output| {
            if let Some(slope) = j.checked_sub(bands.len()) {
                let rule = rules[slope / coordinates.len()];
                let product = multiply_vectors(rule, coordinates[slope % coordinates.len()]);
                output.copy_from_slice(&product);
                add_scaled(output, -dot(&product, rule) / dot(rule, rule).max(1.0), rule);
            } else {
                bands[j].iter().for_each(|&row| output[row as usize] = 1.0);
            }
            let norm = dot(output, output).sqrt();
            scale_vector(output, if norm > 1e-6 { 1.0 / norm } else { 0.0 });
        })?;
        self.basis.add_group(ctx, functions)?;
        self.model.variances.push(RULE_FUNCTION_VARIANCE);
        Ok(has_rules)
    }
}
