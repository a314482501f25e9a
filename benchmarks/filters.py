"""Choosing rows by name from the command line."""

import argparse
import re
from collections.abc import Sequence

HELP = 'run only rows whose name contains every word of some filter, e.g. "energy 2000"'


def create_filter_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("filters", nargs="*", metavar="FILTER", help=HELP)
    return parser


def matches_filters(name: str, filters: Sequence[str]) -> bool:
    """Whether a row runs. Case and thousands separators do not matter."""
    return not filters or any(
        all(
            _contains_word(_normalize_text(name), word) for word in _normalize_text(pattern).split()
        )
        for pattern in filters
    )


def _contains_word(name: str, word: str) -> bool:
    # Numbers must match exactly, or the filter 50 would also select 5,000.
    return word in (re.findall(r"\d+", name) if word.isdigit() else name)


def _normalize_text(text: str) -> str:
    return text.lower().replace(",", "")
