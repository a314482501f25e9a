//! Exact rescoring of the estimates whose error bound includes the tie boundary.

use std::borrow::Cow;
use std::collections::HashMap;

use super::statistic::{ScoreEstimate, Scorer};
use super::tie_tolerance::TieRule;
use crate::error::Result;
use crate::runtime::ExecutionContext;

/// The entries of the resamples that are materialized at a time, to be keyed or scored.
const ENTRIES_PER_CHUNK: usize = 1 << 19;

/// A cycle may spend this many pairs of rows on exact scores, or this many resamples if that is more.
/// Beyond that, resamples within the estimates' error bound of the threshold count as ties.
const MAX_RESCORED_PAIRS: usize = 1 << 27;
const MIN_RESCORED_RESAMPLES: usize = 8;

/// The limit on distinct resamples of one cycle that are scored exactly, which keeps a cycle quadratic.
pub(super) fn compute_max_rescored(scorer: &dyn Scorer, row_count: usize) -> usize {
    if !scorer.is_exact_score_quadratic() {
        return row_count;
    }
    (MAX_RESCORED_PAIRS / (row_count * row_count)).max(MIN_RESCORED_RESAMPLES)
}

/// Returns scores that compare under `rule` as the full-precision ones do. Resamples with equal
/// cache keys are rescored once. If more than `max_rescored` would have to be rescored, none is,
/// and all near ties become undecidable.
pub(super) fn refine_near_ties<'d>(
    ctx: &ExecutionContext,
    scorer: &dyn Scorer,
    rule: &TieRule,
    estimates: &[ScoreEstimate],
    max_rescored: usize,
    get_resample: impl Fn(usize) -> Cow<'d, [u32]> + Sync,
) -> Result<Vec<f64>> {
    let mut scores: Vec<f64> = estimates.iter().map(|estimate| estimate.score).collect();
    let is_near_tie = |&i: &usize| rule.is_near_tie(estimates[i].score, estimates[i].error_bound);
    let near_ties: Vec<usize> = (0..estimates.len()).filter(is_near_tie).collect();
    let Some(&first) = near_ties.first() else { return Ok(scores) };
    let ctx = &ctx.without_progress();
    let width = get_resample(first).len();
    let chunk_size = ENTRIES_PER_CHUNK.div_ceil(width);

    // `slots` maps each near tie to its representative in `distinct`.
    let mut distinct = Vec::new();
    let mut slots = Vec::new();
    let mut key_slots = HashMap::new();
    let uses_keys = near_ties.len() > 2;
    let compute_key = |ctx: &ExecutionContext, &index: &usize| {
        if uses_keys { scorer.compute_cache_key(ctx, &get_resample(index)) } else { Ok(None) }
    };
    for indices in near_ties.chunks(chunk_size) {
        let keys = ctx.map_parallel(indices, (3 * indices.len() * width) as f64, compute_key)?;
        for (&index, key) in indices.iter().zip(keys) {
            let new_slot = distinct.len();
            let slot = key.map_or(new_slot, |key| *key_slots.entry(key).or_insert(new_slot));
            if slot == new_slot {
                distinct.push(index);
            }
            slots.push(slot);
        }
        if distinct.len() > max_rescored {
            near_ties.iter().for_each(|&index| scores[index] = rule.get_undecidable_score());
            return Ok(scores);
        }
    }
    let mut exact_scores = Vec::with_capacity(distinct.len());
    for indices in distinct.chunks(chunk_size) {
        let resamples: Vec<_> = indices.iter().map(|&index| get_resample(index)).collect();
        let slices: Vec<&[u32]> = resamples.iter().map(AsRef::as_ref).collect();
        exact_scores.extend(scorer.compute_exact_scores(ctx, &slices)?);
    }
    near_ties.iter().zip(slots).for_each(|(&index, slot)| scores[index] = exact_scores[slot]);
    Ok(scores)
}
