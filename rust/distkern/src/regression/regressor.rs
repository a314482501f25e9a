//! A regression model that the caller supplies, and its cross-fitting.

use std::fmt::Debug;

use ndarray::{Array1, Array2, ArrayView1, ArrayView2};

use super::covariates::{Covariates, sort_classes};
use crate::error::{Result, reject_argument};
use crate::input::VariableColumn;
use crate::runtime::ExecutionContext;

const FOLD_COUNT: usize = 5;

/// A model whose cross-fitted predictions join the basis of the conditional test's regressions.
///
/// Features are the columns of `given` in their order and units. A column of labels becomes one
/// indicator for each class. Targets are standardized. Several threads may call it at once.
pub trait Regressor: Debug + Send + Sync {
    /// Fits a new model to `features` and `target`, and predicts each row of `test_features`.
    fn fit_predict(
        &self,
        features: ArrayView2<f64>,
        target: ArrayView1<f64>,
        test_features: ArrayView2<f64>,
    ) -> Result<Array1<f64>>;
}

pub(crate) struct CrossFitter<'r> {
    pub regressor: &'r dyn Regressor,
    /// The covariates as the caller gave them.
    pub columns: &'r [VariableColumn],
}

impl CrossFitter<'_> {
    fn encode_features(&self, covariates: &Covariates) -> Vec<Vec<f64>> {
        let encode = |column: &VariableColumn| match column {
            VariableColumn::Numbers(values) => vec![values.clone()],
            VariableColumn::Labels { codes, class_count: classes } => {
                let mut codes = codes.clone();
                sort_classes(&mut codes, *classes, &covariates.row_scores);
                (0..*classes as u32)
                    .map(|class| codes.iter().map(|&code| f64::from(code == class)).collect())
                    .collect()
            }
        };
        self.columns.iter().flat_map(encode).collect()
    }

    /// Folds take every fifth site of the k-d tree, so they do not depend on the order of rows.
    pub fn predict(
        &self,
        ctx: &ExecutionContext,
        covariates: &Covariates,
        target: &[f64],
    ) -> Result<Vec<f64>> {
        let _memory = ctx.reserve_bytes(
            3 * (covariates.coordinates().len() + self.columns.len()) * size_of_val(target),
        )?;
        let features = self.encode_features(covariates);
        let tree = &covariates.tree;
        let site_folds = (0..tree.site_count())
            .flat_map(|site| vec![site % FOLD_COUNT; tree.get_site_rows(site).len()]);
        let rows: Vec<(u32, usize)> =
            tree.sample_rows(usize::MAX, Some(target)).into_iter().zip(site_folds).collect();
        let gather = |rows: &[usize]| {
            Array2::from_shape_fn((rows.len(), features.len()), |(i, j)| features[j][rows[i]])
        };
        let mut predictions = vec![0.0; target.len()];
        for fold in 0..FOLD_COUNT.min(tree.site_count()) {
            ctx.check_cancelled()?;
            let [training_rows, test_rows] = [false, true].map(|is_test| {
                let members = rows.iter().filter(|row| (row.1 == fold) == is_test);
                members.map(|row| row.0 as usize).collect::<Vec<_>>()
            });
            let training_target: Array1<f64> =
                training_rows.iter().map(|&row| target[row]).collect();
            let predicted = self.regressor.fit_predict(
                gather(&training_rows).view(),
                training_target.view(),
                gather(&test_rows).view(),
            )?;
            if predicted.len() != test_rows.len() {
                return reject_argument(
                    "regressor",
                    format!(
                        "returned {} predictions for {} rows",
                        predicted.len(),
                        test_rows.len()
                    ),
                );
            }
            if let Some(value) = predicted.iter().find(|value| !value.is_finite()) {
                return reject_argument(
                    "regressor",
                    format!("predicted {value}, but predictions must be finite"),
                );
            }
            test_rows.iter().zip(predicted).for_each(|(&row, value)| predictions[row] = value);
        }
        Ok(predictions)
    }
}
