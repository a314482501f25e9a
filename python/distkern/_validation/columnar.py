"""What the Polars and Arrow readers share."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._types import Array
from .table import Column, Table

# Up to this many rows of text, factorizing Python strings is faster than a Polars or Arrow query.
MAX_OBJECT_ROWS = 2_000
# The column name under which pandas stores an unnamed index in Arrow or Parquet.
_STORED_INDEX = re.compile(r"__index_level_\d+__")


def find_index_columns(names: list[str], declared: Sequence[Any] = ()) -> list[str]:
    """Returns the columns that store a pandas index. `declared` is from Arrow metadata."""
    found = [n for n in declared if n in names] or list(filter(_STORED_INDEX.fullmatch, names))
    return found if len(found) < len(names) else []


def create_time_column(times: Array, zone: Any, get_objects: Callable[[Array], Any]) -> Column:
    """Labels come from `get_objects`, unless Python's datetime types would lose nanoseconds."""
    is_lossy = "[ns]" in times.dtype.name and (times[~np.isnat(times)].view("i8") % 1000).any()
    return Column(times, None, None, zone is not None, None if is_lossy else get_objects)


def split_vectors(entries: Table, lengths: Array, nulls: Array) -> Table:
    """Converts a column of lists to columns. `entries` and `lengths` cover the non-null lists."""
    name = entries.name
    width = int(lengths[0]) if len(lengths) else 1
    if (lengths != width).any():
        raise ValueError(f"{name} is not a rectangular table: its lists differ in length")
    if not entries.is_1d:
        raise ValueError(f"{name} must have one or two dimensions, but its lists are nested")
    column = entries.get_columns()[0]
    count = len(nulls)
    if column.is_numeric and column.nulls is None and not nulls.any():
        return Table(name, count, column.values[: count * width].reshape(count, width))
    starts = (np.cumsum(~nulls) - 1) * width
    return Table(name, count, [column.take_rows(starts + k, nulls) for k in range(width)])
