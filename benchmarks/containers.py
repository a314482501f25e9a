"""Time the conversion of each container: data, labels and covariates, at three sizes.

Only the conversion is timed, because the quadratic work of a test would dominate it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from scipy import sparse

from benchmarks import machine
from benchmarks.filters import create_filter_parser, matches_filters
from benchmarks.markdown import Table, format_duration
from benchmarks.timing import Call, measure_min_time
from distkern._types import MIXED_MEASURE, Measure
from distkern._validation import ArgumentReader

ContainerFactories = dict[str, Callable[[Any], Any]]

SHAPES = [(23, 3), (3_000, 12), (200_000, 12), (50, 20_000)]
TEXT_LABELS = np.array([f"level {k}" for k in range(7)], object)
TIME_BUDGET_SECONDS = 0.1


def create_columns(x: np.ndarray, *types: Any) -> dict[str, np.ndarray]:
    """Casts the columns of `x` to `types` cyclically. The type `object` gives text labels."""
    return {
        f"c{k}": TEXT_LABELS[values.astype(int) % 7] if dtype is object else values.astype(dtype)
        for k, values in enumerate(x.T)
        for dtype in [types[k % len(types)]]
    }


def create_frame_factories(suffix: str, *types: Any) -> ContainerFactories:
    constructors = {"dict": dict, "pandas": pd.DataFrame, "Polars": pl.DataFrame, "Arrow": pa.table}
    return {
        name + suffix: lambda x, constructor=constructor: constructor(create_columns(x, *types))
        for name, constructor in constructors.items()
    }


def create_categorical_frame(x: np.ndarray) -> pd.DataFrame:
    columns = create_columns(x, float, object)
    return pd.DataFrame(
        {k: pd.Categorical(v) if v.dtype == object else v for k, v in columns.items()}
    )


# These factories take an array of integer-valued floats.
NUMBERS: ContainerFactories = {
    "float64": lambda x: x,
    "float32": lambda x: x.astype("f4"),
    "int64": lambda x: x.astype("i8"),
    "column order": np.asfortranarray,
    "objects": lambda x: x.astype(object),
    "lists": np.ndarray.tolist,
    "CSR": sparse.csr_array,
    **create_frame_factories("", float),
    **create_frame_factories(", floats and integers", float, int),
    "pandas, nullable": lambda x: pd.DataFrame(x).astype("Float64"),
    "pandas, text ids": lambda x: pd.DataFrame(x, [f"row {k}" for k in range(len(x))]),
    "Polars, vectors": pl.Series,
}
NUMBERS_AND_LABELS: ContainerFactories = {
    "float64": lambda x: x,
    **create_frame_factories(", numbers and text", float, object),
    "pandas, categoricals": create_categorical_frame,
    "Polars, categoricals": lambda x: pl.from_pandas(create_categorical_frame(x)),
    "Arrow, dictionaries": lambda x: pa.table(create_categorical_frame(x)),
}
# These factories take an array of label codes.
LABELS: ContainerFactories = {
    "int64": lambda codes: codes,
    "float64": lambda codes: codes / 2,
    "NumPy text": lambda codes: TEXT_LABELS.astype(str)[codes],
    "dates": lambda codes: codes.astype("M8[D]"),
    "list of integers": np.ndarray.tolist,
    "list of text": lambda codes: TEXT_LABELS[codes].tolist(),
    "list of tuples": lambda codes: list(
        zip(TEXT_LABELS[codes], (codes % 2).tolist(), strict=True)
    ),
    "pandas, integers": pd.Series,
    "pandas, text": lambda codes: pd.Series(TEXT_LABELS[codes]),
    "pandas, categorical": lambda codes: pd.Series(TEXT_LABELS[codes], dtype="category"),
    "pandas, two columns": lambda codes: pd.DataFrame({"a": TEXT_LABELS[codes], "b": codes % 2}),
    "Polars, integers": pl.Series,
    "Polars, text": lambda codes: pl.Series(TEXT_LABELS[codes]),
    "Polars, categorical": lambda codes: pl.Series(TEXT_LABELS[codes]).cast(pl.Categorical),
    "Arrow, text": lambda codes: pa.array(TEXT_LABELS[codes]),
    "Arrow, dictionary": lambda codes: pa.array(TEXT_LABELS[codes]).dictionary_encode(),
}

# For each kind of argument: its containers, how a call reads it, and whether it can be wide.
ROLES: dict[str, tuple[ContainerFactories, Callable[[Any], object], bool]] = {
    "data": (NUMBERS, lambda source: ArgumentReader().read_block(source, "x", Measure()), True),
    "standardized": (
        NUMBERS_AND_LABELS,
        lambda source: ArgumentReader().read_block(source, "x", MIXED_MEASURE),
        True,
    ),
    "given": (
        NUMBERS_AND_LABELS,
        lambda source: ArgumentReader().read_covariates(source, linear=True),
        False,
    ),
    "groups": (LABELS, lambda source: ArgumentReader().read_groups(source), False),
    "strata, clusters": (
        LABELS,
        lambda source: ArgumentReader().read_codes(source, "strata"),
        False,
    ),
}


def iter_calls(role: str, container: str) -> Iterator[Call | None]:
    factories, read, can_be_wide = ROLES[role]
    for rows, width in SHAPES:
        values = np.random.default_rng(0).integers(
            7, size=rows if factories is LABELS else (rows, width)
        )
        if width > rows and not can_be_wide:
            yield None
        else:
            yield partial(
                read, factories[container](values if factories is LABELS else values * 1.0)
            )


def main() -> None:
    filters = create_filter_parser(__doc__).parse_args().filters
    caption = (
        f"{machine.describe_hardware()}; rows x columns, of which labels have one; best of several."
    )
    table = Table(caption, "Argument", "Container", *(f"{n:,} x {w:,}" for n, w in SHAPES))
    for role, (factories, _, _) in ROLES.items():
        for container in factories:
            if matches_filters(f"{role} {container}", filters):
                timings = (
                    call and measure_min_time(call, TIME_BUDGET_SECONDS)
                    for call in iter_calls(role, container)
                )
                table.add_row(
                    role,
                    container,
                    *(format_duration(seconds) if seconds else "" for seconds in timings),
                )


if __name__ == "__main__":
    main()
