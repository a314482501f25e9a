"""Matplotlib plots of results. Imported on first use."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ._types import Array, Measure
from ._validation import ArgumentReader

try:
    from matplotlib import pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("plots need matplotlib, which distkern's 'plot' extra installs") from error

_MAX_TICKS = 40
_MAX_ANNOTATIONS = 5


def _get_or_create_axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _escape_label(label: Hashable) -> str:
    """Escapes dollar signs, so that Matplotlib does not parse `label` as mathtext."""
    return str(label).replace("$", r"\$")


def plot_null_distribution(
    ax: Axes | None, null_statistics: Array, statistic: float, pvalue: float
) -> Axes:
    if not len(null_statistics):
        raise ValueError("there is no null distribution to plot: this calibration has no resamples")
    if not (np.isfinite(null_statistics).all() and np.isfinite(statistic)):
        raise ValueError("the statistic does not fit in float64; rescale the data to plot it")
    ax = _get_or_create_axes(ax)
    low = float(null_statistics.min())
    high = float(null_statistics.max())
    # Bars stay visible when all null statistics are equal, or far from the observed one.
    span = max(high, statistic) - min(low, statistic)
    width = max((high - low) / 40, span / 200, abs(high) * 1e-9) or 1.0
    edges = low + width * (np.arange(int((high - low) / width) + 3) - 0.5)
    ax.hist(null_statistics, edges.tolist(), color="0.65", label="under the null")
    ax.axvline(statistic, color="C3", label=f"observed, p = {pvalue:.3g}")
    ax.set(xlabel="statistic", ylabel="resamples")
    ax.legend()
    return ax


def plot_lags(
    ax: Axes | None, by_lag: Array, best_lag: int, null_statistics: Array, pvalue: float
) -> Axes:
    if not np.isfinite(by_lag).all():
        raise ValueError("the statistic does not fit in float64; rescale the data to plot it")
    ax = _get_or_create_axes(ax)
    max_lag = len(by_lag) // 2
    ax.plot(np.arange(-max_lag, max_lag + 1), by_lag, ".-", color="0.35")
    label = f"largest, at lag {best_lag}" + (f", p = {pvalue:.3g}" if len(null_statistics) else "")
    ax.plot(best_lag, by_lag[best_lag + max_lag], "o", color="C3", label=label)
    # p is at most 0.05 if fewer than `rank` resamples are at least as large as the statistic.
    if rank := (len(null_statistics) + 1) // 20:
        ax.axhline(
            np.sort(null_statistics)[-rank], color="C0", linestyle="--", label="p ≤ 0.05 above this"
        )
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="lag k, which pairs x[t] with y[t + k]", ylabel="statistic")
    ax.legend()
    return ax


def plot_heatmap(ax: Axes | None, matrix: Array, labels: Sequence[Hashable], title: str) -> Axes:
    ax = _get_or_create_axes(ax)
    ax.figure.colorbar(ax.imshow(matrix, interpolation="nearest"), ax=ax, label=title)
    ticks = range(0, len(labels), -(-len(labels) // _MAX_TICKS))
    names = [_escape_label(labels[tick]) for tick in ticks]
    ax.set_xticks(ticks, names, rotation=90)
    ax.set_yticks(ticks, names)
    return ax


def _scatter_by_significance(
    ax: Axes, x: Array, y: Array, is_significant: Array, alpha: float
) -> None:
    ax.scatter(x[~is_significant], y[~is_significant], s=14, c="0.6", label="rest")
    ax.scatter(x[is_significant], y[is_significant], s=14, c="C3", label=f"adjusted p ≤ {alpha:g}")


def plot_ranked_effects(
    ax: Axes | None,
    effect: Array,
    title: str,
    adjusted_pvalues: Array,
    alpha: float,
    names: Sequence[Hashable],
) -> Axes:
    ax = _get_or_create_axes(ax)
    order = np.argsort(-effect, kind="stable")
    rank = np.arange(1, len(order) + 1)
    _scatter_by_significance(ax, rank, effect[order], adjusted_pvalues[order] <= alpha, alpha)
    if len(order) <= _MAX_TICKS:
        labels = [_escape_label(names[test_index]) for test_index in order]
        ax.set_xticks(rank, labels, rotation=90)
    else:
        top_names = ", ".join(
            _escape_label(names[test_index]) for test_index in order[:_MAX_ANNOTATIONS]
        )
        ax.set_xlabel(f"rank, led by {top_names}", wrap=True)
    ax.set_ylabel(title)
    ax.legend()
    return ax


def plot_volcano(
    ax: Axes | None,
    effect: Array,
    title: str,
    adjusted_pvalues: Array,
    alpha: float,
    names: Sequence[Hashable],
) -> Axes:
    if np.isnan(adjusted_pvalues).all():
        raise ValueError("a volcano plot needs p-values, and this screen has none")
    ax = _get_or_create_axes(ax)
    height = -np.log10(adjusted_pvalues)
    is_significant = adjusted_pvalues <= alpha
    _scatter_by_significance(ax, effect, height, is_significant, alpha)
    ax.axhline(-np.log10(alpha), color="0.3", linewidth=0.8, linestyle=":")
    top_indices = [k for k in np.argsort(-effect, kind="stable") if is_significant[k]][
        :_MAX_ANNOTATIONS
    ]
    # The largest effects often share the minimum p-value, so their labels are stacked above it.
    ax.set_ylim(top=1.5 * max(np.nanmax(height), -np.log10(alpha)))
    for position, test_index in enumerate(top_indices):
        ax.annotate(
            _escape_label(names[test_index]),
            (effect[test_index], height[test_index]),
            (effect[test_index], 0.96 - 0.055 * position),
            textcoords=("data", "axes fraction"),
            ha="right",
            fontsize="small",
            arrowprops={"arrowstyle": "-", "color": "0.7", "linewidth": 0.6, "relpos": (1, 0)},
        )
    ax.set(xlabel=title, ylabel="-log10 of the adjusted p-value")
    ax.legend(loc="lower right")
    return ax


def plot_witness(ax: Axes | None, values: Array, groups: Sequence[Hashable], over: Any) -> Axes:
    columns, names = ArgumentReader().read_named_block(over, "over", Measure())
    if columns.shape not in ((len(values), 1), (len(values), 2)):
        raise ValueError(
            f"over must have one or two columns of {len(values)} rows, not shape {columns.shape}"
        )
    ax = _get_or_create_axes(ax)
    names = names or [getattr(over, "name", None) or f"column {k}" for k in range(columns.shape[1])]
    title = (
        f"witness: above 0 like {_escape_label(groups[0])}, below like {_escape_label(groups[1])}"
    )
    color_limit = float(np.nanmax(abs(values), initial=0.0)) or 1.0
    style: dict[str, Any] = {"s": 16, "cmap": "coolwarm", "vmin": -color_limit, "vmax": color_limit}
    ax.set_xlabel(_escape_label(names[0]))
    if columns.shape[1] == 1:
        ax.axhline(0, color="0.3", linewidth=0.8, linestyle=":")
        ax.scatter(columns[:, 0], values, c=values, **style)
        ax.set_ylabel(title)
    else:
        order = np.argsort(abs(values))
        points = ax.scatter(columns[order, 0], columns[order, 1], c=values[order], **style)
        ax.figure.colorbar(points, ax=ax, label=title)
        ax.set_ylabel(_escape_label(names[1]))
    return ax
