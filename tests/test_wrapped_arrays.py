"""Containers that wrap another array give the result of that array."""

import numpy as np
import pint
import polars as pl
import pytest
import sparse
import xarray as xr

from distkern.equality import energy_distance

from .support.assertions import assert_equal_fields
from .support.catalog import CALLS, FAST_OPTIONS, GROUPED_CALLS, parametrize_cases

X = np.random.default_rng(4).poisson(1, (16, 3)).astype(float)
Y = np.arange(16) % 5.0
GROUPS = np.arange(16) % 2
UNITS = pint.UnitRegistry()


def create_coo(x, fill_value=0.0):
    coordinates = np.argwhere(x != fill_value).T
    data = x[tuple(coordinates)]
    return sparse.COO(coordinates, data, x.shape, False, True, fill_value=fill_value)


@parametrize_cases(
    {
        "variable": lambda x: xr.Variable(("row", "column"), x),
        "quantity": lambda x: x * UNITS.centimeter,
        "xarray-quantity": lambda x: xr.DataArray(x * UNITS.centimeter),
        "coo": create_coo,
        "coo-filled": lambda x: create_coo(x, 1.0),
        "mixed-signs": lambda x: pl.DataFrame(x, list("abc")).cast(pl.Int64).cast({"b": pl.UInt64}),
    }
)
def test_wrapped_array_matches_array(case):
    for name, call in CALLS.items():
        y = GROUPS if name in GROUPED_CALLS else Y
        result, expected = call(case(X), y), call(X, y)
        if name.startswith("screen"):
            # Sparse screens sum in another order.
            assert result.statistic == pytest.approx(expected.statistic)
            assert result.pvalue.tolist() == expected.pvalue.tolist()
        else:
            assert_equal_fields(result, expected)


@pytest.mark.parametrize("groups", [xr.IndexVariable("row", GROUPS), GROUPS * UNITS.milligram])
def test_wrapped_labels_match_array(groups):
    assert_equal_fields(
        energy_distance(X, groups=groups, **FAST_OPTIONS),
        energy_distance(X, groups=GROUPS, **FAST_OPTIONS),
    )
