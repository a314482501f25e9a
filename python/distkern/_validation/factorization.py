"""Converts columns to integer codes: in order of first appearance, and -1 for a missing label."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._types import Array
from .keys import get_keys
from .label_checks import check_grouping
from .table import Column


def factorize_rows(columns: Sequence[Column], name: str) -> tuple[Array, Array]:
    """Checks columns of labels, and factorizes their combinations."""
    result = None
    for column in columns:
        codes, first_rows = factorize(column, name)
        if not column.is_categorical and (column.levels or column).values.dtype.kind in "fOSU":
            check_grouping(column.get_keys(first_rows), int(np.count_nonzero(codes >= 0)), name)
        if result is not None:
            combined = Column(result[0] * len(first_rows) + codes, (result[0] < 0) | (codes < 0))
            codes, first_rows = factorize(combined, name)
        result = codes, first_rows
    if result is None:
        raise ValueError(f"{name} has no columns")
    return result


def factorize(column: Column, name: str) -> tuple[Array, Array]:
    """Returns the codes, and the first row with each code."""
    values = column.values
    if values.dtype == object:
        codes, count = _factorize_objects(values.tolist(), name)
        return codes, np.maximum.accumulate(codes).searchsorted(np.arange(count))
    row_count = len(values)
    present = np.flatnonzero(~column.get_missing_mask())
    classes = np.full(row_count, -1)
    if len(present):
        values = values if len(present) == row_count else values[present]
        levels = column.levels
        classes[present] = factorize(levels, name)[0][values] if levels else _rank_values(values)
    # The last entry receives the missing rows.
    first_rows = np.full(classes.max(initial=-1) + 2, row_count)
    np.minimum.at(first_rows, classes, np.arange(row_count))
    codes = np.full(len(first_rows), -1, np.int64)
    first_rows = np.sort(first_rows[:-1][first_rows[:-1] < row_count])
    codes[classes[first_rows]] = np.arange(len(first_rows))
    return codes[classes], first_rows


def _rank_values(values: Array) -> Any:
    """Returns small non-negative integers that are equal where `values` are."""
    if values.dtype.kind in "mMb":
        values = values.astype(np.int64)
    if values.dtype.kind in "iu" and int(values.max()) - int(values.min()) <= len(values):
        wide = values.astype(np.int64)
        return wide - wide[values.argmin()]
    return np.searchsorted(np.unique(values), values)


def _factorize_objects(values: list[Any], name: str) -> tuple[Array, int]:
    try:
        codes = dict.fromkeys(values, 0)
    except TypeError:
        # A masked entry is unhashable, but its key is not.
        values = get_keys(values)
        try:
            codes = dict.fromkeys(values, 0)
        except TypeError as error:
            raise TypeError(f"{name} must hold hashable labels: {error}") from None
    key_codes: dict[Any, int] = {None: -1}
    for value, key in zip(list(codes), get_keys(list(codes)), strict=True):
        codes[value] = key_codes.setdefault(key, len(key_codes) - 1)
    return np.fromiter(map(codes.__getitem__, values), np.int64, len(values)), len(key_codes) - 1
