//! Checks of the assumptions that a permutation design makes about the data.

mod condensed;
mod spectrum;
mod stationarity;

pub(crate) use condensed::reject_condensed_distances;
pub(crate) use stationarity::{StationarityDiagnostic, require_stationary};
