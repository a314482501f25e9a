"""`metric="standardized"` matches distances computed explicitly per column."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.spatial.distance import pdist

from distkern import equality, independence

from .support.catalog import MONTE_CARLO, core_tests
from .support.datasets import create_mixed_frame


def compute_expected_distances(table):
    squares = 0.0
    for _, column in table.items():
        if column.nunique() == 1:
            continue
        if column.dtype.kind in "ifM":
            values = (column - column.min()).to_numpy().astype(float)[:, None]
            squares = squares + pdist(values, "sqeuclidean") / values.var()
        else:
            frequencies = column.value_counts(normalize=True).to_numpy()
            differ = pdist(pd.factorize(column)[0][:, None]) > 0
            squares = squares + differ * 2 / (1 - frequencies @ frequencies)
    return np.sqrt(squares)


def assert_close_result(result, expected):
    assert result.statistic == pytest.approx(expected.statistic, rel=1e-10)
    assert result.exceedances == expected.exceedances


@core_tests
@pytest.mark.parametrize(
    "columns", [slice(None), ["country"], ["member"], ["income"], ["age", "member"]], ids=str
)
def test_standardized_matches_explicit_distances(test, columns):
    tables = [create_mixed_frame(45, seed).loc[:, columns] for seed in range(test.array_count)]
    result = test(*tables, metric="standardized", **MONTE_CARLO)
    if test.is_paired:
        expected = test(
            *map(compute_expected_distances, tables), metric="precomputed", **MONTE_CARLO
        )
        if result.canonical == "coordinate" or expected.canonical == "coordinate":
            assert result.statistic == pytest.approx(expected.statistic, rel=1e-10)
            return
    else:
        pooled, groups = pd.concat(tables, ignore_index=True), np.repeat([0, 1], 45)
        expected = test(
            compute_expected_distances(pooled), groups=groups, metric="precomputed", **MONTE_CARLO
        )
    assert_close_result(result, expected)


@pytest.mark.parametrize("calibration", ["cycles", "approximate"])
def test_cycles_and_approximation_match_precomputed_distances(calibration):
    table, groups = create_mixed_frame(301), np.arange(301) % 3
    options = {"groups": groups, "calibration": calibration, "rng": 1}
    result = equality.energy_distance(table, metric="standardized", **options)
    expected = equality.energy_distance(
        compute_expected_distances(table), metric="precomputed", **options
    )
    assert result.pvalue == pytest.approx(expected.pvalue, rel=1e-6)


@pytest.mark.parametrize("container", ["polars", "arrow", "reversed"])
def test_samples_in_other_containers_share_labels_and_times(container):
    arrow = pytest.importorskip("pyarrow").Table.from_pandas
    convert = {"polars": pl.from_pandas, "arrow": arrow, "reversed": lambda x: x.iloc[:, ::-1]}[
        container
    ]
    first, second = (create_mixed_frame(30, seed).astype({"plan": str}) for seed in (0, 1))
    expected = equality.mmd(first, second, metric="standardized", **MONTE_CARLO)
    coarser = second.astype({"joined": "datetime64[ms]"})
    assert_close_result(
        equality.mmd(first, convert(coarser), metric="standardized", **MONTE_CARLO), expected
    )


@pytest.mark.parametrize(("scale", "shift"), [(1e-300, 0), (1e300, 0), (1, 2.0**40)])
def test_result_is_invariant_to_column_scale_and_offset(scale, shift):
    x, y = np.random.default_rng(0).integers(0, 1000, (2, 40, 3)).astype(float)
    transformed = x * [1, scale, 1] + [0, shift, 0]
    call = independence.distance_covariance
    assert_close_result(
        *(call(data, y, metric="standardized", **MONTE_CARLO) for data in (transformed, x))
    )


def test_scales_exclude_omitted_rows():
    table, groups = create_mixed_frame(60), np.arange(60) % 2
    incomplete = table.assign(age=table.age.where(table.index >= 10), income=table.income * 1.0)
    incomplete.loc[:9, "income"] *= 1e6
    options = {"metric": "standardized", **MONTE_CARLO}
    result = equality.energy_distance(incomplete, groups=groups, nan_policy="omit", **options)
    assert_close_result(result, equality.energy_distance(table[10:], groups=groups[10:], **options))


def test_mixed_frame_error_names_standardized():
    with pytest.raises(TypeError, match=r"'country'.*metric='standardized'"):
        equality.energy_distance(create_mixed_frame(10), create_mixed_frame(10, 1))


def test_column_kind_must_match_across_samples():
    with pytest.raises(TypeError, match=r"'age' holds numbers in samples\[0\] and labels in"):
        equality.mmd(
            create_mixed_frame(10),
            create_mixed_frame(10).astype({"age": str}),
            metric="standardized",
        )


def test_numeric_text_is_rejected():
    table = create_mixed_frame(60).astype({"income": str})
    table.loc[3, "income"] = "unknown"
    with pytest.raises(TypeError, match="'income' that is mostly decimal numbers"):
        equality.mmd(table, groups=np.arange(60) % 2, metric="standardized")
