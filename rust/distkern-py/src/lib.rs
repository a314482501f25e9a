//! The extension module `distkern._core`: conversion, releasing the GIL, and Ctrl-C.

mod call;
mod inputs;
mod options;
mod outputs;
mod reference;
mod screen;
mod single_tests;

// Free-threaded Python is not tested, so importing the module there enables the GIL.
#[pyo3::pymodule(gil_used = true)]
mod _core {
    use distkern::{Capabilities, Feature, InstructionSet};
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        screen::{
            list_all_pairs, list_column_group_pairs, list_screen_tests, plan_screen_tasks,
            run_screen_rounds, run_screen_tests,
        },
        single_tests::{
            ball_divergence, conditional_hsic, dhsic, distance_correlation, distance_covariance,
            distance_multivariance, energy_distance, hsic, mmd, partial_distance_covariance,
            permanova,
        },
    };

    #[pymodule_export]
    use crate::reference::Reference;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const REST: usize = distkern::screen::REST;

    /// The instruction sets that this processor can run, fastest first.
    ///
    /// The first is used, unless the environment variable ``DISTKERN_SIMD`` names another.
    #[pyfunction]
    fn instruction_sets() -> Vec<&'static str> {
        InstructionSet::available().map(InstructionSet::name).collect()
    }

    /// For each test and variant, the options and the values of options that it supports.
    #[pyfunction]
    fn list_capabilities() -> Vec<(&'static str, Vec<&'static str>)> {
        let get_name = |(option, value): (_, Option<_>)| value.unwrap_or(option);
        let list_features = |test: &Capabilities| {
            (test.name, test.iter_features().map(Feature::get_option).map(get_name).collect())
        };
        Capabilities::ALL.iter().map(list_features).collect()
    }

    #[pyfunction]
    fn compute_pvalue_interval(
        exceedances: u64,
        n_resamples: u64,
        stopped: bool,
    ) -> Option<(f64, f64)> {
        distkern::pvalue_interval(exceedances, n_resamples, stopped)
    }
}
