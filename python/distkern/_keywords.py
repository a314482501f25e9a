"""The keywords that every test takes. The extension checks their values and has their defaults."""

from collections.abc import Mapping
from typing import TypedDict

from . import _core
from ._types import Calibration, Labels, NanPolicy, Rng


class Keywords(TypedDict, total=False):
    """The common keywords. Each entry below is copied into the docstrings of the tests.

    n_resamples : int
        Random resamples, and the limit for exact enumeration; 1 to 10^9.
    calibration : {"auto", "exact", "monte-carlo", "cycles", "approximate", "shifts", None}
        "auto" enumerates all permutations if there are at most `n_resamples`, else uses the faster
        of Monte Carlo and cycles (all n circular shifts of each random permutation). "approximate"
        fits a distribution to the permutation null, and resamples if the fit is invalid. "shifts"
        is what `serial` uses. None gives the statistic alone.
    rng : int, Generator or None
        Whatever `numpy.random.default_rng` takes.
    workers : int, optional
        Threads. By default, every core that the process may use.
    max_memory : int, optional
        Bytes. By default, half of what the process may use.
    strata : array_like, optional
        One label per row, in one or more columns. Rows are permuted within their stratum.
    clusters : array_like, optional
        One label per row, such as each cell's donor. Clusters are the independent units: they weigh
        equally, and are permuted whole. The manual's page Designs says which of `strata`,
        `clusters` and `serial` your data need.
    serial : bool
        For tests of independence: the rows are a stationary time series, in order, and the
        resamples are circular shifts. Series that share a trend or a season, in mean or in
        variance, raise ValueError.
    max_lag : int
        With `serial` and two blocks: take the largest statistic of x[t] with y[t + k], for k up to
        this many steps each way.
    stop_after : int, optional
        Stop resampling at this many exceedances.
    confidence_level : float, optional
        Fills `effect_interval`, for two blocks, or two groups under the energy test or MMD.
    nan_policy : {"raise", "omit"}
        "omit" drops incomplete rows, paired rows together.
    progress : bool, optional
        By default a bar shows once a call has run for 2 s in a terminal or notebook.
    """

    n_resamples: int
    calibration: Calibration
    rng: Rng
    workers: int | None
    max_memory: int | None
    strata: Labels | None
    clusters: Labels | None
    serial: bool
    max_lag: int
    stop_after: int | None
    confidence_level: float | None
    nan_policy: NanPolicy
    progress: bool | None


KEYWORDS = Keywords.__annotations__
# For signatures only. All other keywords default to None.
DEFAULTS = Keywords(
    n_resamples=9999, calibration="auto", serial=False, max_lag=0, nan_policy="raise"
)
LABEL_KEYWORDS = ("strata", "clusters")

# For each test and variant, the keywords and values that only some tests support.
CAPABILITIES = {name: frozenset(features) for name, features in _core.list_capabilities()}
_RESTRICTED_FEATURES = frozenset().union(*CAPABILITIES.values())


def list_keywords(test: str) -> list[str]:
    """The common keywords that some variant of `test` supports."""
    variants = (features for name, features in CAPABILITIES.items() if name.split(",")[0] == test)
    unsupported = _RESTRICTED_FEATURES.difference(*variants)
    return [name for name in KEYWORDS if name not in unsupported]


def check_keywords(function: str, options: Mapping[str, object]) -> None:
    for name in options.keys() - KEYWORDS.keys():
        raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
