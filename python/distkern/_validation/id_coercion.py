"""Compares row ids by value: text is parsed as the other side's numbers or dates."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np

from .._types import Array
from .containers import read_container
from .factorization import factorize
from .keys import AWARE, NAIVE, get_key, get_time_tag
from .table import Column, Ids

_POSITION = re.compile(r"(column_)?(\d{1,18})(\.0*)?", re.ASCII)
_ZONED_TIME = re.compile(r"(.*\d:\d\d(?:\.\d+)?) ?(?:Z|UTC|([+-])(\d\d):?(\d\d)?)")


class IdIndex:
    """Row ids, evaluated lazily. A MultiIndex has several columns."""

    def __init__(self, ids: Ids) -> None:
        self.ids = ids
        self.size = len(ids.source)

    @cached_property
    def columns(self) -> list[Column]:
        return read_container(self.ids.source, self.ids.argument, split_tuples=True).get_columns()

    @cached_property
    def labels(self) -> list[Any]:
        return _zip_levels([_get_row_values(column, column.get_labels) for column in self.columns])

    @cached_property
    def positions(self) -> Array | None:
        """The ids as integers, if they are a permutation of 0..n-1 in any format."""
        if len(self.columns) != 1 or not self.size or self.columns[0].get_missing_mask().any():
            return None
        numbers = self.columns[0].values
        if not self.columns[0].is_numeric:
            if _parse_position(first := self.columns[0].get_labels(np.array([0]))[0]) < 0:
                return None
            numbers = np.array(list(map(_parse_position, self.labels)))
            # Some versions of Polars number the columns of a file from 1.
            numbers -= int(str(first).startswith("column_") and "column_0" not in self.labels)
        is_in_range = numbers.min() == 0 and numbers.max() == self.size - 1
        is_permutation = is_in_range and np.array_equal(np.sort(numbers), np.arange(self.size))
        return numbers.astype(np.int64) if is_permutation else None

    @cached_property
    def is_default(self) -> bool:
        return self.positions is not None and bool((np.diff(self.positions) == 1).all())

    @cached_property
    def levels(self) -> list[list[Any]]:
        """The keys of each column, with bytes decoded."""
        keys = [_get_row_values(column, column.get_keys) for column in self.columns]
        return [[k.decode(errors="replace") if type(k) is bytes else k for k in x] for x in keys]

    def get_keys(self, other: "IdIndex") -> list[Any]:
        """Returns one key for each row, to be compared with `other.get_keys(self)`."""
        if self.positions is not None and other.positions is not None:
            return list(self.positions.tolist())
        other = other if len(other.columns) == len(self.columns) else self
        return _zip_levels(list(map(_coerce_text, self.levels, other.levels, other.columns)))


def _zip_levels(levels: list[list[Any]]) -> list[Any]:
    return levels[0] if len(levels) == 1 else list(zip(*levels, strict=True))


def _get_row_values(column: Column, get_values: Callable[[Array], list[Any]]) -> list[Any]:
    codes, first_rows = factorize(column, "an index")
    return list(map([*get_values(first_rows), None].__getitem__, codes.tolist()))


def _coerce_text(keys: list[Any], other_keys: list[Any], other: Column) -> list[Any]:
    example = next((key for key in other_keys if not isinstance(key, str | None)), None)
    if example is None or not (texts := {k for k in keys if isinstance(k, str)} - {*other_keys}):
        return keys
    pairs = zip(_get_row_values(other, other.get_labels), other_keys, strict=True)
    if (tag := get_time_tag(example)) in (NAIVE, AWARE):
        # Text without a zone is a local time in the zone of `other`.
        times = [(at, key) for at, key in pairs if tag is AWARE and isinstance(at, datetime)]
        local = {get_key(at.replace(tzinfo=None)): key for at, key in times}
        parsed = {text: local.get(time := _parse_time(text), time) for text in texts}
    else:
        is_float32 = other.values.dtype == np.float32
        parsed = {str(np.float32(label) if is_float32 else label): key for label, key in pairs}
        for text in texts - parsed.keys():
            # pandas formats a column of whole days without their hours.
            whole_day = parsed.get(f"{text} 00:00:00", text)
            parsed[text] = _parse_number(text) if isinstance(example, Number) else whole_day
    return [parsed[key] if key in texts else key for key in keys]


def _parse_position(label: Any) -> int:
    match = _POSITION.fullmatch(label.decode("latin-1") if isinstance(label, bytes) else str(label))
    return int(match[2]) if match else -1


def _parse_number(text: str) -> Any:
    # Only Python reads "1_2" as 12.
    for cls in () if "_" in text else (int, float):
        with suppress(ValueError):
            return get_key(cls(text))
    return text


def _parse_time(text: str) -> Any:
    """Parses ISO 8601 only, since 01/02/2024 is ambiguous."""
    zoned = _ZONED_TIME.fullmatch(text)
    local = zoned[1] if zoned else re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text)
    with suppress(ValueError):
        if re.fullmatch(r"\d{4}(-\d\d){0,2}([ T][\d:.]+)?", local):
            if not zoned:
                return get_key(np.datetime64(local))
            minutes = (int(zoned[3] or 0) * 60 + int(zoned[4] or 0)) * (
                -1 if zoned[2] == "-" else 1
            )
            return AWARE, get_key(np.datetime64(local) - np.timedelta64(minutes, "m"))[1]
    return text
