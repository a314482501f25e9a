"""The chart of speed-ups over the peers."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.markdown import format_ratio


class Bar(NamedTuple):
    label: str
    ratio: float


def save_chart(bars: Sequence[Bar], title: str, path: Path) -> None:
    # Only a chart needs matplotlib.
    from matplotlib.figure import Figure

    labels, ratios = zip(*bars, strict=True)
    rows = range(len(bars))
    figure = Figure(figsize=(10, 1.2 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    # Bars grow from parity, the only meaningful origin on a log axis.
    axes.barh(rows, [ratio - 1 for ratio in ratios], left=1, height=0.65, color="#6fa3d2")
    for row, bar in enumerate(bars):
        axes.text(1.08 * bar.ratio, row, format_ratio(bar.ratio), va="center")
    axes.set_xscale("log")
    axes.set_xlim(min(1, 0.8 * min(ratios)), 3 * max(ratios))
    axes.set_ylim(len(bars) - 0.4, -0.6)
    axes.set_yticks(rows, labels)
    axes.xaxis.set_major_formatter(lambda ratio, _: format_ratio(ratio))
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.tick_params(axis="y", length=0)
    axes.set_xlabel("Peer's time over distkern's")
    axes.grid(axis="x", color="#e3e3e3")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(path, format="png", dpi=130)
