//! The one error type.

/// Why a call gave no result.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A NaN or a missing label under [`NanPolicy::Raise`](crate::NanPolicy::Raise).
    #[error(
        "{argument} has a missing value (NaN or null) in {place}; \
         nan_policy=\"omit\" drops incomplete rows"
    )]
    Missing {
        /// The name of the input.
        argument: String,
        /// The position in the input.
        place: Place,
    },
    /// An infinite entry.
    #[error("{argument} has an infinite value in {place}")]
    Infinite {
        /// The name of the input.
        argument: String,
        /// The position in the input.
        place: Place,
    },
    /// A row of zeros, for which the cosine metric is undefined.
    #[error("{argument} has only zeros in {place}, for which the cosine metric is undefined")]
    ZeroRow {
        /// The name of the input.
        argument: String,
        /// The position in the input.
        place: Place,
    },
    /// Inputs that are paired by row have different lengths.
    #[error("{argument} has {rows} rows but {reference} has {expected}")]
    RowMismatch {
        /// The input that differs.
        argument: String,
        /// Its row count.
        rows: usize,
        /// The input that it must match.
        reference: String,
        /// That input's row count.
        expected: usize,
    },
    /// A sample is empty, or too small for the test.
    #[error("{argument} has too few rows: {rows} (minimum {needed})")]
    TooFewRows {
        /// The input or group.
        argument: String,
        /// Its number of usable rows.
        rows: usize,
        /// The minimum that the test accepts.
        needed: usize,
    },
    /// One of a pooled sample's groups is too small for the test.
    #[error(
        "groups has too few rows with the label of row {row}: \
         {rows} (minimum {needed})"
    )]
    SmallGroup {
        /// The group's first row.
        row: usize,
        /// Its number of usable rows.
        rows: usize,
        /// The minimum that the test accepts.
        needed: usize,
    },
    /// A sample or group has too few clusters for the test.
    #[error("{argument} has too few clusters: {clusters} (minimum {needed})")]
    TooFewClusters {
        /// The input or group.
        argument: String,
        /// Its cluster count.
        clusters: usize,
        /// The minimum that the test accepts.
        needed: usize,
    },
    /// An input that must be constant within clusters differs between two rows of one cluster.
    #[error(
        "{argument} must be constant within each of the clusters, but differs between rows {} and \
         {}; {}",
        rows[0],
        rows[1],
        get_cluster_hint(argument)
    )]
    VariesInCluster {
        /// The input that varies.
        argument: String,
        /// Two rows of one cluster.
        rows: [usize; 2],
    },
    /// A block is constant within each class of exchangeable, similar-size clusters.
    #[error(
        "clusters allow no permutation that changes the data: only clusters of similar size are \
         exchangeable, and the tested variable is constant among those. Subsample them to one size"
    )]
    SizesDecide,
    /// The group indicators are collinear with the covariates.
    #[error("groups are determined by given, so their effect is not identifiable")]
    GroupsDetermined,
    /// Two series have a trend or a season in common, which invalidates circular shifts.
    #[error("serial requires stationary series, but {series} {sign}")]
    NotStationary {
        /// The names of the two series.
        series: String,
        /// The detected nonstationarity, and how to remove it.
        sign: String,
    },
    /// The conditional test's p-value is small, but regression errors could explain it.
    #[error(
        "given is sampled too sparsely for how x and y depend on it: their regression errors are \
         correlated enough to explain the small p-value, so none is reported. Add rows, add the \
         features that x and y follow to given, or pass a model of them as regressor"
    )]
    GivenUndersampled,
    /// Every permutation within the strata leaves the data unchanged.
    #[error(
        "strata allow no permutation that changes the data: the tested variable is constant within \
         each stratum. If each stratum is one unit, such as a donor, pass the labels as clusters. \
         To adjust for a covariate, pass it as given"
    )]
    NothingMoves,
    /// An input or option that the test does not accept.
    #[error("{argument} {problem}")]
    Invalid {
        /// The input or option.
        argument: String,
        /// The violated requirement.
        problem: String,
    },
    /// Exact calibration was requested, and there are more than `n_resamples` permutations.
    #[error(
        "calibration=\"exact\" requires {size} permutations, but n_resamples={limit}. \
         Increase n_resamples or use calibration=\"monte-carlo\""
    )]
    OrbitTooLarge {
        /// The number of permutations, in digits or as a power of ten.
        size: String,
        /// The value of `n_resamples`.
        limit: u64,
    },
    /// The call cannot run within the memory limit.
    #[error("this call needs {needed} bytes of memory, but max_memory={limit}")]
    Memory {
        /// Bytes needed.
        needed: usize,
        /// Bytes allowed.
        limit: usize,
    },
    /// The operating system failed an allocation that was within `max_memory`.
    #[error("the system could not allocate {bytes} bytes of memory; try a lower max_memory")]
    Allocation {
        /// Bytes requested.
        bytes: usize,
    },
    /// The operating system could not provide threads or entropy.
    #[error("the system could not provide {0}")]
    System(String),
    /// The [`Monitor`](crate::Monitor) requested cancellation.
    #[error("the call was cancelled")]
    Cancelled,
}

impl Error {
    /// Restates an error about row counts, for a design whose rows are clusters.
    pub(crate) fn into_cluster_error(self) -> Self {
        match self {
            Self::TooFewRows { argument, rows, needed } => {
                Self::TooFewClusters { argument, clusters: rows, needed }
            }
            Self::SmallGroup { row, rows, needed } => {
                let argument = format!("the group of row {row}");
                Self::TooFewClusters { argument, clusters: rows, needed }
            }
            other => other,
        }
    }
}

fn get_cluster_hint(argument: &str) -> &'static str {
    match argument {
        "groups" => {
            "for donors seen in several conditions, pass the donor-condition pairs as \
             clusters, and the donor as strata"
        }
        "given" => {
            "replace a number by its cluster's mean, and for a label, test each label's rows \
             separately"
        }
        _ => "test each stratum's rows separately",
    }
}

/// A position in an input, counted from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The row.
    pub row: usize,
    /// The column, if the input has more than one.
    pub column: Option<usize>,
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "row {}", self.row)?;
        self.column.map_or(Ok(()), |column| write!(f, ", column {column}"))
    }
}

/// A result with this crate's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

pub(crate) fn reject_argument<T>(
    argument: impl Into<String>,
    problem: impl Into<String>,
) -> Result<T> {
    Err(Error::Invalid { argument: argument.into(), problem: problem.into() })
}

pub(crate) fn require_rows(argument: &str, row_count: usize, min_rows: usize) -> Result<()> {
    if row_count < min_rows {
        return Err(Error::TooFewRows {
            argument: argument.into(),
            rows: row_count,
            needed: min_rows,
        });
    }
    Ok(())
}
