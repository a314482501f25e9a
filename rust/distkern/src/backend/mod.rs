//! The backends that score resamples.
//!
//! `matrix_product`, `group_sum`, `univariate_energy` and `ball` each compute an observed score at
//! full precision, and estimate resampled scores with a rigorous error bound. `planner` selects the
//! algorithm for those estimates. `cyclic_fft` scores all circular shifts of a resample at once.

mod ball;
mod cyclic_fft;
mod group_sum;
mod matrix_product;
mod planner;
#[cfg(test)]
pub(crate) mod test_support;
mod univariate_energy;

pub(crate) use ball::BallStatistic;
pub(crate) use group_sum::{
    Contrast, DENOMINATOR_FLOOR, GroupSums, RowSumsByGroup, StudentizedRatio, WithinGroupSums,
};
pub(crate) use matrix_product::{
    MultiwayProduct, ProductFactor, ProductForm, RowTerm, TwoBlockProduct,
};
pub(crate) use univariate_energy::{
    EnergyIntegrand, SortedEnergy, SparseEnergy, compute_energy_score,
};
