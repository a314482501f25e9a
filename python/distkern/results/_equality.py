"""The results of tests of equality."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from .._types import Array, Data, Kernel
from ._single import Result

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class EqualityResult(Result):
    """A `Result` with the groups.

    Attributes
    ----------
    labels, sizes : tuple
        In order of first appearance. Separate samples are labeled 0, 1, ... With `clusters`,
        a size counts those. A group whose rows were all omitted is left out.
    """

    labels: tuple[Hashable, ...]
    sizes: tuple[int, ...]

    _summary_fields: ClassVar[tuple[str, ...]] = ("labels", "sizes")

    def to_pandas(self, field: str | None = None) -> "pd.DataFrame":
        """A field that has an entry for each pair of groups, labeled. By default, the one that
        ``plot(kind="matrix")`` plots.
        """
        import pandas as pd

        matrices = {
            name: value for name, value in vars(self).items() if getattr(value, "ndim", 0) == 2
        }
        if field is not None and field not in matrices:
            valid_fields = ", ".join(matrices) or "None"
            raise ValueError(f"field must be one of {valid_fields}, not {field!r}")
        labels = pd.Index(self.labels)
        matrix = self._get_pairwise_matrix()[0] if field is None else matrices[field]
        return pd.DataFrame(matrix, labels, labels, copy=True)

    def _get_pairwise_matrix(self) -> tuple[Array, str]:
        """The K x K matrix, and its name."""
        raise ValueError(f"a {type(self).__name__} has no matrix of the pairs of groups")

    def _plot_matrix(self, ax: "Axes | None") -> "Axes":
        from .._plotting import plot_heatmap

        matrix, title = self._get_pairwise_matrix()
        return plot_heatmap(ax, matrix, self.labels, title)

    def _plot_witness(self, ax: "Axes | None", over: Data | None) -> "Axes":
        from .._plotting import plot_witness

        values = getattr(self, "witness", None)
        if values is None:
            return super()._plot_witness(ax, over)
        return plot_witness(ax, values, self.labels, over)


@dataclass(frozen=True, eq=False, repr=False)
class EnergyDistanceResult(EqualityResult):
    """An `EqualityResult` with symmetric K x K arrays.

    Attributes
    ----------
    energy : ndarray
        E = 2 M(a, b) - M(a, a) - M(b, b).
    energy_unbiased : ndarray
        E with the means within groups over distinct rows. NaN for a group of one row.
    mean_distances : ndarray
        M: the mean distance over ordered pairs, self-pairs included.
    energy_error : ndarray
        A conservative estimate of each E's rounding error.
    witness : ndarray or None
        One value for each pooled row, positive where it is more typical of the first group: its
        mean distance to the second group minus that to the first, about the groups' midpoint.
        NaN for an omitted row. None for three or more groups.
    """

    energy: Array
    energy_unbiased: Array
    mean_distances: Array
    energy_error: Array
    witness: Array | None

    def _get_pairwise_matrix(self) -> tuple[Array, str]:
        return self.energy, "energy distance"


@dataclass(frozen=True, eq=False, repr=False)
class BallDivergenceResult(EqualityResult):
    """An `EqualityResult` with `divergence`, the K x K array of each pair's divergence."""

    divergence: Array

    def _get_pairwise_matrix(self) -> tuple[Array, str]:
        return self.divergence, "ball divergence"


@dataclass(frozen=True, eq=False, repr=False)
class MmdResult(EqualityResult):
    """An `EqualityResult` with the kernel, and where the groups differ.

    Attributes
    ----------
    kernels, bandwidths : tuple
        One entry each.
    witness : ndarray
        One value for each pooled row, positive where it is more typical of the first group: its
        mean kernel with the first group minus that with the second, about the groups' midpoint.
        NaN for an omitted row.
    """

    kernels: tuple[Kernel, ...]
    bandwidths: tuple[float, ...]
    witness: Array

    _summary_fields = ("labels", "sizes", "bandwidths")

    def _get_pairwise_matrix(self) -> tuple[Array, str]:
        return np.array([[0, self.statistic], [self.statistic, 0]]), "MMD²"


@dataclass(frozen=True, eq=False, repr=False)
class PermanovaResult(EqualityResult):
    """An `EqualityResult` whose statistic is F.

    Attributes
    ----------
    robust_statistic : float
        The statistic that orders the resamples: F with a denominator that allows for unequal
        dispersions, or F itself where that orders them. `null_distribution` holds its values,
        rescaled to be comparable with F, and `zscore` is that of the equivalent sum of squares.
    sum_of_squares : float
        The groups' sum of squares beyond `given`.
    r_squared : float
        The fraction of the total sum of squares that the groups explain beyond `given`.
    df : tuple of int
        The degrees of freedom of the groups, and of the residual.
    """

    robust_statistic: float
    sum_of_squares: float
    r_squared: float
    df: tuple[int, int]

    _summary_fields = ("r_squared", "df", "labels", "sizes")
