"""The fields and methods common to the results of all single tests."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from .. import _core
from .._types import Array, Data, Method
from ._base import ImmutableRecord, format_html_table, format_value

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class Result(ImmutableRecord):
    """A statistic and its calibration. It unpacks as ``statistic, pvalue``.

    Attributes
    ----------
    statistic, pvalue : float
        The p-value is NaN without calibration.
    pvalue_is_bound : bool
        Whether the p-value is only the smallest that the calibration could give, so that a
        stronger effect would get the same one.
    effect_corrected : float
        An effect size that is about zero on average under free permutation, whatever the sizes, so
        it can be compared between tests. NaN for three or more blocks, and for `conditional_hsic`.
    effect_interval : tuple of float or None
        Its confidence interval, if `confidence_level` was given.
    zscore : float
        The statistic minus the null's mean, divided by the null's standard deviation. It is exact
        where two matrices are freely permuted, else estimated from the resamples, else NaN.
    n : int
        The rows used, after any subsampling of clusters.
    n_clusters : int or None
        The clusters that they fall into, if any were given.
    calibration : {"exact", "monte-carlo", "cycles", "approximate", "shifts", None}
        The calibration that was used.
    n_resamples, exceedances : int
        The number of resamples, and of those whose statistic is at least the observed one.
    stopped : bool
        Whether resampling ended because `stop_after` was reached.
    mcse : float or None
        The p-value's Monte Carlo standard error.
    undecidable : int
        The number of resamples that are within rounding error of the tie boundary.
    pvalue_conservative : float
        The p-value if all of those are exceedances.
    statistic_error : float
        A conservative estimate of the statistic's rounding error.
    null_distribution : ndarray
        The statistics of the first 10,000 resamples, at reduced precision.
    seed : int or None
        Replays the call. None if `rng` was neither an integer nor None.
    """

    statistic: float
    pvalue: float
    pvalue_is_bound: bool
    effect_corrected: float
    effect_interval: tuple[float, float] | None
    zscore: float
    n: int
    n_clusters: int | None
    calibration: Method | None
    n_resamples: int
    exceedances: int
    stopped: bool
    mcse: float | None
    undecidable: int
    pvalue_conservative: float
    statistic_error: float
    null_distribution: Array
    seed: int | None

    # The fields of a subclass that its summary shows.
    _summary_fields: ClassVar[tuple[str, ...]] = ()

    @property
    def pvalue_interval(self) -> tuple[float, float] | None:
        """After random resampling, a 95% interval for the p-value of unlimited resamples."""
        if self.mcse is None:
            return None
        ends_on_exceedance = self.stopped and self.calibration != "cycles"
        return _core.compute_pvalue_interval(self.exceedances, self.n_resamples, ends_on_exceedance)

    def plot(
        self,
        ax: "Axes | None" = None,
        *,
        kind: Literal["null", "matrix", "witness", "lags"] | None = None,
        over: Data | None = None,
    ) -> "Axes":
        """Plot the null distribution with the observed value, and return the axes.

        For a test of equality, ``kind="matrix"`` plots a heat map of the pairs of groups. For two
        groups, ``kind="witness"`` plots `witness` over the one or two columns given as `over`,
        which have a row for each pooled row.
        With `max_lag` the default is ``kind="lags"``, the statistic at each lag.
        """
        from .._plotting import plot_null_distribution

        if (kind == "witness") != (over is not None):
            raise ValueError(
                "kind='witness' requires the argument over, which no other kind accepts"
            )
        if kind == "lags" or (kind is None and self._has_lags()):
            return self._plot_lags(ax)
        if kind in ("null", None):
            return plot_null_distribution(ax, self.null_distribution, self.statistic, self.pvalue)
        if kind == "matrix":
            return self._plot_matrix(ax)
        if kind == "witness":
            return self._plot_witness(ax, over)
        raise ValueError(f"kind must be 'null', 'matrix', 'witness' or 'lags', not {kind!r}")

    def _plot_matrix(self, ax: "Axes | None") -> "Axes":
        raise ValueError("kind='matrix' needs a test of equality")

    def _plot_witness(self, ax: "Axes | None", over: Data | None) -> "Axes":
        raise ValueError("kind='witness' needs energy_distance or mmd on two groups")

    def _has_lags(self) -> bool:
        return False

    def _plot_lags(self, ax: "Axes | None") -> "Axes":
        raise ValueError("kind='lags' needs a test of two series, with serial and max_lag")

    def __iter__(self) -> Iterator[float]:
        return iter((self.statistic, self.pvalue))

    def _list_summary_items(self) -> list[tuple[str, object]]:
        names = [
            "statistic",
            "pvalue",
            *self._summary_fields,
        ]
        names += ["lag"] * self._has_lags() + ["n"] + ["n_clusters"] * bool(self.n_clusters)
        names.append("calibration")
        if self.effect_interval is not None:
            names += ["effect_corrected", "effect_interval"]
        if self.n_resamples:
            names.append("n_resamples")
        if self.undecidable:
            names += ["undecidable", "pvalue_conservative"]
        return [(name, getattr(self, name)) for name in names]

    def __repr__(self) -> str:
        fields = ", ".join(
            f"{name}={format_value(value)}" for name, value in self._list_summary_items()
        )
        return f"{type(self).__name__}({fields})"

    def _repr_html_(self) -> str:
        return format_html_table(type(self).__name__, self._list_summary_items())
