//! Detects condensed distance matrices that were passed as columns of observations.
//!
//! Distances that share an object are dependent, so permuting them one by one is invalid.

use ndarray::ArrayView1;

use crate::error::{Result, reject_argument};
use crate::input::{Block, BlockData};

/// The triangles among at most this many objects are checked.
const MAX_OBJECTS: usize = 24;
/// Triples of unrelated entries must violate the triangle inequality this often. Observations in a
/// narrow range satisfy it in any order.
const MIN_CONTROL_VIOLATIONS: usize = 25;
/// Observations in descending order satisfy it too, and have a stronger correlation with the index.
const MIN_INDEX_CORRELATION: f64 = -0.5;

/// Fails if every block is one column that holds the distances between the same number of objects.
pub(crate) fn reject_condensed_distances(blocks: &[&Block]) -> Result<()> {
    let is_condensed = |block: &&Block| match &block.data {
        BlockData::Coordinates(samples) if samples.len() == 1 && samples[0].ncols() == 1 => {
            is_condensed_matrix(samples[0].column(0))
        }
        _ => false,
    };
    if !blocks.iter().all(is_condensed) {
        return Ok(());
    }
    let object_count = count_objects(blocks[0].rows());
    let problem = format!(
        "and the other inputs look like condensed distances between {object_count} objects; pass \
         metric \"precomputed\", or subtract each input's mean if its values are observations"
    );
    reject_argument(&blocks[0].name, problem)
}

/// The largest number of objects that has at most `pair_count` pairs.
fn count_objects(pair_count: usize) -> usize {
    (1 + 8 * pair_count).isqrt().div_ceil(2)
}

fn is_condensed_matrix(values: ArrayView1<f64>) -> bool {
    let pair_count = values.len();
    let object_count = count_objects(pair_count);
    if object_count * (object_count - 1) / 2 != pair_count {
        return false;
    }
    let sample_size = object_count.min(MAX_OBJECTS);
    let get_distance = |pair: [usize; 2]| {
        let [i, j] = pair.map(|index| index * object_count / sample_size);
        values[i * (2 * object_count - i - 1) / 2 + j - i - 1]
    };
    // The margin allows for distances that were rounded, or that are not quite a metric.
    let violates_inequality =
        |[a, b, c]: [f64; 3]| 2.0 * a.max(b).max(c) > 1.02 * (a + b + c) || a.min(b).min(c) < 0.0;
    let mut control_violations = 0;
    // Multiplicative congruential generator, for entries at unrelated indices.
    let mut state = 1u64;
    let mut get_random_entry = || {
        state = state * 48_271 % 2_147_483_647;
        values[state as usize % pair_count]
    };
    for k in 0..sample_size {
        for (i, j) in (0..k).flat_map(|j| (0..j).map(move |i| (i, j))) {
            if violates_inequality([[i, j], [i, k], [j, k]].map(get_distance)) {
                return false;
            }
            let control = std::array::from_fn(|_| get_random_entry());
            control_violations += usize::from(violates_inequality(control));
        }
    }
    control_violations >= MIN_CONTROL_VIOLATIONS
        && correlate_with_index(values) > MIN_INDEX_CORRELATION
}

fn correlate_with_index(values: ArrayView1<f64>) -> f64 {
    let count = values.len() as f64;
    let midpoint = (count - 1.0) / 2.0;
    let products =
        values.iter().enumerate().map(|(index, value)| (index as f64 - midpoint) * value);
    products.sum::<f64>() / count / (values.std(0.0) * count / 12f64.sqrt())
}
