//! The `bandwidth` parameter of kernel tests.

use crate::error::{Result, reject_argument};

/// The maximum number of bandwidths in one block's grid.
pub const MAX_BANDWIDTHS: usize = 16;

/// A kernel's length scale.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Bandwidth {
    /// The exact median of the strictly positive distances between rows.
    #[default]
    Median,
    /// A positive value in the data's units.
    Fixed(f64),
    /// For `mmd` and `hsic`: the statistic is the largest z-score over a fixed grid of multiples of
    /// the median. Each permutation takes its own maximum, so the type I error rate is exact.
    Adaptive,
    /// Like `Adaptive`, over a grid built by [`Bandwidth::grid`].
    Grid(Grid),
}

/// Distinct bandwidths in the data's units, in ascending order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grid {
    values: [f64; MAX_BANDWIDTHS],
    count: usize,
}

impl Grid {
    /// Returns the bandwidths in ascending order.
    pub fn values(&self) -> &[f64] {
        &self.values[..self.count]
    }
}

impl Bandwidth {
    /// Builds a grid of 1 to [`MAX_BANDWIDTHS`] bandwidths. A test of two blocks uses the Cartesian
    /// product of their grids.
    ///
    /// ```
    /// use distkern::{Bandwidth, Block, Measure, Options, independence::hsic, ndarray::Array1};
    ///
    /// let x = Array1::<f64>::linspace(0.0, 6.0, 200);
    /// let measure = Measure { bandwidth: Bandwidth::grid([0.1, 3.0])?, ..Measure::default() };
    /// let y = (8.0 * &x).sin();
    /// let result = hsic(Block::from(&x).with(measure), &y, &Options::default())?;
    /// assert_eq!(result.bandwidths[0], 0.1);
    /// # Ok::<(), distkern::Error>(())
    /// ```
    pub fn grid(bandwidths: impl IntoIterator<Item = f64>) -> Result<Self> {
        let mut sorted: Vec<f64> = bandwidths.into_iter().collect();
        sorted.iter().try_for_each(|&value| Self::Fixed(value).validate_value())?;
        sorted.sort_unstable_by(f64::total_cmp);
        sorted.dedup();
        let count = sorted.len();
        if !(1..=MAX_BANDWIDTHS).contains(&count) {
            let problem = format!("must be a grid of 1 to {MAX_BANDWIDTHS} values, not {count}");
            return reject_argument("bandwidth", problem);
        }
        let values = std::array::from_fn(|k| sorted.get(k).copied().unwrap_or(0.0));
        Ok(Self::Grid(Grid { values, count }))
    }

    /// Whether the test chooses among several kernels.
    pub(crate) fn is_grid(&self) -> bool {
        matches!(self, Self::Adaptive | Self::Grid(_))
    }

    pub(super) fn validate_value(&self) -> Result<()> {
        match *self {
            Self::Fixed(value) if !(value > 0.0 && value.is_finite()) => {
                reject_argument("bandwidth", format!("must be positive and finite, not {value}"))
            }
            _ => Ok(()),
        }
    }
}

/// Returns the error for a bandwidth grid that `feature` does not support.
pub(crate) fn reject_grid<T>(feature: &str) -> Result<T> {
    reject_argument("bandwidth", format!("cannot be \"adaptive\" or a grid for {feature}"))
}
