//! Calls the crate without the GIL, and converts its errors to exceptions.

use std::ops::ControlFlow;
use std::sync::{Arc, OnceLock};

use distkern::independence::Regressor;
use distkern::ndarray::{Array1, ArrayView1, ArrayView2};
use distkern::{Error, Monitor, Options, Progress, Stage};
use numpy::{PyReadonlyArray1, ToPyArray};
use pyo3::exceptions::{PyMemoryError, PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::options::parse_options;

pub fn to_exception(error: Error) -> PyErr {
    match error {
        Error::Memory { .. } | Error::Allocation { .. } => {
            PyMemoryError::new_err(error.to_string())
        }
        Error::System(_) => PyOSError::new_err(error.to_string()),
        _ => PyValueError::new_err(error.to_string()),
    }
}

/// Runs `work` with `options` and a monitor that delivers signals and feeds `progress`.
pub fn run_without_gil<T: Send>(
    progress: &Bound<PyAny>,
    options: Options,
    work: impl FnOnce(Options) -> distkern::Result<T> + Send,
) -> PyResult<T> {
    let py = progress.py();
    let progress = progress.clone().unbind();
    let callback_error = Arc::new(OnceLock::new());
    let error_slot = Arc::clone(&callback_error);
    let monitor = Monitor::new(move |Progress { stage, done, total }| {
        let unit = if stage == Stage::Tests { "tests" } else { "resamples" };
        let callback_result = Python::try_attach(|py| {
            py.check_signals()?;
            progress.call1(py, (unit, done, total)).map(drop)
        });
        match callback_result {
            // `None` means that the interpreter is shutting down.
            Some(Ok(())) | None => ControlFlow::Continue(()),
            Some(Err(error)) => {
                error_slot.get_or_init(|| error);
                ControlFlow::Break(())
            }
        }
    });
    let options = Options { monitor: Some(monitor), ..options };
    let result = py.detach(|| work(options));
    // A callback's exception is raised even if `work` finished before it saw the cancellation.
    callback_error
        .get()
        .map_or_else(|| result.map_err(to_exception), |error| Err(error.clone_ref(py)))
}

/// The common keywords of a test, and its progress callback.
#[derive(FromPyObject)]
pub struct CallContext<'py>(Bound<'py, PyDict>, Bound<'py, PyAny>);

impl<'py> CallContext<'py> {
    pub fn py(&self) -> Python<'py> {
        self.0.py()
    }

    pub fn run_test<T: Send>(
        &self,
        test: impl FnOnce(&Options) -> distkern::Result<T> + Send,
    ) -> PyResult<T> {
        let Self(keywords, progress) = self;
        let options = parse_options(keywords, Options::default())?;
        run_without_gil(progress, options, |options| test(&options))
    }
}

/// A Python function of the features, the target and the test features, as a [`Regressor`].
#[derive(Debug)]
pub struct PythonRegressor {
    function: Py<PyAny>,
    exception: OnceLock<PyErr>,
}

impl PythonRegressor {
    pub fn new(function: Py<PyAny>) -> Self {
        Self { function, exception: OnceLock::new() }
    }

    /// The exception that the function raised, if any, in place of the `error` that it caused.
    pub fn restore_exception(&self, py: Python, error: PyErr) -> PyErr {
        self.exception.get().map_or(error, |exception| exception.clone_ref(py))
    }
}

impl Regressor for PythonRegressor {
    fn fit_predict(
        &self,
        features: ArrayView2<f64>,
        target: ArrayView1<f64>,
        test_features: ArrayView2<f64>,
    ) -> distkern::Result<Array1<f64>> {
        let predict = |py: Python| -> PyResult<Array1<f64>> {
            let arguments =
                (features.to_pyarray(py), target.to_pyarray(py), test_features.to_pyarray(py));
            let predictions: PyReadonlyArray1<f64> =
                self.function.bind(py).call1(arguments)?.extract()?;
            Ok(predictions.as_array().to_owned())
        };
        Python::try_attach(predict).ok_or(Error::Cancelled)?.map_err(|exception| {
            self.exception.get_or_init(|| exception);
            Error::Cancelled
        })
    }
}
