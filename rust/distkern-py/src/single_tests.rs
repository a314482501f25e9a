//! One function for each test, which returns the fields of its result.

use distkern::Block;
use distkern::equality::{self, EnergyDistance, Mmd, Samples};
use distkern::independence::{self, Hsic};
use numpy::IntoPyArray;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::call::{CallContext, PythonRegressor};
use crate::inputs::{FloatArray, MeasureSpec, VariablesInput};
use crate::options::{LabelCodes, to_labels};
use crate::outputs::{
    TestOutput, build_equality_output, build_independence_output, build_output, set_fields,
};

type Output<'py> = PyResult<TestOutput<'py>>;
pub type BlockInput<'py> = (FloatArray<'py>, MeasureSpec);
/// Separate samples, or one pooled sample and its groups; then the measure and any covariates.
type SamplesInput<'py> =
    (Vec<FloatArray<'py>>, Option<LabelCodes<'py>>, MeasureSpec, Option<VariablesInput<'py>>);

pub fn to_block<'a>((values, spec): &'a BlockInput) -> PyResult<Block<'a>> {
    spec.to_block(values)
}

fn to_samples<'a>((arrays, groups, spec, _): &'a SamplesInput) -> PyResult<Samples<'a>> {
    Ok(match (&arrays[..], groups) {
        ([pooled], Some(groups)) => Samples::pooled(spec.to_block(pooled)?, to_labels(groups)),
        _ => {
            Samples::separate(arrays.iter().map(FloatArray::as_rows).collect::<PyResult<Vec<_>>>()?)
                .with(spec.measure)
                .with_labels(spec.label_columns.iter().copied())
        }
    })
}

#[pyfunction]
pub fn distance_correlation(blocks: [BlockInput; 2], call: CallContext) -> PyResult<f64> {
    let x = to_block(&blocks[0])?;
    let y = to_block(&blocks[1])?;
    call.run_test(|options| independence::distance_correlation(x, y, options))
}

#[pyfunction]
pub fn distance_covariance<'py>(blocks: [BlockInput; 2], call: CallContext<'py>) -> Output<'py> {
    let x = to_block(&blocks[0])?;
    let y = to_block(&blocks[1])?;
    let result = call.run_test(|options| independence::distance_covariance(x, y, options))?;
    let fields = set_fields!(PyDict::new(call.py());
        dcov: result.dcov,
        dcor: result.dcor,
        dvar_x: result.dvar_x,
        dvar_y: result.dvar_y,
        dcor2_unbiased: result.dcor2_unbiased,
    );
    build_independence_output(fields, result.outcome, result.order)
}

#[pyfunction]
pub fn partial_distance_covariance<'py>(
    blocks: [BlockInput; 3],
    call: CallContext<'py>,
) -> Output<'py> {
    let [x, y, given] = blocks.each_ref().map(to_block);
    let [x, y, given] = [x?, y?, given?];
    let result =
        call.run_test(|options| independence::partial_distance_covariance(x, y, given, options))?;
    let fields = set_fields!(PyDict::new(call.py()); pdcov: result.pdcov, pdcor: result.pdcor);
    build_independence_output(fields, result.outcome, None)
}

#[pyfunction]
pub fn hsic<'py>(blocks: [BlockInput; 2], call: CallContext<'py>) -> Output<'py> {
    let x = to_block(&blocks[0])?;
    let y = to_block(&blocks[1])?;
    convert_hsic(call.py(), call.run_test(|options| independence::hsic(x, y, options))?)
}

#[pyfunction]
pub fn dhsic<'py>(blocks: Vec<BlockInput>, call: CallContext<'py>) -> Output<'py> {
    let blocks = blocks.iter().map(to_block).collect::<PyResult<Vec<_>>>()?;
    convert_hsic(call.py(), call.run_test(|options| independence::dhsic(blocks, options))?)
}

