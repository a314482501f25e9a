//! The settings of a screen, and the registry of its tests.

use std::sync::Arc;

use super::adjust::Adjust;
use crate::capabilities::{self, Capabilities};
use crate::equality::{self, GroupTestFn, Model};
use crate::error::{Result, reject_argument};
use crate::independence::{self, IndependenceTest};
use crate::input::Measure;
use crate::options::{DEFAULT_STOP_AFTER, Options};
use crate::regression::regressor::Regressor;

/// The settings of a screen. Fields may be added, so end with `..Settings::new(test)`.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The test.
    pub test: Test,
    /// The measures of a test's first and second block, which override those of the blocks.
    /// Equality tests use the first.
    pub measures: [Measure; 2],
    /// The table's columns that hold labels, for the standardized metric and the conditional test.
    pub label_columns: Vec<usize>,
    /// The covariates of the three tests that take them, and the exponent of PERMANOVA.
    pub model: Model<'static>,
    /// How the partial distance covariance measures those covariates.
    pub given_measure: Measure,
    /// A model whose predictions are added to the conditional test's regressions.
    pub regressor: Option<Arc<dyn Regressor>>,
    /// The options of each test. Every test restarts the random stream.
    pub options: Options,
    /// Whether `n_resamples` is only the initial count. If so, it increases for tests that are
    /// undecided at `alpha`, so that the minimum p-value never prevents significance.
    pub rising: bool,
    /// The adjustment for multiple tests.
    pub adjust: Adjust,
    /// The significance level for the adjusted p-values.
    pub alpha: f64,
}

impl Settings {
    /// The defaults: `rising`, `stop_after = 20`, and Benjamini-Hochberg at `alpha = 0.05`.
    pub fn new(test: Test) -> Self {
        let options = Options { stop_after: Some(DEFAULT_STOP_AFTER), ..Options::default() };
        Self {
            test,
            measures: Default::default(),
            label_columns: Vec::new(),
            model: Model::default(),
            given_measure: Measure::default(),
            regressor: None,
            options,
            rising: true,
            adjust: Adjust::default(),
            alpha: 0.05,
        }
    }

    pub(super) fn validate_values(&self) -> Result<()> {
        self.measures.iter().try_for_each(Measure::validate_parameters)?;
        self.options.validate_values()?;
        let is_kernel_test = matches!(self.test, Test::Hsic | Test::Dhsic | Test::Mmd);
        let measures = &self.measures[..if self.test.is_of_equality() { 1 } else { 2 }];
        let has_grid = is_kernel_test && measures.iter().any(|measure| measure.bandwidth.is_grid());
        self.test.get_capabilities().validate_options(&self.options, has_grid)?;
        if self.regressor.is_some() && self.test != Test::ConditionalHsic {
            return reject_argument("regressor", "is supported only by conditional_hsic");
        }
        match (self.test, self.model.given.is_some()) {
            (Test::Permanova, _) => self.model.validate_options(&self.options),
            (Test::PartialDistanceCovariance, false) => {
                reject_argument("given", "is required by partial_distance_covariance")
            }
            (Test::PartialDistanceCovariance | Test::ConditionalHsic, _) | (_, false) => Ok(()),
            _ => reject_argument("given", "is not supported by this test"),
        }
    }
}

/// How a screen runs a test.
pub(super) enum TestDefinition {
    Independence(IndependenceTest),
    Equality(GroupTestFn),
    /// These two have extra inputs, and are dispatched separately.
    Conditional,
    Permanova,
}

macro_rules! register_tests {
    ($($(#[$doc:meta])* $variant:ident $name:literal $capabilities:ident => $family:ident $(($definition:expr))?,)+) => {
        /// The test that a screen repeats.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Test {
            $($(#[$doc])* $variant,)+
        }

        impl Test {
            /// Every test, with the name of its function.
            pub const ALL: &[(&str, Self)] = &[$(($name, Self::$variant),)+];

            pub(super) fn get_capabilities(self) -> &'static Capabilities {
                match self {
                    $(Self::$variant => &capabilities::$capabilities,)+
                }
            }

            pub(super) fn get_definition(self) -> TestDefinition {
                match self {
                    $(Self::$variant => TestDefinition::$family $(($definition))?,)+
                }
            }
        }
    };
}

register_tests! {
    /// Its effect is dCor.
    DistanceCovariance "distance_covariance" DISTANCE_COVARIANCE => Independence(independence::dcov::DEFINITION),
    /// Its effect is the normalized HSIC.
    Hsic "hsic" HSIC => Independence(independence::hsic::DEFINITION),
    /// Its effect is the normalized HSIC.
    Dhsic "dhsic" DHSIC => Independence(independence::dhsic::DEFINITION),
    /// Its effect is dCor.
    DistanceMultivariance "distance_multivariance" MULTIVARIANCE => Independence(independence::multivariance::DEFINITION),
    /// Its effect is `pdcor`.
    PartialDistanceCovariance "partial_distance_covariance" PARTIAL_DISTANCE_COVARIANCE => Independence(independence::partial::DEFINITION),
    /// Its effect is the normalized HSIC of the residual features.
    ConditionalHsic "conditional_hsic" CONDITIONAL_HSIC => Conditional,
    /// Its effect is E, summed over pairs of groups.
    EnergyDistance "energy_distance" ENERGY_DISTANCE => Equality(equality::energy::compare_groups),
    /// Its effect is the statistic.
    BallDivergence "ball_divergence" BALL_DIVERGENCE => Equality(equality::ball::compare_groups),
    /// Its effect is the statistic.
    Mmd "mmd" MMD => Equality(equality::mmd::compare_groups),
    /// Its effect is `r_squared`.
    Permanova "permanova" PERMANOVA => Permanova,
}

impl Test {
    /// Whether the test compares groups, as opposed to row-paired blocks.
    pub fn is_of_equality(self) -> bool {
        matches!(self.get_definition(), TestDefinition::Equality(_) | TestDefinition::Permanova)
    }
}
