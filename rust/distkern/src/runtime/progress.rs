//! Progress reports and cancellation.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};

pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(25);

/// The phase of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Distances, bandwidths and the observed statistic.
    Preparing,
    /// Scoring resamples.
    Draws,
    /// Running the tests of a screen's round.
    Tests,
}

/// The progress of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// The phase, which determines the unit of `done` and `total`.
    pub stage: Stage,
    /// The number of resamples or tests finished.
    pub done: u64,
    /// The number of resamples or tests planned; 0 while preparing.
    pub total: u64,
}

/// A hook that runs on the calling thread about every 25 ms, and may cancel the call.
///
/// ```
/// use distkern::{Error, Monitor, Options, independence::hsic, ndarray::Array1};
/// use std::ops::ControlFlow;
///
/// let x = Array1::from_shape_fn(200, |i| (i as f64).sin());
/// let options = Options {
///     n_resamples: 1_000_000_000,
///     monitor: Some(Monitor::new(|progress| match progress.done {
///         0..1000 => ControlFlow::Continue(()),
///         _ => ControlFlow::Break(()),
///     })),
///     ..Options::default()
/// };
/// assert_eq!(hsic(&x, &x, &options).unwrap_err(), Error::Cancelled);
/// ```
#[derive(Clone)]
pub struct Monitor(Arc<dyn Fn(Progress) -> ControlFlow<()> + Send + Sync>);

impl Monitor {
    /// Wraps `hook`. When it returns `Break`, the call ends with [`Error::Cancelled`].
    pub fn new(hook: impl Fn(Progress) -> ControlFlow<()> + Send + Sync + 'static) -> Self {
        Self(Arc::new(hook))
    }
}

impl std::fmt::Debug for Monitor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Monitor")
    }
}

/// The progress and cancellation state that all threads of one call share.
pub(crate) struct ProgressState {
    monitor: Option<Monitor>,
    cancelled: AtomicBool,
    snapshot: Mutex<ProgressSnapshot>,
}

struct ProgressSnapshot {
    progress: Progress,
    in_flight: u64,
    fraction: f64,
    last_poll: Instant,
}

impl ProgressState {
    pub fn new(monitor: Option<Monitor>) -> Self {
        let progress = Progress { stage: Stage::Preparing, done: 0, total: 0 };
        let snapshot =
            ProgressSnapshot { progress, in_flight: 0, fraction: 0.0, last_poll: Instant::now() };
        Self { monitor, cancelled: AtomicBool::new(false), snapshot: Mutex::new(snapshot) }
    }

    fn lock_snapshot(&self) -> MutexGuard<'_, ProgressSnapshot> {
        self.snapshot.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn check_cancelled(&self, should_poll: bool) -> Result<()> {
        if self.cancelled.load(Relaxed) {
            return Err(Error::Cancelled);
        }
        if should_poll
            && let Some(monitor) = &self.monitor
            && let Some(progress) = self.get_progress_if_due()
        {
            let control_flow = monitor.0(progress);
            self.lock_snapshot().last_poll = Instant::now();
            if control_flow.is_break() {
                self.cancelled.store(true, Relaxed);
                return Err(Error::Cancelled);
            }
        }
        Ok(())
    }

    fn get_progress_if_due(&self) -> Option<Progress> {
        let snapshot = self.lock_snapshot();
        let done = snapshot.progress.done
            + (snapshot.fraction.min(1.0) * snapshot.in_flight as f64) as u64;
        (snapshot.last_poll.elapsed() >= POLL_INTERVAL)
            .then_some(Progress { done, ..snapshot.progress })
    }

    pub(super) fn set_progress(&self, progress: Progress, in_flight: u64) {
        let mut snapshot = self.lock_snapshot();
        *snapshot = ProgressSnapshot { progress, in_flight, fraction: 0.0, ..*snapshot };
    }

    pub(super) fn add_fraction(&self, fraction: f64) {
        self.lock_snapshot().fraction += fraction;
    }
}
