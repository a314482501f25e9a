//! What each test supports, and the one validator that enforces it.

use crate::error::{Result, reject_argument};
use crate::options::{Calibration, Options};
use Feature::*;

/// An option, or a value of one, that only some tests support.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each is the option of the same name")]
pub enum Feature {
    Strata,
    Clusters,
    Serial,
    MaxLag,
    ConfidenceLevel,
    Adaptive,
    Standardized,
    Precomputed,
    Exact,
    Cycles,
    Approximate,
}

/// The pairs of features that no test supports together.
const EXCLUSIONS: &[(Feature, &[Feature])] = &[
    (Serial, &[Strata, Clusters, Cycles, Approximate]),
    (ConfidenceLevel, &[Strata, Serial]),
    (Cycles, &[Strata]),
    (Approximate, &[Strata]),
    (Adaptive, &[Approximate]),
];

impl Feature {
    /// The option that requests it and, if only one value does, that value.
    pub fn get_option(self) -> (&'static str, Option<&'static str>) {
        match self {
            Strata => ("strata", None),
            Clusters => ("clusters", None),
            Serial => ("serial", None),
            MaxLag => ("max_lag", None),
            ConfidenceLevel => ("confidence_level", None),
            Adaptive => ("bandwidth", Some("adaptive")),
            Standardized => ("metric", Some("standardized")),
            Precomputed => ("metric", Some("precomputed")),
            Exact => ("calibration", Some("exact")),
            Cycles => ("calibration", Some("cycles")),
            Approximate => ("calibration", Some("approximate")),
        }
    }

    /// The error that starts with this feature, and continues with `problem`.
    pub(crate) fn reject_option<T>(self, problem: &str) -> Result<T> {
        match self.get_option() {
            (option, None) => reject_argument(option, problem),
            (option, Some(_)) if self == Adaptive => {
                reject_argument(option, format!("\"adaptive\", or a grid, {problem}"))
            }
            (option, Some(value)) => reject_argument(option, format!("\"{value}\" {problem}")),
        }
    }
}

/// The features that a test supports.
#[derive(Debug)]
pub struct Capabilities {
    /// The test's name and, after a comma, its variant.
    pub name: &'static str,
    features: &'static [&'static [Feature]],
    /// Error hints for some unsupported features.
    hints: &'static [(Feature, &'static str)],
}

const COMMON: &[Feature] = &[Strata, Clusters, Standardized, Precomputed, Exact];
const TWO_BLOCKS: &[Feature] = &[Serial, MaxLag, Cycles, Approximate];
const TWO_GROUPS: &[Feature] = &[ConfidenceLevel, Cycles, Approximate];
const SERIES_HINT: (Feature, &str) =
    (Serial, "to compare segments of a series, pass blocks of consecutive rows as clusters");
const REFERENCE_HINTS: &[(Feature, &str)] = &[
    SERIES_HINT,
    (Clusters, ALL_PAIRS_HINT),
    (Cycles, ALL_PAIRS_HINT),
    (Approximate, ALL_PAIRS_HINT),
    (Standardized, "scales estimated from the reference alone inflate the type I error rate"),
];
const ALL_PAIRS_HINT: &str = "it requires all pairs of rows for each batch; use the single call";
const GRID_HINT: (Feature, &str) = (Adaptive, "with two blocks, use hsic");

macro_rules! define_capabilities {
    ($($constant:ident $name:literal: $features:expr, $hints:expr;)+) => {
        $(pub(crate) const $constant: Capabilities =
            Capabilities { name: $name, features: &$features, hints: $hints };)+

        impl Capabilities {
            /// The capabilities of every test and variant.
            pub const ALL: &[Self] = &[$($constant),+];
        }
    };
}

