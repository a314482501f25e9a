//! The execution context that every long computation receives.

use super::memory_budget::{MemoryBudget, MemoryReservation};
use super::progress::{Progress, ProgressState, Stage};
use super::system_limits::get_core_count;
use crate::error::Result;
use crate::simd::Level;

/// Shorter work finishes before a pool thread wakes up.
pub(super) const MIN_PARALLEL_COST_NS: f64 = 60_000.0;

/// The resources of one call, or the part of them assigned to one task.
#[derive(Clone, Copy)]
pub(crate) struct ExecutionContext<'a> {
    pub simd_level: Level,
    pub(super) progress_state: &'a ProgressState,
    pub(super) worker_count: usize,
    pub(super) max_threads: usize,
    pub(super) budget: &'a MemoryBudget,
    /// Work with a lower estimated cost runs on the current thread.
    pub(super) min_parallel_cost_ns: f64,
    /// Only the calling thread runs the monitor, as Python delivers signals nowhere else.
    pub(super) on_calling_thread: bool,
    /// This work's fraction of the reported total; 0 if the caller reports progress instead.
    pub(super) progress_weight: f64,
}

impl<'a> ExecutionContext<'a> {
    pub fn new(
        progress_state: &'a ProgressState,
        simd_level: Level,
        workers: Option<usize>,
        budget: &'a MemoryBudget,
    ) -> Self {
        Self {
            simd_level,
            progress_state,
            worker_count: workers.unwrap_or_else(get_core_count),
            max_threads: usize::MAX,
            budget,
            min_parallel_cost_ns: MIN_PARALLEL_COST_NS,
            on_calling_thread: true,
            progress_weight: 1.0,
        }
    }

    /// Counts `bytes` toward `max_memory` until the result is dropped. Fails if they exceed it.
    pub fn reserve_bytes(&self, bytes: usize) -> Result<MemoryReservation> {
        self.budget.reserve_bytes(bytes)
    }

    /// The minimum of `requested` and this task's available bytes divided by `part_count`.
    pub fn limit_to_available(&self, requested: usize, part_count: usize) -> usize {
        self.budget.limit_to_available(requested, part_count)
    }

    pub fn has_available_bytes(&self, requested: usize, part_count: usize) -> bool {
        self.limit_to_available(requested, part_count) == requested
    }

    /// Fails if the call is canceled. Loops must call it at least every few milliseconds.
    pub fn check_cancelled(&self) -> Result<()> {
        self.progress_state.check_cancelled(self.on_calling_thread)
    }

    /// Calls [`Self::check_cancelled`] once every `period` values of `step`.
    #[inline(always)]
    pub fn check_cancelled_every(&self, period: usize, step: usize) -> Result<()> {
        if step % period == period - 1 { self.check_cancelled() } else { Ok(()) }
    }

    /// A context that reports no progress, for work that the caller accounts for.
    pub fn without_progress(&self) -> Self {
        Self { progress_weight: 0.0, ..*self }
    }

    /// A context for one of `part_count` equal parts of the work in flight.
    pub fn split_progress(&self, part_count: usize) -> Self {
        Self { progress_weight: self.progress_weight / part_count as f64, ..*self }
    }

    /// Whether two blocks of `n` rows are faster on one thread each than on all threads in
    /// sequence, where short passes are separated by serial steps.
    pub fn prefers_thread_per_block(&self, n: usize) -> bool {
        n <= if self.worker_count() == 2 { 2048 } else { 512 }
    }

    /// Reports that `done` of `total` units are finished and `in_flight` more are starting.
    pub fn report_progress(&self, stage: Stage, done: u64, in_flight: u64, total: u64) {
        if self.progress_weight > 0.0 {
            self.progress_state.set_progress(Progress { stage, done, total }, in_flight);
        }
    }

    /// Records that a further `fraction` of the units in flight is finished.
    pub fn advance_progress(&self, fraction: f64) {
        if self.progress_weight > 0.0 {
            self.progress_state.add_fraction(fraction * self.progress_weight);
        }
    }
}
