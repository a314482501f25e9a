//! The energy distances of one column at full precision, by a scan of its sorted values.
//!
//! The energy distance of two groups is twice the integral of the squared difference of their
//! distribution functions. No term of it is negative, so nothing cancels. The terms do not depend
//! on the order of equal values, nor on whether those are added singly or as a run.

use ndarray::Array2;

use crate::numeric::{DoubleDouble, two_sum};

/// The energy distance of each pair of groups, and the mean distance within each group.
pub(crate) type EnergyDistances = (Array2<f64>, Vec<f64>);

/// The state of a scan in ascending order.
pub(super) struct EnergyScan<'s> {
    sizes: &'s [f64],
    /// For each group: its row count so far, its last value, and its compensated sum of distances.
    counts: Vec<f64>,
    last_values: Vec<f64>,
    within: Vec<[f64; 2]>,
    /// For groups a and b, the compensated integral over the intervals that a row of a ended.
    high: Vec<f64>,
    low: Vec<f64>,
}

impl<'s> EnergyScan<'s> {
    pub fn new(sizes: &'s [f64], min_value: f64) -> Self {
        let k = sizes.len();
        Self {
            sizes,
            counts: vec![0.0; k],
            last_values: vec![min_value; k],
            within: vec![[0.0; 2]; k],
            high: vec![0.0; k * k],
            low: vec![0.0; k * k],
        }
    }

    /// Adds `row_count` rows of group `a` that have this `value`.
    #[inline(always)]
    pub fn add_rows(&mut self, value: f64, a: usize, row_count: f64) {
        let sizes = self.sizes;
        let k = sizes.len();
        let counts = &mut self.counts[..k];
        let last_values = &mut self.last_values[..k];
        let [high, low] = [&mut self.high[a * k..][..k], &mut self.low[a * k..][..k]];
        let count = counts[a];
        let gap = value - last_values[a];
        // The rows end an interval on which a's difference from each other group is constant.
        for b in 0..k {
            let difference = count * sizes[b] - counts[b] * sizes[a];
            let other_gap = value - last_values[b];
            let width = if other_gap < gap { other_gap } else { gap };
            let (sum, error) = two_sum(high[b], width * difference * difference);
            high[b] = sum;
            low[b] += error;
        }
        let (sum, error) = two_sum(self.within[a][0], gap * (count * (sizes[a] - count)));
        self.within[a] = [sum, self.within[a][1] + error];
        counts[a] = count + row_count;
        last_values[a] = value;
    }

    pub fn into_distances(self) -> EnergyDistances {
        let Self { sizes, high, low, within, .. } = self;
        let k = sizes.len();
        let get_integral =
            |a: usize, b: usize| DoubleDouble::from_sum(high[a * k + b], low[a * k + b]);
        // Rounding both integrals together makes the result independent of which group ended each.
        let distances = Array2::from_shape_fn((k, k), |(a, b)| {
            2.0 * (get_integral(a, b) + get_integral(b, a)).to_f64() / (sizes[a] * sizes[b]).powi(2)
        });
        let means = within.iter().zip(sizes).map(|([high, low], n)| 2.0 * (high + low) / (n * n));
        (distances, means.collect())
    }
}

/// The sum over pairs of groups of n m / (n + m) times their energy distance.
pub(crate) fn compute_energy_score(sizes: &[f64], distances: &Array2<f64>) -> f64 {
    let terms = distances.indexed_iter().map(|((a, b), distance)| {
        DoubleDouble::from(distance * (sizes[a] * sizes[b] / (sizes[a] + sizes[b])))
    });
    terms.sum::<DoubleDouble>().to_f64() / 2.0
}
