"""Rejects columns that would be misread as labels. `labels` are a column's distinct keys."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

from .keys import get_type_name, is_real

# More distinct values than this may be a measurement, if they average fewer rows than below.
_MAX_DOSE_COUNT = 10
_MIN_MEAN_SIZES = {"groups": 3, "strata": 2}
_CAST_HINT = 'a categorical dtype, as with `.astype("category")`'
_ZERO_WIDTH = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))
# Digits with any separators, between signs or symbols. Ranges and bounds, as in "<18", are labels.
_SYMBOLS = r"[^\w#<>≤≥=\[\]]*"
_DIGITS = r"(?:\d+(?:,\d\d)*(?:[.,'\u2019\s]\d{3})*(?:[.,]\d+)?|[.,]\d+)(?:[eE][-+]?\d+)?"
_NUMERAL = rf"(?:[A-Z]{{1,2}}\$)?{_SYMBOLS}{_DIGITS}{_SYMBOLS}(?<!\+)"
# A numeral before a unit, or a decimal after a currency code.
_QUANTITY = rf"{_SYMBOLS}{_DIGITS}\W*([^\W\d].*)|([A-Z]{{3}} )(?=.*[.,]){_DIGITS}"
# The result of casting a whole number to text.
_INTEGER = r"(?a)[-+]?\d+(?:\.0)?"
# What accompanies small integers in a set of labels, such as chromosome "X" or "3+" children.
_WORD = r"(?i)(?!(?:na|nan|nd|none|null|missing|unknown)$)[^\W\d_]+|\d+\+"
_MAX_NUMBERED_LABEL = 50


def check_grouping(labels: Sequence[Any], row_count: int, name: str) -> None:
    """Checks one column of `groups`, `strata` or `clusters`."""
    types = set(map(type, labels))
    if types == {str} and (text := "".join(labels)).isascii() and text.isalnum():
        # The fast path: such labels can differ only in case.
        if len(set(map(str.lower, labels))) < len(labels):
            check_spelling(labels, name)
    elif str in types or bytes in types:
        check_spelling(labels, name)
    elif types == {tuple}:
        for part in zip(*labels, strict=False):
            check_grouping(list(dict.fromkeys(part)), row_count, name)
    elif len(labels) > _MAX_DOSE_COUNT and len(labels) * _MIN_MEAN_SIZES.get(name, 1) > row_count:
        fractional_types = set(filter(is_real, types - {int}))
        if any(type(x) in fractional_types and math.isfinite(x) and x != int(x) for x in labels):
            hint = "To test it, use `distance_covariance` or `hsic`, or `target` in a screen"
            raise ValueError(
                f"{name} has {len(labels)} different values in {row_count} rows, with fractions "
                "among them, so it is a measurement and not a set of labels. "
                f"{hint if name == 'groups' else 'To adjust for it, use `given`'}. "
                f"If the values are labels, declare them with {_CAST_HINT}"
            )


def normalize_label(label: Any) -> Any:
    """Removes differences of case, white space, a final period, Unicode form and type."""
    if isinstance(label, tuple):
        return tuple(map(normalize_label, label))
    text = label.decode(errors="surrogateescape") if isinstance(label, bytes) else str(label)
    if not text.isascii():
        text = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
        text = text.translate(_ZERO_WIDTH)
    return " ".join(text.lower().split()).rstrip(". ")


def _find_conflicts(labels: Sequence[Any]) -> list[tuple[Any, Any]]:
    firsts: dict[Any, Any] = {}
    return [(a, b) for b in labels if (a := firsts.setdefault(normalize_label(b), b)) is not b]


def check_spelling(labels: Sequence[Any], name: str) -> None:
    """A respelled label would become an extra group, stratum, cluster or level."""
    conflicts = _find_conflicts(labels)
    # 1 and "1" are different labels, but several such pairs indicate inconsistent parsing.
    if conflicts and (len(conflicts) > 1 or len(set(map(type, conflicts[0]))) == 1):
        raise ValueError(f"{name} has the labels {_describe_conflict(*conflicts[0])}")


def _describe_conflict(first: Any, second: Any) -> str:
    shown = f"{first!r:.60} and {second!r:.60}"
    return (
        f"{shown}{'' if shown.isascii() else f' ({first!a:.60} and {second!a:.60})'}, which differ "
        "only in case, white space, a final period, Unicode form or type. Give each label one "
        'spelling, as with `.astype(str).str.normalize("NFKC").str.strip(". ").str.lower()`. If '
        f"they are distinct, as genotypes are, use integer codes or {_CAST_HINT}"
    )


def check_comparable(samples: dict[str, list[Any]], is_categorical: bool) -> None:
    """Samples that store the same label differently would always test as different."""
    types = [(name, set(map(get_type_name, labels))) for name, labels in samples.items() if labels]
    for name, found in types[1:]:
        first_name, expected = types[0]
        if found.isdisjoint(expected) and found | expected != {"booleans", "numbers"}:
            raise TypeError(
                f"{first_name} has {' and '.join(sorted(expected))} where {name} has "
                f"{' and '.join(sorted(found))}; convert them to one type"
            )
    owners = {label: name for name, labels in samples.items() for label in labels}
    conflicts = [] if is_categorical else _find_conflicts(list(owners))
    # A sample that has two spellings itself, as with genotypes, shows that they are distinct.
    if conflicts and not any(map(_find_conflicts, samples.values())):
        a, b = conflicts[0]
        raise ValueError(f"{owners[a]} and {owners[b]} have the labels {_describe_conflict(a, b)}")


def check_text(
    labels: list[Any], row_count: int, name: str, column: Any, is_discrete: bool
) -> None:
    """Rejects numbers that a symbol, a separator or a stray word has turned into text."""
    is_mostly_unique = len(labels) > max(5, row_count / 2)
    # The discrete metric declares labels too, but has no power with unique ones.
    if (is_discrete and not is_mostly_unique) or {str, bytes}.isdisjoint(map(type, labels)):
        return
    texts = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in labels]
    if not re.search(r"\d", "".join(texts)):
        return
    # A subsample suffices to find a majority, but must not miss a single stray value.
    is_integer = re.compile(_INTEGER).fullmatch
    if (stray := next((text for text in texts if not is_integer(text)), None)) is None:
        return
    sample = [*dict.fromkeys([stray, *texts[:: len(texts) // 200 + 1]])]
    others = [text for text in sample if not is_integer(text)]
    integers = [abs(float(text)) for text in filter(is_integer, sample)]
    numerals = list(filter(re.compile(_NUMERAL).fullmatch, others))
    count = len(integers) + len(numerals)
    # A few repeated values with a unit, such as "10mg", are labels.
    if len(texts) > 20 or is_mostly_unique:
        matches = filter(None, map(re.compile(_QUANTITY).fullmatch, others))
        count += max(Counter(match[1] or match[2] for match in matches).values(), default=0)
    is_numbered = len(texts) <= _MAX_DOSE_COUNT or max(integers, default=0) <= _MAX_NUMBERED_LABEL
    is_numbered = is_numbered and all(map(re.compile(_WORD).fullmatch, others))
    if 2 * count >= len(sample) and not (is_numbered and row_count >= 2 * len(texts)):
        found = (
            "whole numbers, beside" if len(integers) >= len(others) else "decimal numbers, as in"
        )
        raise TypeError(
            f"{name} has text in column {column!r} that is mostly {found} "
            f"{(numerals or others)[0]!r:.40}. Convert it to numbers, and any words in it to NaN: "
            "remove symbols and separators, then use `pandas.to_numeric(column, errors='coerce')`. "
            f"If the values are labels, declare them with {_CAST_HINT}"
        )
