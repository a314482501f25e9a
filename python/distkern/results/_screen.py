"""The result of a screen."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from .._types import Adjust, Array, Method
from ._base import MAX_DISPLAYED_ENTRIES, ImmutableRecord, format_html_table, format_text_table

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_EFFECT_FIELDS = ("effect", "effect_corrected", "zscore")
_NUMERIC_FIELDS = ("statistic", *_EFFECT_FIELDS, "pvalue", "pvalue_adjusted", "n", "n_resamples")
_COLUMNS = ("first", "second", *_NUMERIC_FIELDS, "calibration", "pvalue_is_bound")
_SUMMARY_FIELDS = (
    "first",
    "second",
    "effect_corrected",
    "zscore",
    "pvalue",
    "pvalue_adjusted",
    "n",
)


@dataclass(frozen=True, eq=False, repr=False)
class ScreenResult(ImmutableRecord):
    """One entry for each test, in the caller's order.

    Attributes
    ----------
    first, second : tuple
        Column names or positions, or group labels. `second` is the target or the control; for
        columns against a control, it is the group.
    statistic, pvalue, n, n_resamples : ndarray
        As in a single test. The floats are NaN if the test had too few rows, or no valid
        permutation.
    pvalue_is_bound : ndarray
        Whether the p-value is only the smallest that the calibration could give.
    calibration : tuple
        How each p-value was found.
    effect : ndarray
        dCor, normalized HSIC, the energy distance E, MMD^2, the ball divergence, `pdcor` or
        `r_squared`. Most grow as samples shrink, so rank by one of the next two.
    effect_corrected, zscore : ndarray
        As in a single test.
    effect_interval : ndarray or None
        Two columns, the low and high ends, if `confidence_level` was given.
    pvalue_adjusted : ndarray
        Adjusted by the method `adjust`.
    lag : ndarray or None
        With `max_lag`: the k at which first[t] and second[t + k] have the largest statistic.
    determined : ndarray or None
        For `conditional_hsic`: whether `given` determines either side, which makes the p-value 1.
    names : tuple or None
        For a screen of all pairs, what the rows and columns of `matrix` stand for.
    test, adjust, alpha
        As given.
    seed : int or None
        Replays the screen. None if `rng` was neither an integer nor None.
    """

    first: tuple[Hashable, ...]
    second: tuple[Hashable, ...]
    statistic: Array
    effect: Array
    effect_corrected: Array
    effect_interval: Array | None
    zscore: Array
    pvalue: Array
    pvalue_is_bound: Array
    pvalue_adjusted: Array
    n: Array
    n_resamples: Array
    calibration: tuple[Method | None, ...]
    lag: Array | None
    determined: Array | None
    names: tuple[Hashable, ...] | None
    test: str
    adjust: Adjust
    alpha: float
    seed: int | None

    def __len__(self) -> int:
        return len(self.first)

    def _add_optional_fields(self, columns: tuple[str, ...]) -> tuple[str, ...]:
        optional = (name for name in ("lag", "determined") if getattr(self, name) is not None)
        return (*columns, *optional)

    def to_dict(self) -> dict[str, Any]:
        """Columns of equal length: lists of names, and arrays of numbers."""
        columns = {field: getattr(self, field) for field in self._add_optional_fields(_COLUMNS)}
        if self.effect_interval is not None:
            columns["effect_low"], columns["effect_high"] = self.effect_interval.T
        return {
            field: list(column) if isinstance(column, tuple) else column.copy()
            for field, column in columns.items()
        }

    def to_pandas(self) -> "pd.DataFrame":
        """The columns of `to_dict` as a data frame."""
        import pandas as pd

        return pd.DataFrame(self.to_dict())

    def matrix(self, field: str = "effect") -> Array:
        """A field of a screen of all pairs as a symmetric array, with NaN on the diagonal."""
        if self.names is None:
            raise ValueError("matrix needs a screen of all pairs of columns or of groups")
        if field not in _NUMERIC_FIELDS:
            raise ValueError(f"field must be one of {', '.join(_NUMERIC_FIELDS)}, not {field!r}")
        square = np.full((len(self.names),) * 2, np.nan)
        upper = np.triu_indices(len(self.names), 1)
        square[upper] = square.T[upper] = getattr(self, field)
        return square

    def plot(
        self,
        ax: "Axes | None" = None,
        *,
        kind: Literal["ranking", "volcano", "matrix"] | None = None,
    ) -> "Axes":
        """Plot the corrected effects, and return the axes.

        They are ranked, or plotted against the adjusted p-values (a volcano plot), or for a screen
        of all pairs shown as a heat map, which is then the default.
        """
        from .._plotting import plot_heatmap, plot_ranked_effects, plot_volcano

        field = self._get_ranking_field()
        if kind == "matrix" or (kind is None and self.names is not None):
            return plot_heatmap(ax, self.matrix(field), self.names or (), field)
        if kind not in ("ranking", "volcano", None):
            raise ValueError(f"kind must be 'ranking', 'volcano' or 'matrix', not {kind!r}")
        pairs = (f"{a} / {b}" for a, b in zip(self.first, self.second, strict=True))
        names = self.first if len(set(self.second)) == 1 else tuple(pairs)
        plot_function = plot_volcano if kind == "volcano" else plot_ranked_effects
        return plot_function(
            ax, getattr(self, field), field, self.pvalue_adjusted, self.alpha, names
        )

    def _get_ranking_field(self) -> str:
        """Ball divergence has no corrected effect without resamples."""
        return "effect" if np.isnan(self.effect_corrected).all() else "effect_corrected"

    def _format_caption(self) -> str:
        significant_count = np.count_nonzero(self.pvalue_adjusted <= self.alpha)
        tested_count = np.count_nonzero(~np.isnan(self.pvalue))
        summary = f"{significant_count} of {tested_count} tests significant at {self.alpha:g}"
        if not tested_count:
            summary = f"{len(self)} statistics, none tested"
        elif tested_count < len(self):
            summary += f", {len(self) - tested_count} not tested"
        suffix = (
            f"; the strongest {MAX_DISPLAYED_ENTRIES}" if len(self) > MAX_DISPLAYED_ENTRIES else ""
        )
        return f"{self.test}: {summary}{suffix}"

    def _list_top_rows(self) -> list[list[object]]:
        significant = self.pvalue_adjusted <= self.alpha
        columns = [getattr(self, field) for field in self._add_optional_fields(_SUMMARY_FIELDS)]
        return [
            [column[k] if isinstance(column, tuple) else column[k].item() for column in columns]
            for k in np.lexsort((-getattr(self, self._get_ranking_field()), ~significant))[
                :MAX_DISPLAYED_ENTRIES
            ]
        ]

    def __repr__(self) -> str:
        header = self._add_optional_fields(_SUMMARY_FIELDS)
        return f"{self._format_caption()}\n{format_text_table(self._list_top_rows(), header)}"

    def _repr_html_(self) -> str:
        header = self._add_optional_fields(_SUMMARY_FIELDS)
        return format_html_table(self._format_caption(), self._list_top_rows(), header)
