"""Makes separate samples comparable: orientation, column order, units and precision."""

import re
from collections.abc import Sequence
from itertools import combinations
from typing import Any, TypeAlias

import numpy as np

from .encoding import convert_to_floats
from .keys import get_key
from .label_checks import normalize_label
from .row_ids import check_orientation
from .table import Column, Table

_Names: TypeAlias = tuple[Any, ...]


def align_samples(tables: list[Table]) -> list[Table]:
    check_orientation([entry for table in tables for entry in table.dimensions])
    first, *others = tables = _match_columns(tables)
    for table in others:
        if table.column_count != first.column_count and table.row_count == first.row_count > 1:
            raise ValueError(
                f"{table.name} has {table.column_count} columns but {first.name} has "
                f"{first.column_count}. If the observations are the columns, pass the transpose "
                "of each sample: `samples = [sample.T for sample in samples]`"
            )
    units: dict[int, tuple[str, str]] = {}
    for table in tables:
        for k, column in enumerate(table.content if isinstance(table.content, list) else ()):
            if column.unit and units.setdefault(k, (column.unit, table.name))[0] != column.unit:
                raise ValueError(
                    f"column {table.get_column_name(k)!r} is in {' in '.join(units[k])}, but in "
                    f"{column.unit} in {table.name}; convert it with `.to({units[k][0]!r})`"
                )
    return tables


def _match_columns(tables: list[Table]) -> list[Table]:
    """Puts all samples that have the same column names in one order."""
    orders = {t.name: _get_name_keys(t.names) for t in tables if t.names and not t.is_1d}
    if len(set(orders.values())) < 2:
        return tables
    name_sets: dict[Any, list[_Names]] = {}
    for order in dict.fromkeys(orders.values()):
        is_unique = len(set(order)) == len(order)
        name_sets.setdefault(frozenset(order) if is_unique else order, []).append(order)
    chosen: dict[_Names, _Names] = {}
    for candidates in name_sets.values():
        # Samples with other names are matched by position, so their order must not matter.
        others = [order for order in set(orders.values()) if order not in candidates]
        costs = {c: (sum(_has_conflict(c, o) for o in others), repr(c)) for c in candidates}
        best = min(costs, key=costs.__getitem__) if others else candidates[0]
        chosen |= dict.fromkeys(candidates, best)
    owners = {chosen[order]: name for name, order in reversed(orders.items())}
    for (first, a), (second, b) in combinations(reversed(owners.items()), 2):
        if _has_conflict(first, second) or _has_spelling_conflict(first, second):
            start = max(_count_common_prefix([first, second]) - 3, 0)
            raise ValueError(
                f"{a} and {b} share column names, or spellings of them, at different positions: "
                f"{list(first[start:])!r:.200} and {list(second[start:])!r:.200}, from column "
                f"{start}. Give both the same names, or match by position with `.to_numpy()`"
            )
    return [_reorder_columns(t, o, chosen[o]) if (o := orders.get(t.name)) else t for t in tables]


def _get_name_keys(names: Sequence[Any]) -> _Names:
    # CSV, Arrow and Polars store names as text.
    return tuple(str(key) if isinstance(key, int | float) else key for key in map(get_key, names))


def _has_conflict(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether a name that both have is at the position of another name."""
    shared = set(first) & set(second)
    return any(a != b and (a in shared or b in shared) for a, b in zip(first, second, strict=False))


def _has_spelling_conflict(first: _Names, second: _Names) -> bool:
    """Whether names conflict when case, separators, or a common prefix and suffix are ignored."""
    names = [[re.sub("[ _.-]", "", str(normalize_label(n))) for n in o] for o in (first, second)]
    a, b = map(_remove_affixes, names)
    return _has_conflict(*names) or (a != b and sorted(a) == sorted(b))


def _remove_affixes(names: list[str]) -> list[str]:
    start = _count_common_prefix(names)
    end = _count_common_prefix([name[::-1] for name in names])
    return [name[start : len(name) - end] for name in names]


def _count_common_prefix(sequences: Sequence[Sequence[Any]]) -> int:
    return next(
        (k for k, items in enumerate(zip(*sequences, strict=False)) if len({*items}) > 1), 0
    )


def _reorder_columns(table: Table, current: _Names, expected: _Names) -> Table:
    if current == expected:
        return table
    order = list(map({name: k for k, name in enumerate(current)}.__getitem__, expected))
    content = table.content
    return table._replace(
        content=[content[k] for k in order] if isinstance(content, list) else content[:, order],
        names=list(map(table.get_column_name, order)),
        float_sizes=table.float_sizes and [table.float_sizes[k] for k in order],
        get_typed_columns=None,
    )


def get_float_sizes(table: Table) -> list[int]:
    """Returns the item size of each float column, 16 for decimals, and 8 for the others."""
    if table.float_sizes is not None:
        return list(table.float_sizes)
    if isinstance(table.content, list):
        return [_get_float_size(column.levels or column) for column in table.content]
    return [_get_float_size(Column(table.content))] * table.column_count


def _get_float_size(column: Column) -> int:
    kind = column.values.dtype.kind
    return column.values.itemsize if kind == "f" else 16 if column.kind == "float" else 8


def reduce_precision(tables: list[Table]) -> list[Table]:
    """Rounds each column to its lowest precision in any sample, unless that loses information.

    Otherwise 0.1 and float32(0.1) would differ, which reveals the sample of every tied row.
    """
    sizes = list(map(get_float_sizes, tables))
    if sizes.count(sizes[0]) == len(sizes) or len(set(map(len, sizes))) > 1:
        return tables
    samples = [list(table.get_columns()) for table in tables]
    for k, min_size in enumerate(map(min, *sizes)):
        finer = [s for s in range(len(tables)) if sizes[s][k] > min_size]
        rounded = {s: _round_column(samples[s][k], tables[s], k, min_size) for s in finer}
        for s, column in rounded.items() if all(rounded.values()) else ():
            samples[s][k] = column or samples[s][k]
    return [table._replace(content=columns) for table, columns in zip(tables, samples, strict=True)]


def _round_column(column: Column, table: Table, index: int, size: int) -> Column | None:
    """Returns None if rounding would overflow, or merge distinct values."""
    if column.levels is not None:
        levels = _round_column(column.levels, table, index, size)
        return levels and column._replace(levels=levels)
    if column.kind == "label":
        return column
    values = convert_to_floats(column, table, index)
    with np.errstate(all="ignore"):
        rounded = values.astype(f"f{size}")
    finite = np.isfinite(values)
    distinct = np.unique(rounded[finite])
    is_lossy = np.isinf(distinct).any() or len(distinct) < len(np.unique(column.values[finite]))
    return None if is_lossy else column._replace(values=rounded)
