//! Counting the resamples whose score reaches the observed one, and deciding when to stop.

use super::statistic::NullMoments;
use super::tie_tolerance::{ObservedScore, TieRule};
use crate::rng::Pcg64U32Stream;

/// The number of scores that a result stores as its null distribution.
const MAX_STORED_SCORES: usize = 10_000;

/// One statistic's counts. Every calibration by resampling uses this type.
pub(super) struct ExceedanceCounter {
    pub observed: ObservedScore,
    pub rule: TieRule,
    max_resamples: u64,
    stop_after: Option<u64>,
    /// Counting stops only at the end of a cycle of this many resamples. The first cycle starts with
    /// the observed data, which are not counted.
    cycle_length: u64,
    pub resample_count: u64,
    pub exceedances: u64,
    pub undecidable: u64,
    /// The exceedances if every undecidable resample is one.
    pub max_exceedances: u64,
    pub scores: Vec<f64>,
    pub moments: RunningMoments,
    /// The generator state after the last counted resample.
    pub rng_state: Option<Pcg64U32Stream>,
}

impl ExceedanceCounter {
    pub fn new(
        observed: ObservedScore,
        max_resamples: u64,
        stop_after: Option<u64>,
        cycle_length: usize,
    ) -> Self {
        Self {
            rule: observed.build_tie_rule(),
            observed,
            max_resamples,
            stop_after,
            cycle_length: cycle_length as u64,
            resample_count: 0,
            exceedances: 0,
            undecidable: 0,
            max_exceedances: 0,
            scores: Vec::new(),
            moments: RunningMoments::default(),
            rng_state: None,
        }
    }

    pub fn has_reached_stop_after(&self) -> bool {
        self.stop_after.is_some_and(|limit| self.exceedances >= limit)
    }

    /// The resamples after which counting ends, if none of them is an exceedance.
    pub fn count_remaining(&self) -> u64 {
        if self.has_reached_stop_after() {
            (self.resample_count + 1).next_multiple_of(self.cycle_length) - 1 - self.resample_count
        } else {
            self.max_resamples - self.resample_count
        }
    }

    pub fn is_finished(&self) -> bool {
        self.count_remaining() == 0
    }

    /// Counts `scores` until it is finished, and returns the number counted.
    pub fn add_scores(&mut self, scores: &[f64]) -> usize {
        let mut added = 0;
        while added < scores.len() && !self.is_finished() {
            let comparison = self.rule.compare_score(scores[added]);
            self.exceedances += u64::from(comparison.is_exceedance);
            self.undecidable += u64::from(comparison.is_undecidable);
            self.max_exceedances += u64::from(comparison.is_exceedance | comparison.is_undecidable);
            self.resample_count += 1;
            added += 1;
        }
        scores[..added].iter().for_each(|&score| self.moments.add_score(score));
        self.scores.extend(&scores[..added.min(MAX_STORED_SCORES - self.scores.len())]);
        added
    }
}

/// Running moments of the scores, shifted by the first score to avoid cancellation.
#[derive(Clone, Copy, Default)]
pub(super) struct RunningMoments {
    count: f64,
    origin: f64,
    sum: f64,
    /// The maximum absolute offset from `origin`.
    scale: f64,
    /// The sum of squared offsets, in units of `scale`, which cannot overflow.
    square_sum: f64,
}

impl RunningMoments {
    fn add_score(&mut self, score: f64) {
        if self.count == 0.0 {
            self.origin = score;
        }
        let offset = score - self.origin;
        if offset.abs() > self.scale {
            self.square_sum *= (self.scale / offset).powi(2);
            self.scale = offset.abs();
        }
        self.square_sum += if offset == 0.0 { 0.0 } else { (offset / self.scale).powi(2) };
        self.count += 1.0;
        self.sum += offset;
    }

    pub fn to_null_moments(self, observed: f64) -> NullMoments {
        let mean = self.sum / self.count;
        let variance = self.square_sum / self.count - (mean / self.scale).powi(2);
        let deviation = (observed - self.origin) - mean;
        NullMoments { deviation, standard_deviation: self.scale * variance.max(0.0).sqrt() }
    }
}
