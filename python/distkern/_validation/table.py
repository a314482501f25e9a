"""The representation to which every container is converted."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from .._types import Array
from .keys import get_keys, get_time_keys, is_real

# An argument name, and the dimension names of an xarray object in that argument.
Dimensions: TypeAlias = tuple[str, tuple[Hashable, ...]]


class Column(NamedTuple):
    values: Array
    # The container's null mask. `values` is arbitrary where it is set.
    nulls: Array | None = None
    # If `values` holds codes: the column that they index.
    levels: Column | None = None
    # Whether times have a zone, in which case `values` is in UTC.
    is_aware: bool = False
    # Returns rows as the container's scalars, where NumPy's would differ.
    get_objects: Callable[[Array], list[Any]] | None = None
    is_categorical: bool = False
    unit: str | None = None

    @property
    def is_numeric(self) -> bool:
        return self.levels is None and self.values.dtype.kind in "iuf"

    @property
    def kind(self) -> Literal["integer", "float", "label"]:
        """Booleans, categoricals, text and times are labels. Decimals are floats."""
        if self.is_numeric:
            return "float" if self.values.dtype.kind == "f" else "integer"
        if self.values.dtype != object or isinstance(next(iter(self.values), None), str):
            return "label"
        types = set(map(type, get_keys(self.values.tolist()))) - {type(None)}
        if bool in types or not all(map(is_real, types)):
            return "label"
        return "integer" if types == {int} else "float"

    def get_missing_mask(self) -> Array:
        """Marks nulls, NaN and NaT. Missing objects and levels show only in their keys."""
        mask = np.zeros(len(self.values), bool) if self.nulls is None else self.nulls
        return mask | np.isnan(self.values) if self.values.dtype.kind in "fcmM" else mask

    def get_labels(self, rows: Array) -> list[Any]:
        """Returns the values of non-null `rows` as the caller would write them."""
        if self.levels is not None:
            return self.levels.get_labels(self.values[rows])
        if self.get_objects is not None:
            return self.get_objects(rows)
        values = self.values[rows]
        # `tolist` would convert nanosecond times to integers.
        return list(values if values.dtype.kind in "mM" else values.tolist())

    def get_keys(self, rows: Array) -> list[Any]:
        """Returns the comparison keys of non-null `rows`."""
        if self.levels is not None:
            return self.levels.get_keys(self.values[rows])
        if self.values.dtype.kind in "mM":
            return get_time_keys(self.values[rows], self.is_aware)
        return get_keys(self.values[rows].tolist())

    def take_rows(self, rows: Array, nulls: Array) -> Column:
        """Where `nulls` is set, `rows` is arbitrary and the result is null."""
        if nulls.all():
            return Column(np.zeros(len(rows)), nulls)
        rows = np.where(nulls, 0, rows)
        nulls = nulls | self.get_missing_mask()[rows]
        if self.values.dtype == object:
            objects = np.where(nulls, np.array(None), self.values[rows])
            return self._replace(values=objects, nulls=nulls)
        if self.is_numeric:
            return Column(self.values[rows], nulls)
        return Column(rows, nulls, self, is_categorical=self.is_categorical)


class Ids(NamedTuple):
    # Any container of row ids.
    source: Any
    argument: str
    is_matrix: bool = False


class Table(NamedTuple):
    name: str
    row_count: int
    content: Array | list[Column]
    names: Sequence[Hashable] | None = None
    ids: Sequence[Ids] = ()
    # A container of the column names, which are ids in a precomputed matrix.
    column_ids: Any = None
    is_1d: bool = False
    is_sparse: bool = False
    # If `content` is the float copy of columns of several dtypes: returns the original columns.
    get_typed_columns: Callable[[], list[Column]] | None = None
    # In that case, the item size of each floating-point column, and 8 for the others.
    float_sizes: Sequence[int] | None = None
    dimensions: Sequence[Dimensions] = ()

    @property
    def column_count(self) -> int:
        return len(self.content) if isinstance(self.content, list) else self.content.shape[1]

    def get_column_name(self, index: int) -> Hashable:
        return index if self.names is None else self.names[index]

    def get_columns(self) -> list[Column]:
        if isinstance(self.content, list):
            return self.content
        if self.get_typed_columns:
            return self.get_typed_columns()
        return list(map(Column, self.content.T))


def wrap_column(name: str, column: Column) -> Table:
    return Table(name, len(column.values), [column], is_1d=True)


def join_tables(name: str, parts: Sequence[Table], names: Sequence[Hashable] | None) -> Table:
    """Concatenates columns. Each part has one of `names`, and a nested one has several columns."""
    row_count = parts[0].row_count if parts else 0
    for index, part in enumerate(parts):
        if part.row_count != row_count:
            raise ValueError(
                f"{name} is not a rectangular table: its column {index} has {part.row_count} rows "
                f"but its column 0 has {row_count}"
            )
    if names is not None:
        names = [inner for pair in zip(names, parts, strict=True) for inner in _expand_name(*pair)]
    columns = [column for part in parts for column in part.get_columns()]
    ids = [ids for part in parts for ids in part.ids]
    dimensions = [entry for part in parts for entry in part.dimensions]
    return Table(name, row_count, columns, names, ids, names, dimensions=dimensions)


def _expand_name(name: Hashable, part: Table) -> list[Hashable]:
    return (
        [name] if part.is_1d else [f"{name}[{k}]" for k in part.names or range(part.column_count)]
    )
