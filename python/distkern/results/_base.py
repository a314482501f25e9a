"""The base class of all results, and their text and HTML formatting."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np


class ImmutableRecord:
    """Keeps the arrays of a frozen dataclass read-only, also after unpickling."""

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.setflags(write=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()


# Longer sequences and tables are truncated to this many entries.
MAX_DISPLAYED_ENTRIES = 10


def format_value(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, tuple):
        entries = list(map(format_value, value[:MAX_DISPLAYED_ENTRIES]))
        entries += ["..."] * (len(value) > MAX_DISPLAYED_ENTRIES)
        return f"({', '.join(entries)}{',' * (len(value) == 1)})"
    text = repr(value)
    return text if len(text) <= 40 else text[:37] + "..."


def format_html_table(
    caption: str, rows: Iterable[Sequence[object]], header: Sequence[str] = ()
) -> str:
    from html import escape

    def format_row(tag: str, cells: Sequence[object]) -> str:
        texts = (cell if isinstance(cell, str) else format_value(cell) for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"

    head = f"<thead>{format_row('th', header)}</thead>" if header else ""
    body = "".join(format_row("td", row) for row in rows)
    return f"<table><caption>{escape(caption)}</caption>{head}<tbody>{body}</tbody></table>"


def format_text_table(rows: Iterable[Sequence[object]], header: Sequence[str]) -> str:
    lines = [header, *([format_value(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)
