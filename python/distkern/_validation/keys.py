"""Comparison keys: which scalars are missing, and which are equal."""

from collections.abc import Hashable, Sequence
from datetime import date, datetime, time, timedelta
from numbers import Complex, Number, Real
from typing import Any

import numpy as np

from .._types import Array

# Values of these types are never missing, and are their own keys.
_IDENTITY_TYPES = frozenset({str, bytes, int, bool})
# The key of a time is one of these tags and a count of attoseconds, NumPy's finest unit.
NAIVE, AWARE, DURATION = object(), object(), object()
_SECOND = 10**18
_UNITS = {"W": 604_800 * _SECOND, "D": 86_400 * _SECOND, "h": 3600 * _SECOND, "m": 60 * _SECOND}
_UNITS |= {unit: _SECOND // 1000**k for k, unit in enumerate(["s", "ms", "us", "ns", "ps", "fs"])}
_TYPE_NAMES = {NAIVE: "dates without a time zone", AWARE: "times with a zone", bool: "booleans"}
_TYPE_NAMES |= {DURATION: "durations", str: "text", bytes: "bytes", tuple: "tuples"}


def get_key(value: Any) -> Any:
    """Returns None for a missing value, and equal keys for equal values of any storage type."""
    if type(value) in _IDENTITY_TYPES:
        return value
    if isinstance(value, tuple):
        parts = tuple(map(get_key, value))
        return None if any(part is None for part in parts) else parts
    if hasattr(value, "as_py"):
        return get_key(value.as_py())
    # This is not True for NaN, NaT, pandas' NA and masked entries.
    is_equal = value == value
    if value is None or not (is_equal is True or is_equal is np.True_):
        return value if np.ndim(value) else None
    if isinstance(value, np.datetime64 | np.timedelta64):
        return get_time_keys(np.array([value]))[0]
    if isinstance(value, timedelta):
        return DURATION, _count_attoseconds(value)
    if isinstance(value, date):
        at = value if isinstance(value, datetime) else datetime.combine(value, time())
        count = _count_attoseconds(datetime.combine(at, at.time()) - datetime(1970, 1, 1))
        count += getattr(at, "nanosecond", 0) * _UNITS["ns"]
        offset = at.utcoffset()
        return (NAIVE, count) if offset is None else (AWARE, count - _count_attoseconds(offset))
    return value.item() if isinstance(value, np.generic) else value


def _count_attoseconds(duration: timedelta) -> int:
    nanoseconds = duration.microseconds * 1000 + getattr(duration, "nanoseconds", 0)
    return duration.days * _UNITS["D"] + duration.seconds * _SECOND + nanoseconds * _UNITS["ns"]


def get_keys(values: list[Any]) -> list[Any]:
    return values if _IDENTITY_TYPES.issuperset(map(type, values)) else list(map(get_key, values))


def get_time_keys(times: Array, is_aware: bool = False) -> list[Any]:
    """`times` is a datetime64 or timedelta64 array without NaT."""
    tag = DURATION if times.dtype.kind == "m" else AWARE if is_aware else NAIVE
    if np.datetime_data(times.dtype)[0] in ("Y", "M"):
        times = times.astype(f"{times.dtype.kind}8[s]")
    unit, count = np.datetime_data(times.dtype)
    step = _UNITS.get(unit, 1) * count
    return [(tag, ticks * step) for ticks in times.astype(np.int64).tolist()]


def get_time_tag(key: Any) -> object | None:
    is_time = type(key) is tuple and len(key) == 2 and key[0] in (NAIVE, AWARE, DURATION)
    return key[0] if is_time else None


def get_type_name(key: Any) -> str:
    name = _TYPE_NAMES.get(get_time_tag(key) or type(key))
    return name or (
        "text" if isinstance(key, str) else "numbers" if is_real(type(key)) else "objects"
    )


def find_label(label: Any, labels: Sequence[Hashable]) -> int | None:
    """Returns the index of the entry of `labels` that has the same key as `label`."""
    key = get_key(label)
    if key is None or not isinstance(key, Hashable):
        return None
    return next((index for index, other in enumerate(labels) if get_key(other) == key), None)


def is_real(cls: type) -> bool:
    # Decimal is a Number, but neither Real nor Complex.
    is_decimal = issubclass(cls, Number) and not issubclass(cls, Complex)
    return (issubclass(cls, Real | np.bool_) or is_decimal) and cls is not np.timedelta64