define_capabilities! {
    DISTANCE_COVARIANCE "distance_covariance": [COMMON, TWO_BLOCKS, &[ConfidenceLevel]], &[];
    HSIC "hsic": [COMMON, TWO_BLOCKS, &[ConfidenceLevel, Adaptive]], &[];
    DHSIC "dhsic": [COMMON, TWO_BLOCKS, &[ConfidenceLevel]], &[GRID_HINT];
    MULTIVARIANCE "distance_multivariance": [COMMON, TWO_BLOCKS, &[ConfidenceLevel]], &[];
    MULTIWAY_DHSIC "dhsic, three or more blocks": [COMMON, &[Serial, Approximate]], &[GRID_HINT];
    MULTIWAY_MULTIVARIANCE "distance_multivariance, three or more blocks": [COMMON, &[Serial, Approximate]], &[];
    PARTIAL_DISTANCE_COVARIANCE "partial_distance_covariance": [COMMON, TWO_BLOCKS], &[];
    CONDITIONAL_HSIC "conditional_hsic": [&[Approximate]], &[(Strata, "add them to given as labels")];
    ENERGY_DISTANCE "energy_distance": [COMMON, TWO_GROUPS], &[SERIES_HINT];
    MMD "mmd": [COMMON, TWO_GROUPS, &[Adaptive]], &[SERIES_HINT];
    BALL_DIVERGENCE "ball_divergence": [COMMON], &[SERIES_HINT];
    PERMANOVA "permanova": [COMMON, &[Cycles, Approximate]], &[SERIES_HINT];
    ADJUSTED_PERMANOVA "permanova, with given": [COMMON, &[Approximate]], &[SERIES_HINT];
    ENERGY_REFERENCE "Reference, for energy_distance": [&[Strata, ConfidenceLevel, Exact]], REFERENCE_HINTS;
    MMD_REFERENCE "Reference, for mmd": [&[Strata, ConfidenceLevel, Exact, Adaptive]], REFERENCE_HINTS;
}

impl Capabilities {
    /// The supported features.
    pub fn iter_features(&self) -> impl Iterator<Item = Feature> {
        self.features.iter().flat_map(|features| features.iter().copied())
    }

    pub(crate) fn supports_feature(&self, feature: Feature) -> bool {
        self.iter_features().any(|supported| supported == feature)
    }

    pub(crate) fn require_feature(&self, feature: Feature) -> Result<()> {
        if self.supports_feature(feature) {
            return Ok(());
        }
        let hint = self.hints.iter().find(|hint| hint.0 == feature);
        let hint = hint.map_or(String::new(), |hint| format!("; {}", hint.1));
        let name = self.name.split_once(", ").map(|(test, variant)| format!("{test} ({variant})"));
        feature.reject_option(&format!(
            "is not available for {}{hint}",
            name.unwrap_or(self.name.into())
        ))
    }

    /// Checks every feature that `options` request, alone and in pairs. `has_grid` says whether a
    /// kernel's bandwidth is adaptive or a grid.
    pub(crate) fn validate_options(&self, options: &Options, has_grid: bool) -> Result<()> {
        let flags = [
            (Strata, options.strata.is_some()),
            (Clusters, options.clusters.is_some()),
            (Serial, options.serial),
            (MaxLag, options.max_lag > 0),
            (ConfidenceLevel, options.confidence_level.is_some()),
            (Adaptive, has_grid),
            (Exact, options.calibration == Calibration::Exact),
            (Cycles, options.calibration == Calibration::Cycles),
            (Approximate, options.calibration == Calibration::Approximate),
        ];
        let is_requested = |feature: Feature| flags.contains(&(feature, true));
        flags.iter().filter(|flag| flag.1).try_for_each(|flag| self.require_feature(flag.0))?;
        for &(first, others) in EXCLUSIONS.iter().filter(|exclusion| is_requested(exclusion.0)) {
            if let Some(second) = others.iter().find(|&&other| is_requested(other)) {
                let (option, value) = second.get_option();
                let value = value.map_or(String::new(), |value| format!(" \"{value}\""));
                return first.reject_option(&format!("cannot be combined with {option}{value}"));
            }
        }
        Ok(())
    }
}
