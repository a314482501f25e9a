"""The fast paths for numeric frames and short text columns must preserve every value."""

from itertools import combinations_with_replacement

import numpy as np
import pandas as pd
import polars as pl
import pytest

from distkern._types import Measure
from distkern._validation import ArgumentReader
from distkern.equality import energy_distance, permanova

TYPES = ("i1", "u2", "i4", "u4", "i8", "u8", "f4", "f8")
FRAME_FACTORIES = {
    "pandas": pd.DataFrame,
    "nullable": lambda columns: pd.DataFrame(
        {k: pd.array(values) for k, values in columns.items()}
    ),
    "polars": pl.DataFrame,
}
every_frame = pytest.mark.parametrize(
    "create_frame", FRAME_FACTORIES.values(), ids=list(FRAME_FACTORIES)
)


def get_adjacent_values(dtype):
    """Three values that are distinct only in `dtype`."""
    if dtype[0] == "f":
        return 1 + np.arange(3, dtype=dtype) * np.finfo(dtype).eps
    return np.iinfo(dtype).max - np.arange(3, dtype=dtype)


@every_frame
def test_dtype_pairs_convert_to_float_and_keep_distinct_labels(create_frame):
    for types in combinations_with_replacement(TYPES, 2):
        a, b = map(get_adjacent_values, types)
        frame = create_frame({"a": a, "b": b})
        assert ArgumentReader().read_block(frame, "x", Measure()).T.tolist() == [
            [*map(float, values)] for values in (a, b)
        ]
        assert ArgumentReader().read_groups(frame)[1] == tuple(
            zip(a.tolist(), b.tolist(), strict=True)
        )
        for codes in ArgumentReader().read_block(frame, "x", Measure("discrete")).T:
            assert len(set(codes)) == 3


@every_frame
def test_integer_codes_are_detected_in_mixed_frame(create_frame):
    given = create_frame({"age": np.linspace(0, 1, 12), "batch": np.arange(12) % 3})
    with pytest.raises(ValueError, match="3 different integers in column 'batch'"):
        permanova(np.arange(12) ** 2, groups=[0, 1] * 6, given=given)


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(["a", "b", "a\0"])])
@pytest.mark.parametrize("repeats", [2, 600])
def test_polars_text_is_encoded_at_any_length(dtype, repeats):
    codes, labels = ArgumentReader().read_groups(
        pl.Series(["b", None, "a", "a\0"] * repeats, dtype=dtype)
    )
    assert (codes.tolist(), labels) == ([0, -1, 1, 2] * repeats, ("b", "a", "a\0"))


@pytest.mark.parametrize("arrow_type", ["string", "large_string", "string_view"])
@pytest.mark.parametrize("repeats", [2, 600])
def test_arrow_text_is_encoded_at_any_length(arrow_type, repeats):
    pa = pytest.importorskip("pyarrow")
    text = pa.array(["b", None, "a", "a\0"] * repeats, getattr(pa, arrow_type)())
    codes, labels = ArgumentReader().read_groups(text)
    assert (codes.tolist(), labels) == ([0, -1, 1, 2] * repeats, ("b", "a", "a\0"))


def test_all_null_column_is_reported_as_missing():
    with pytest.raises(ValueError, match=r"samples\[1\] has a missing value"):
        energy_distance({"a": ["u", "v"]}, {"a": [None, None]}, metric="standardized")


def test_unequal_widths_are_reported_before_labels_are_read():
    with pytest.raises(ValueError, match=r"samples\[1\] has 2 columns"):
        energy_distance([1, 2], [[1, "u"], [2, "v"]], metric="standardized")


@pytest.mark.parametrize("non_integer", ["#N/A", "42 g", " 42"])
def test_integer_text_with_one_non_integer_is_rejected(non_integer):
    weights = pd.DataFrame({"weight": np.random.default_rng(0).integers(35, 374, 578).astype(str)})
    # Text that is all integers is treated as a deliberate cast to labels.
    assert ArgumentReader().read_variables(weights, "x").label_columns == [0]
    weights.loc[577, "weight"] = non_integer
    with pytest.raises(
        TypeError, match=f"'weight' that is mostly whole numbers, beside '{non_integer}'"
    ):
        energy_distance(weights, groups=np.arange(578) % 4, metric="standardized")


def test_chromosome_names_are_labels():
    names = [*map(str, range(1, 23)), "X", "Y"] * 2
    assert ArgumentReader().read_variables(names, "x").label_columns == [0]


def test_column_name_argument_is_rejected_with_hint():
    with pytest.raises(TypeError, match=r"clusters .* such as frame\['donor'\]"):
        energy_distance([1, 2], [3, 4], clusters="donor")
