//! Parallel execution of a screen's tests.

use super::row::Row;
use crate::error::{Error, Result};
use crate::runtime::{ExecutionContext, Stage};

/// Whether `error` invalidates only its own test, and not the whole screen.
pub(super) fn is_untestable(error: &Error) -> bool {
    matches!(
        error,
        Error::TooFewRows { .. }
            | Error::SmallGroup { .. }
            | Error::TooFewClusters { .. }
            | Error::NothingMoves
            | Error::SizesDecide
            | Error::GroupsDetermined
            | Error::GivenUndersampled
            | Error::NotStationary { .. }
    )
}

/// Runs `tests`, one per thread if there are enough. `run_test` stores its row count in its last
/// argument, which is reported even if the test is untestable.
pub(super) fn run_in_parallel(
    ctx: &ExecutionContext,
    tests: &[(usize, usize)],
    run_test: impl Fn(&ExecutionContext, (usize, usize), &mut usize) -> Result<Row> + Sync,
) -> Result<Vec<Row>> {
    ctx.report_progress(Stage::Tests, 0, tests.len() as u64, tests.len() as u64);
    let cost_ns = if tests.len() < ctx.worker_count() { 0.0 } else { f64::INFINITY };
    let compute_row = |ctx: &ExecutionContext, pair| {
        ctx.check_cancelled()?;
        let mut n = 0;
        let row = match run_test(&ctx.without_progress(), pair, &mut n) {
            Err(error) if is_untestable(&error) => Row::new_untested(n),
            other => other?,
        };
        ctx.advance_progress(1.0 / tests.len() as f64);
        Ok(row)
    };
    // Chunking amortizes the scheduling overhead over millions of fast tests.
    let chunk_len = (tests.len() / (1024 * ctx.worker_count())).max(1);
    let parts = ctx.map_parallel(tests.chunks(chunk_len), cost_ns, |ctx, tests| {
        tests.iter().map(|&pair| compute_row(ctx, pair)).collect::<Result<Vec<_>>>()
    })?;
    Ok(parts.concat())
}
