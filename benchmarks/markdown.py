"""Markdown tables, printed a row at a time so that a long run shows its progress."""

from collections.abc import Sequence


class Table:
    """A table that prints nothing until it has a row, as filters may leave it empty."""

    def __init__(self, caption: str, *columns: str) -> None:
        self._header = f"\n{caption}\n\n{_format_row(columns)}\n{'|---' * len(columns)}|\n"

    def add_row(self, *cells: str) -> None:
        print(self._header + _format_row(cells), flush=True)
        self._header = ""


def _format_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def format_number(value: float) -> str:
    """Three significant digits, or a whole number where those would need an exponent."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)):
        if abs(seconds) >= size:
            return f"{format_number(seconds / size)} {unit}"
    return f"{format_number(seconds / 1e-12)} ps"


def format_ratio(ratio: float) -> str:
    return f"{format_number(ratio)}x"


def format_status(is_met: bool) -> str:
    return "yes" if is_met else "**no**"
