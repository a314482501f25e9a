//! The vectorized power or kernel that turns a distance into a matrix entry.

use crate::simd::*;

#[derive(Clone, Copy)]
pub(crate) enum EntryTransform {
    Identity,
    Power(f64),
    /// `exp(-x^2) - offset` if `is_squared`, else `exp(-x) - offset`.
    Exponential {
        is_squared: bool,
        offset: f64,
    },
}

impl EntryTransform {
    /// Replaces each distance in `tile` by the transform of its product with the three factors.
    #[inline(always)]
    pub(super) fn apply_to_tile<S: Simd>(
        self,
        simd: S,
        [a, b, c]: [f64; 3],
        tile: &mut [LaneArray],
    ) {
        let mut factor = a * b * c;
        if !factor.is_normal() {
            tile.as_flattened_mut().iter_mut().for_each(|entry| *entry = *entry * a * b);
            factor = c;
        }
        // One loop per transform, so that none has a branch.
        macro_rules! map_tile {
            ($x:ident => $value:expr) => {
                for lanes in tile {
                    let $x = F64x16::load(simd, lanes) * factor;
                    *lanes = $value.to_array();
                }
            };
        }
        match self {
            Self::Identity => map_tile!(x => x),
            Self::Power(2.0) => map_tile!(x => x * x),
            Self::Power(exponent) => map_tile!(x => compute_power(simd, x, exponent)),
            Self::Exponential { is_squared: true, offset } => {
                map_tile!(x => compute_kernel(simd, x * x, offset))
            }
            Self::Exponential { offset, .. } => {
                map_tile!(x => compute_kernel(simd, x, offset))
            }
        }
    }
}

/// Returns `exp(-t) - offset`.
#[inline(always)]
fn compute_kernel<S: Simd>(simd: S, t: F64x16<S>, offset: f64) -> F64x16<S> {
    let (scale, fraction) = compute_exp_parts(simd, F64x16(-t.0, -t.1));
    fraction.mul_add(scale, scale - offset)
}
