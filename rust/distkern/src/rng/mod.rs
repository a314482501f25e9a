//! NumPy's default random stream, and its shuffle.

mod pcg64;
mod shuffle;

pub(crate) use pcg64::Pcg64U32Stream;
pub use pcg64::Stream;
pub(crate) use shuffle::{apply_swaps, generate_permutation};

use crate::error::{Error, Result};

/// The source of randomness for Monte Carlo resamples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Rng {
    /// A fresh seed, which the result reports.
    #[default]
    Entropy,
    /// The stream of `numpy.random.default_rng(seed)`.
    Seed(u128),
    /// A stream at a given position, such as an earlier result's `stream`.
    Stream(Stream),
}

impl Rng {
    /// The seed that reproduces this source, read from the system for `Entropy`. `None` for a
    /// `Stream`.
    pub(crate) fn resolve_seed(self) -> Result<Option<u128>> {
        match self {
            Self::Stream(_) => Ok(None),
            Self::Seed(seed) => Ok(Some(seed)),
            // 63 bits fit in a signed integer column.
            Self::Entropy => match getrandom::u64() {
                Ok(bits) => Ok(Some((bits >> 1).into())),
                Err(error) => Err(Error::System(format!("entropy: {error}"))),
            },
        }
    }

    /// The initial stream, given the `seed` from [`Self::resolve_seed`].
    pub(crate) fn create_stream(self, seed: Option<u128>) -> Stream {
        match self {
            Self::Stream(stream) => stream,
            _ => pcg64::seed_stream(seed.unwrap_or_default()),
        }
    }
}