#[pyfunction]
pub fn distance_multivariance<'py>(blocks: Vec<BlockInput>, call: CallContext<'py>) -> Output<'py> {
    let blocks = blocks.iter().map(to_block).collect::<PyResult<Vec<_>>>()?;
    let result = call.run_test(|options| independence::distance_multivariance(blocks, options))?;
    build_independence_output(PyDict::new(call.py()), result.outcome, result.order)
}

#[pyfunction]
pub fn conditional_hsic<'py>(
    blocks: [VariablesInput; 3],
    regressor: Option<Py<PyAny>>,
    call: CallContext<'py>,
) -> Output<'py> {
    let py = call.py();
    let [x, y, given] = blocks.each_ref().map(VariablesInput::to_variables);
    let [x, y, given] = [x?, y?, given?];
    let result = match regressor.map(PythonRegressor::new) {
        None => call.run_test(|options| independence::conditional_hsic(x, y, given, options))?,
        Some(regressor) => call
            .run_test(|options| {
                independence::conditional_hsic_with_regressor(x, y, given, &regressor, options)
            })
            .map_err(|error| regressor.restore_exception(py, error))?,
    };
    let fields = set_fields!(PyDict::new(py); determined: PyTuple::new(py, result.determined)?);
    build_output(fields, result.outcome)
}

#[pyfunction]
pub fn energy_distance<'py>(samples: SamplesInput, call: CallContext<'py>) -> Output<'py> {
    let samples = to_samples(&samples)?;
    convert_energy(
        call.py(),
        call.run_test(|options| equality::energy_distance(&samples, options))?,
    )
}

#[pyfunction]
pub fn mmd<'py>(samples: SamplesInput, call: CallContext<'py>) -> Output<'py> {
    let samples = to_samples(&samples)?;
    convert_mmd(call.py(), call.run_test(|options| equality::mmd(&samples, options))?)
}

#[pyfunction]
pub fn ball_divergence<'py>(samples: SamplesInput, call: CallContext<'py>) -> Output<'py> {
    let py = call.py();
    let samples = to_samples(&samples)?;
    let result = call.run_test(|options| equality::ball_divergence(&samples, options))?;
    let fields = set_fields!(PyDict::new(py); divergence: result.divergence.into_pyarray(py));
    build_equality_output(fields, result.outcome, result.groups, result.sizes)
}

#[pyfunction]
pub fn permanova<'py>(mut samples: SamplesInput, call: CallContext<'py>) -> Output<'py> {
    let given = samples.3.as_ref().map(VariablesInput::to_variables).transpose()?;
    let model = samples.2.take_model(given);
    let samples = to_samples(&samples)?;
    let result = call.run_test(|options| equality::permanova(&samples, &model, options))?;
    let fields = set_fields!(PyDict::new(call.py());
        robust_statistic: result.robust_statistic,
        sum_of_squares: result.sum_of_squares,
        r_squared: result.r_squared,
        df: PyTuple::new(call.py(), result.df)?,
    );
    build_equality_output(fields, result.outcome, result.groups, result.sizes)
}

fn convert_hsic(py: Python<'_>, result: Hsic) -> Output<'_> {
    let fields = set_fields!(PyDict::new(py); bandwidths: PyTuple::new(py, result.bandwidths)?);
    build_independence_output(fields, result.outcome, result.order)
}

pub fn convert_energy(py: Python<'_>, result: EnergyDistance) -> Output<'_> {
    let fields = set_fields!(PyDict::new(py);
        energy: result.energy.into_pyarray(py),
        energy_unbiased: result.energy_unbiased.into_pyarray(py),
        witness: result.witness.map(|witness| witness.into_pyarray(py)),
        mean_distances: result.mean_distances.into_pyarray(py),
        energy_error: result.energy_error.into_pyarray(py),
    );
    build_equality_output(fields, result.outcome, result.groups, result.sizes)
}

pub fn convert_mmd(py: Python<'_>, result: Mmd) -> Output<'_> {
    let fields = set_fields!(PyDict::new(py);
        bandwidths: (result.bandwidth,),
        witness: result.witness.into_pyarray(py),
    );
    build_equality_output(fields, result.outcome, result.groups, result.sizes)
}
