//! Parses keyword arguments, with errors that name the keyword.

use distkern::{Calibration, InstructionSet, Labels, NanPolicy, Options, Rng, Stream};
use numpy::PyReadonlyArray1;
use pyo3::conversion::FromPyObjectOwned;
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

/// A keyword argument's name and value.
pub struct Keyword<'n, 'py> {
    pub name: &'n str,
    pub value: Bound<'py, PyAny>,
}

impl<'n, 'py> Keyword<'n, 'py> {
    /// An attribute of a named tuple.
    pub fn from_attribute(object: &Bound<'py, PyAny>, name: &'n str) -> PyResult<Self> {
        Ok(Self { name, value: object.getattr(name)? })
    }

    fn format_error(&self, expected: &str) -> String {
        format!("{} must be {expected}, not {:?}", self.name, self.value)
    }

    pub fn extract<T: FromPyObjectOwned<'py>>(&self, expected: &str) -> PyResult<T> {
        self.value.extract::<T>().map_err(|error| {
            if error.into().is_instance_of::<PyOverflowError>(self.value.py()) {
                PyValueError::new_err(self.format_error(expected))
            } else {
                PyTypeError::new_err(self.format_error(expected))
            }
        })
    }

    pub fn as_text(&self) -> Option<&str> {
        self.value.extract().ok()
    }

    /// The choice that the value names. The name `None` stands for Python's `None`.
    pub fn parse_choice<T: Copy>(&self, choices: &[(&str, T)]) -> PyResult<T> {
        let requested = if self.value.is_none() {
            Some("None")
        } else {
            self.as_text().filter(|&text| text != "None")
        };
        let choice_entry = choices.iter().find(|choice| Some(choice.0) == requested);
        choice_entry.map(|choice| choice.1).ok_or_else(|| {
            let quote_name = |&(name, _): &(&str, T)| {
                if name == "None" { name.into() } else { format!("'{name}'") }
            };
            let names: Vec<_> = choices.iter().map(quote_name).collect();
            PyValueError::new_err(self.format_error(&format!("one of {}", names.join(", "))))
        })
    }
}

/// One label code per row; negative codes are missing.
pub type LabelCodes<'py> = PyReadonlyArray1<'py, i64>;

pub fn to_labels(codes: &LabelCodes) -> Labels {
    Labels::from_codes(codes.as_array().iter().map(|&code| usize::try_from(code).ok()))
}

const CALIBRATIONS: &[(&str, Calibration)] = &[
    ("auto", Calibration::Auto),
    ("exact", Calibration::Exact),
    ("monte-carlo", Calibration::MonteCarlo),
    ("cycles", Calibration::Cycles),
    ("approximate", Calibration::Approximate),
    ("shifts", Calibration::Shifts),
    ("None", Calibration::None),
];

/// Returns `options` with the fields that `keywords` overrides.
pub fn parse_options(keywords: &Bound<PyDict>, mut options: Options) -> PyResult<Options> {
    let count_description = "a positive integer or None";
    for (name, value) in keywords {
        let keyword = Keyword { name: name.extract()?, value };
        let parse_labels =
            || PyResult::Ok(keyword.value.extract::<Option<LabelCodes>>()?.as_ref().map(to_labels));
        match keyword.name {
            "n_resamples" => options.n_resamples = keyword.extract("an integer from 1 to 10^9")?,
            "calibration" => options.calibration = keyword.parse_choice(CALIBRATIONS)?,
            "rng" => options.rng = parse_rng(&keyword.value)?,
            "workers" => options.workers = keyword.extract(count_description)?,
            "max_memory" => {
                options.max_memory = keyword.extract("a positive whole number of bytes or None")?
            }
            "strata" => options.strata = parse_labels()?,
            "clusters" => options.clusters = parse_labels()?,
            "serial" => options.serial = keyword.extract("True or False")?,
            "max_lag" => options.max_lag = keyword.extract("a whole number of steps, 0 or more")?,
            "stop_after" => options.stop_after = keyword.extract(count_description)?,
            "confidence_level" => {
                options.confidence_level =
                    keyword.extract("a number strictly between 0 and 1, or None")?
            }
            "nan_policy" => {
                options.nan_policy = keyword
                    .parse_choice(&[("raise", NanPolicy::Raise), ("omit", NanPolicy::Omit)])?
            }
            "first_round" => options.first_round = keyword.extract(count_description)?,
            other => return Err(PyTypeError::new_err(format!("unexpected keyword '{other}'"))),
        }
    }
    Ok(Options { instruction_set: read_instruction_set()?, ..options })
}

fn parse_rng(value: &Bound<PyAny>) -> PyResult<Rng> {
    if value.is_instance_of::<PyTuple>() {
        let (state, increment, has_uint32, uinteger) = value.extract()?;
        return Ok(Rng::Stream(Stream { state, increment, has_uint32, uinteger }));
    }
    Ok(value.extract::<Option<u128>>()?.map_or(Rng::Entropy, Rng::Seed))
}

fn read_instruction_set() -> PyResult<Option<InstructionSet>> {
    let Some(name) = std::env::var_os("DISTKERN_SIMD").filter(|name| !name.is_empty()) else {
        return Ok(None);
    };
    InstructionSet::available().find(|set| name == set.name()).map(Some).ok_or_else(|| {
        PyValueError::new_err(format!(
            "DISTKERN_SIMD is {name:?}, which is not among distkern.instruction_sets()"
        ))
    })
}
