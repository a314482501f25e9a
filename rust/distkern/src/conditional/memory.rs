//! The memory that a call needs at most.

use super::side::VECTORS_PER_TARGET;
use crate::error::Error;
use crate::input::Variables;
use crate::regression::covariates::count_coordinates;
use crate::regression::fit::MAX_RULE_FUNCTIONS;
use crate::regression::search::MAX_ADDED_WIDTH;
use crate::runtime::ExecutionContext;

/// The common basis has at most this many columns beyond two for each coordinate.
const COMMON_WIDTH: usize = 400;
/// Counting pending proposals, a thread holds at most this many matrices of the largest basis's
/// width with the data's rows, and this many square ones.
const TALL_MATRICES: usize = 3;
const SQUARE_MATRICES: usize = 24;

/// The bases depend on the data, so a failed reservation says little about later ones. This makes
/// a memory error name an upper bound for a whole call that regresses `sides` on `given`.
pub(crate) fn report_peak_memory(
    error: Error,
    ctx: &ExecutionContext,
    sides: [&Variables; 2],
    given: &Variables,
) -> Error {
    let Error::Memory { needed, limit } = error else { return error };
    let row_count = given.rows();
    let rows: Vec<u32> = (0..row_count as u32).collect();
    let count = |block: &Variables| -> usize {
        let columns = (0..block.width()).map(|index| block.read_column("", index, &rows));
        columns.map(|column| column.map_or(1, |column| count_coordinates(&[column]))).sum()
    };
    let target_count = count(sides[0]) + count(sides[1]);
    let width = COMMON_WIDTH + 2 * count(given) + MAX_ADDED_WIDTH + MAX_RULE_FUNCTIONS;
    let per_thread = (TALL_MATRICES * row_count + SQUARE_MATRICES * width) * width;
    // A refit holds a second copy of the features.
    let features = 2 * VECTORS_PER_TARGET * target_count * row_count;
    let peak =
        (ctx.worker_count().min(target_count.pow(2)) * per_thread + features) * size_of::<f64>();
    Error::Memory { needed: needed.max(peak), limit }
}
