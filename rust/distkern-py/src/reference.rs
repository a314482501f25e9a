//! A prepared reference, of either test.

use distkern::Bandwidth;
use distkern::equality::{self, EnergyDistance, Mmd};
use numpy::{IntoPyArray, PyArray1, PyArray2, PyReadonlyArray1, ToPyArray};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyFrozenSet;

use crate::call::CallContext;
use crate::inputs::FloatArray;
use crate::outputs::TestOutput;
use crate::single_tests::{BlockInput, convert_energy, convert_mmd, to_block};

enum ReferenceKind {
    Energy(equality::Reference<EnergyDistance>),
    Mmd(equality::Reference<Mmd>),
}

#[pyclass(frozen, module = "distkern._core")]
pub struct Reference(ReferenceKind);

#[pymethods]
impl Reference {
    /// With `saved_sums`, the pairwise distances of `rows` are not computed again.
    #[new]
    fn new(
        is_mmd: bool,
        rows: BlockInput,
        saved_sums: Option<PyReadonlyArray1<f64>>,
        call: CallContext,
    ) -> PyResult<Self> {
        let rows = to_block(&rows)?;
        let sums = saved_sums.as_ref().map(|sums| sums.as_slice()).transpose()?;
        call.run_test(|options| {
            Ok(Self(if is_mmd {
                ReferenceKind::Mmd(equality::Reference::<Mmd>::from_serialized(
                    rows, sums, options,
                )?)
            } else {
                ReferenceKind::Energy(equality::Reference::<EnergyDistance>::from_serialized(
                    rows, sums, options,
                )?)
            }))
        })
    }

    fn test_batch<'py>(
        &self,
        batch: FloatArray,
        call: CallContext<'py>,
    ) -> PyResult<TestOutput<'py>> {
        let batch = batch.as_rows()?;
        match &self.0 {
            ReferenceKind::Energy(reference) => {
                convert_energy(call.py(), call.run_test(|options| reference.test(batch, options))?)
            }
            ReferenceKind::Mmd(reference) => {
                convert_mmd(call.py(), call.run_test(|options| reference.test(batch, options))?)
            }
        }
    }

    /// A number or a set of them; `None` for the energy test.
    fn get_bandwidth<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let ReferenceKind::Mmd(reference) = &self.0 else { return Ok(None) };
        Ok(match reference.measure().bandwidth {
            Bandwidth::Fixed(value) => Some(value.into_bound_py_any(py)?),
            Bandwidth::Grid(grid) => Some(PyFrozenSet::new(py, grid.values())?.into_any()),
            _ => None,
        })
    }

    fn copy_rows_and_sums<'py>(
        &self,
        py: Python<'py>,
    ) -> (Bound<'py, PyArray2<f64>>, Bound<'py, PyArray1<f64>>) {
        let (rows, sums) = match &self.0 {
            ReferenceKind::Energy(reference) => (reference.rows(), reference.serialize_sums()),
            ReferenceKind::Mmd(reference) => (reference.rows(), reference.serialize_sums()),
        };
        (rows.to_pyarray(py), sums.into_pyarray(py))
    }
}
