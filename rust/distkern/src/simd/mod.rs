//! Run-time dispatch on the instruction set, and the vector types that the backends use.

mod lanes;
mod math;
mod primitives;
mod unchecked;

pub(crate) use fearless_simd::{Level, f32x16, f64x8, mask32x16, prelude::*, u16x8, u32x16};
pub(crate) use lanes::{CompensatedLaneSums, F64x16, LANES, LaneArray};
pub(crate) use math::{
    EXP2_NEG_ROUNDOFFS, ROUNDING_BIAS, compute_exp_parts, compute_power, exp2_neg, exp2_neg_minus,
};
pub(crate) use primitives::{mask_lanes, transpose_lane_arrays, transpose_square};
pub(crate) use unchecked::{GatheredRows, prefetch};

use crate::error::{Result, reject_argument};

/// A family of vector instructions. Counts and p-values do not depend on the choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstructionSet {
    /// x86-64 from Ice Lake and Zen 4.
    Avx512,
    /// x86-64 with AVX2 and FMA.
    Avx2,
    /// 64-bit Arm.
    Neon,
    /// Scalar code for any processor.
    Portable,
}

impl InstructionSet {
    /// The instruction sets that this processor supports, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        [Self::Avx512, Self::Avx2, Self::Neon, Self::Portable]
            .into_iter()
            .filter(|set| set.detect_level().is_some())
    }

    /// The instruction set's name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Neon => "neon",
            Self::Portable => "portable",
        }
    }

    pub(super) fn detect_level(self) -> Option<Level> {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Level::new().as_avx512().map(Level::Avx512),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Level::new().as_avx2().map(Level::Avx2),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => Level::new().as_neon().map(Level::Neon),
            Self::Portable => Some(Level::fallback()),
            _ => None,
        }
    }

    pub(crate) fn resolve_level(requested: Option<Self>) -> Result<Level> {
        match requested.or_else(|| Self::available().next()).and_then(Self::detect_level) {
            Some(level) => Ok(level),
            None => reject_argument("instruction_set", "is not supported by this processor"),
        }
    }
}

/// Compiles `$body` once for each instruction set and runs the version for `$level`. Every function
/// that it calls must be `#[inline(always)]`, or it loses the target features.
macro_rules! vectorized {
    ($level:expr, $simd:ident => $body:expr) => {
        match $level {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx512($simd) => vectorized!(@run $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx2($simd) => vectorized!(@run $simd, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Level::Neon($simd) => vectorized!(@run $simd, $body),
            _ => {
                let $simd = fearless_simd::Fallback::new();
                vectorized!(@run $simd, $body)
            }
        }
    };
    (@run $simd:ident, $body:expr) => {
        fearless_simd::Simd::vectorize($simd, #[inline(always)] || $body)
    };
}
pub(crate) use vectorized;
