"""Checks that paired inputs which both have row ids have equal ids, in the same order.

Default ids (0..n-1) identify no row, so they pair with any ids but a permutation of themselves.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import permutations

import numpy as np

from .factorization import factorize
from .id_coercion import IdIndex
from .table import Dimensions, Ids, Table

_ALL_SAMPLES = "the concatenated samples"


def merge_ids(known: Sequence[Ids], new: Sequence[Ids]) -> list[Ids]:
    """Checks `new` against `known`, and returns the distinct ids of both."""
    distinct = list(known)
    for ids in new:
        if not any(_is_identical(ids, other) for other in distinct):
            index = IdIndex(ids)
            if not any(_check_paired(IdIndex(other), index) for other in distinct):
                distinct.append(ids)
    return distinct


def _is_identical(first: Ids, second: Ids) -> bool:
    """The fast path, for two pandas indexes of one dtype."""
    a, b = first.source, second.source
    is_pandas = hasattr(a, "nlevels") and type(a) is type(b)
    return a is b or (is_pandas and a.dtype == b.dtype and a.equals(b))


def _check_paired(first: IdIndex, second: IdIndex, hint: str = "") -> bool:
    """Raises if the ids conflict. Returns whether they are equal, rather than incomparable."""
    if first.is_default or second.is_default:
        # The extension reports unequal lengths.
        if first.size != second.size or first.positions is None or second.positions is None:
            return False
        if first.is_default and second.is_default:
            return True
    first_keys, second_keys = first.get_keys(second), second.get_keys(first)
    if first_keys == second_keys:
        return True
    a, b = first.ids.argument, second.ids.argument
    subject, mismatch = f"{a} and {b}", f"{first.size} rows and {second.size} rows"
    for row, (x, y) in enumerate(zip(first_keys, second_keys, strict=False)):
        if x != y:
            mismatch = f"at row {row}, {first.labels[row]!r:.80} and {second.labels[row]!r:.80}"
            break
    keys = {ids.argument: "ids, ids" if ids.is_matrix else "ids" for ids in (first.ids, second.ids)}
    code = f"ids = {a}.index.intersection({b}.{'columns' if a == b else 'index'})"
    code += "".join(f"; {name} = {name}.loc[{key}]" for name, key in keys.items())
    if a == _ALL_SAMPLES:
        code = f"{b} = {b}.loc[pandas.concat(samples).index]"
    elif a == b:
        subject = f"the {'rows and ' if first.ids.is_matrix else ''}columns of {a}"
        code = code if first.ids.is_matrix else f"{a} = pandas.concat({a}, axis=1)"
    is_unique = len(set(first_keys)) == first.size and len(set(second_keys)) == second.size
    if not hint and is_unique and set(first_keys) & set(second_keys):
        hint = f" To align pandas objects by id, with ids of one type, use `{code}`."
    if first.size == second.size and (a != b or first.ids.is_matrix):
        hint += (
            " If the rows already correspond, as with lags or predictions, pair them by position: "
            f"pass an array without an index, as with `{b} = {b}.to_numpy()`."
        )
    raise ValueError(f"{subject} have different ids: {mismatch}.{hint}")


def check_concatenated_ids(
    samples: Sequence[tuple[int, Sequence[Ids]]], ids: Sequence[Ids]
) -> None:
    """Checks the `ids` of labels that cover separate samples, one after another."""
    for index in map(IdIndex, ids):
        if all(sample_ids for _, sample_ids in samples):
            pooled = _concatenate_ids([sample_ids[0] for _, sample_ids in samples])
            if _is_identical(pooled.ids, index.ids):
                continue
            has_default = pooled.is_default or index.is_default
            if has_default or Counter(pooled.get_keys(index)) == Counter(index.get_keys(pooled)):
                _check_paired(pooled, index)
                continue
        start = 0
        for size, sample_ids in () if index.is_default else samples:
            part = IdIndex(index.ids._replace(source=index.ids.source[start : start + size]))
            hint = f" That sample starts at row {start} of {index.ids.argument}."
            for sample in map(IdIndex, sample_ids):
                _check_paired(sample, part, hint)
            start += size


def _concatenate_ids(parts: Sequence[Ids]) -> IdIndex:
    first, *others = sources = [ids.source for ids in parts]
    if all(getattr(x, "nlevels", 0) == 1 and x.dtype == first.dtype for x in sources):
        return IdIndex(Ids(first.append(others), _ALL_SAMPLES))
    return IdIndex(Ids([label for ids in parts for label in IdIndex(ids).labels], _ALL_SAMPLES))


def check_orientation(dimensions: Sequence[Dimensions]) -> None:
    """Rejects xarray objects if the row dimension of one is the column dimension of another."""
    for (name, dims), (other_name, other_dims) in permutations(dict.fromkeys(dimensions), 2):
        if dims[0] != other_dims[0] and other_dims[0] in dims:
            raise ValueError(
                f"{name} has dimensions {dims} but {other_name} has {other_dims}. Observations "
                f"must come first in both: use `{name} = {name}.transpose({other_dims[0]!r}, ...)`"
            )


def check_saved_index(table: Table) -> None:
    """Row numbers that are read as data would make any two tables dependent."""
    if table.names is None or table.column_count < 2 or table.row_count < 2:
        return
    if "__index_level_0__" in set(table.names):
        raise ValueError(
            f"{table.name} has a column named '__index_level_0__', which holds the row ids of a "
            "saved pandas frame; drop it or make it the index"
        )
    # CSV readers give these names to a first column without a header.
    if isinstance(header := table.names[0], str) and header in ("Unnamed: 0", ""):
        first = table.get_columns()[0]
        if first.kind != "float" and len(factorize(first, table.name)[1]) == table.row_count:
            raise ValueError(
                f"{table.name} starts with a column named {header!r}, which looks like row ids "
                "from a CSV file; drop it or read it with index_col=0. If it is data, rename it"
            )


def read_matrix_ids(table: Table) -> Table:
    """Checks a precomputed matrix. Both of its dimensions are observations, and may have ids."""
    name = table.name
    if table.is_sparse:
        raise TypeError(
            f"{name} is sparse, and a precomputed matrix must be dense: its implicit entries would "
            "count as zeros. Pass the rows themselves, or a matrix with every entry"
        )
    for index in map(IdIndex, table.ids if table.is_1d else ()):
        first, *others = index.columns
        is_sorted = not others and first.is_numeric and np.all(first.values[1:] > first.values[:-1])
        if not (index.is_default or is_sorted):
            raise ValueError(
                f"{name} is a series indexed by pairs, which need not be in the order of scipy's "
                f"pdist; pass the square matrix or, if they are in that order, `{name}.to_numpy()`"
            )
    axes = [*table.ids, *([] if table.column_ids is None else [Ids(table.column_ids, name)])]
    # The extension reports a shape that is neither square nor condensed.
    axes = axes if table.row_count == table.column_count and not table.is_1d else []
    ids = merge_ids([], [ids._replace(is_matrix=True) for ids in axes])
    return table._replace(ids=ids, dimensions=())
