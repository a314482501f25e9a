"""The results of tests of independence."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from .._types import Array, Kernel
from ._single import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class ConditionalResult(Result):
    """A `Result` of `conditional_hsic`.

    Attributes
    ----------
    determined : (bool, bool)
        For x and for y, whether it is constant or a function of `given`, as far as can be told.
        If either is, the statistic is 0 and the p-value 1.
    """

    determined: tuple[bool, bool]

    _summary_fields = ("determined",)


@dataclass(frozen=True, eq=False, repr=False)
class IndependenceResult(Result):
    """A `Result` with the order of rows and blocks to which random permutations were applied.

    Attributes
    ----------
    row_order : ndarray or None
        Positions among the rows used, or among the clusters. None, like the next two, unless they
        were shuffled at random.
    block_order : tuple of int or None
        The first block of this order is not permuted.
    canonical : {"metric", "coordinate", None}
        Whether distances alone decided the order, or coordinates broke the last ties.
    lag : int or None
        For two series: the k at which x[t] and y[t + k] have the largest statistic. The other
        fields describe that lag. If it is positive, x leads.
    by_lag : ndarray or None
        For two series: the statistic at each lag, from ``-max_lag`` up.
    """

    row_order: Array | None
    block_order: tuple[int, ...] | None
    canonical: Literal["metric", "coordinate"] | None
    lag: int | None
    by_lag: Array | None

    def _has_lags(self) -> bool:
        return self.by_lag is not None and len(self.by_lag) > 1

    def _plot_lags(self, ax: "Axes | None") -> "Axes":
        from .._plotting import plot_lags

        if self.lag is None or self.by_lag is None:
            return super()._plot_lags(ax)
        return plot_lags(ax, self.by_lag, self.lag, self.null_distribution, self.pvalue)


@dataclass(frozen=True, eq=False, repr=False)
class DistanceCovarianceResult(IndependenceResult):
    """An `IndependenceResult` with the distance covariance and its relatives.

    Attributes
    ----------
    dcov, dcor, dvar_x, dvar_y : float
        All square roots, as in R's energy.
    dcor2_unbiased : float
        The squared correlation from U-centered distances. Signed, and NaN below four rows.
    """

    dcov: float
    dcor: float
    dvar_x: float
    dvar_y: float
    dcor2_unbiased: float

    _summary_fields = ("dcor",)


@dataclass(frozen=True, eq=False, repr=False)
class PartialDistanceCovarianceResult(IndependenceResult):
    """An `IndependenceResult` with `pdcov` and `pdcor`, the projected matrices' inner product over
    n (n - 3) and their cosine. Both are signed, and 0 if `given` leaves nothing of a block.
    """

    pdcov: float
    pdcor: float

    _summary_fields = ("pdcor",)


@dataclass(frozen=True, eq=False, repr=False)
class HsicResult(IndependenceResult):
    """An `IndependenceResult` with each block's kernel.

    Attributes
    ----------
    kernels, bandwidths : tuple
        In the caller's order and the data's units. A bandwidth is NaN for a Gram matrix, and for
        the median of a constant block.
    """

    kernels: tuple[Kernel, ...]
    bandwidths: tuple[float, ...]

    _summary_fields = ("bandwidths",)
