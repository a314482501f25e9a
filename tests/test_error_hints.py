"""Following the hint in an input error gives the result of the clean input.

Hints about row ids are followed in `test_row_ids.py`.
"""

import io
import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pint
import polars as pl
import pytest
import scipy.sparse
import scipy.spatial
import xarray as xr

from distkern import screen
from distkern.equality import Reference, energy_distance, permanova
from distkern.independence import conditional_hsic, distance_covariance, hsic

from .support.assertions import assert_equal_fields
from .support.catalog import FAST_OPTIONS, parametrize_cases

X, Y = np.random.default_rng(1).normal(size=(2, 24, 3))
INDICES = np.arange(24)
GROUPS = INDICES % 2
FRAME = pd.DataFrame(X, columns=list("abc"))
UNITS = pint.UnitRegistry()
MODULES = {"numpy": np, "pandas": pd, "scipy": scipy}


def get_message(function, *args, **kwargs):
    with pytest.raises((TypeError, ValueError)) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def get_code(function, *args, **kwargs):
    """The code fragments in the error message."""
    return re.findall("`([^`]+)`", get_message(function, *args, **kwargs))


def apply_code(code, name, **variables):
    """The value of argument `name` after a method call, an assignment or an expression."""
    expression = name + code if code.startswith(".") else code.removeprefix(f"{name} = ")
    return eval(expression, MODULES | variables)


def run_paired(x, y=Y, **options):
    return distance_covariance(x, y, **FAST_OPTIONS | options)


def run_grouped(groups, samples=X, **options):
    return permanova(samples, groups=groups, **FAST_OPTIONS | options)


@parametrize_cases(
    {
        "lazy": lambda: pl.LazyFrame(X),
        "iterator": lambda: iter(X),
        "transposed-array": lambda: X.T,
        "transposed-frame": lambda: FRAME.T,
        "transposed-sparse": lambda: scipy.sparse.csr_array(X.T),
        "quantities": lambda: [row * UNITS.meter for row in X],
        "series": lambda: [row[::-1] if k else row for k, row in FRAME.iterrows()],
        "reader": lambda: pytest.importorskip("pyarrow").table(FRAME).to_reader(),
    }
)
def test_container_hint_fixes_input(case):
    (code,) = get_code(run_paired, case())
    assert_equal_fields(run_paired(apply_code(code, "x", x=case())), run_paired(X))


def test_reader_hint_fixes_labels():
    reader = pytest.importorskip("pyarrow").table({"group": GROUPS}).to_reader()
    (code,) = get_code(run_grouped, reader)
    assert_equal_fields(run_grouped(apply_code(code, "groups", groups=reader)), run_grouped(GROUPS))


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array, pd.DataFrame])
@pytest.mark.parametrize("groups", [GROUPS, pd.Series(GROUPS, INDICES + 100)], ids=["array", "ids"])
def test_transpose_hint_fixes_count_table(convert, groups):
    calls = {
        "samples": lambda table: run_grouped(groups, table),
        "table": lambda table: screen.columns(table, groups=groups, **FAST_OPTIONS),
        "data": lambda table: screen.groups(table, groups, **FAST_OPTIONS),
    }
    for name, call in calls.items():
        (code,) = get_code(call, convert(X.T))
        assert_equal_fields(call(apply_code(code, name, **{name: convert(X.T)})), call(convert(X)))


def test_transpose_hint_fixes_samples():
    samples = [X.T, Y[:20].T]
    (code,) = get_code(energy_distance, *samples)
    result = energy_distance(*apply_code(code, "samples", samples=samples), **FAST_OPTIONS)
    assert_equal_fields(result, energy_distance(X, Y[:20], **FAST_OPTIONS))


def test_transpose_hints_fix_xarray_inputs():
    x = xr.DataArray(X[:3], dims=("time", "site"))
    (code,) = get_code(run_paired, x.T, x)
    assert_equal_fields(run_paired(apply_code(code, "x", x=x.T), x), run_paired(X[:3], X[:3]))
    dataset = xr.Dataset({"a": x, "b": x.T})
    (code,) = get_code(run_paired, dataset, x)
    result = run_paired(apply_code(code, "x", x=dataset, dimension="time"), x)
    assert_equal_fields(result, run_paired(np.tile(X[:3], 2), X[:3]))


@pytest.mark.parametrize("metric", ["braycurtis", scipy.spatial.distance.braycurtis])
def test_unknown_metric_hint_gives_precomputed_distances(metric):
    (code,) = get_code(run_grouped, GROUPS, metric=metric)
    distances = apply_code(code, "x", x=abs(X), metric=metric)
    result = run_grouped(GROUPS, distances, metric="precomputed")
    assert result.statistic > 0 and result.n == len(X)


def test_mapping_hint_fixes_groups():
    groups = dict(enumerate(GROUPS))
    (code,) = get_code(run_grouped, groups)
    assert_equal_fields(run_grouped(apply_code(code, "groups", groups=groups)), run_grouped(GROUPS))


def test_column_name_hint_fixes_groups():
    frame = pd.DataFrame({"arm": GROUPS})
    code = re.search(r"frame\[.*?\]", get_message(run_grouped, "arm"))[0]
    assert_equal_fields(run_grouped(eval(code, {"frame": frame})), run_grouped(GROUPS))


def test_annotated_data_hints_fix_input():
    annotated = SimpleNamespace(X=X, obs=FRAME, obsm={"X_pca": X}, to_df=FRAME.copy)
    actual = re.findall(r"\.X|\.obsm\[.*?\]|\.to_df\(\)", get_message(run_paired, annotated))
    assert len(actual) == 3
    for code in actual:
        assert_equal_fields(run_paired(apply_code(code, "x", x=annotated)), run_paired(X))


def test_saved_index_hints_fix_frame():
    counts = (10 * X).round()
    text = pd.DataFrame(counts).to_csv()
    saved = pd.read_csv(io.StringIO(text))
    assert re.search("drop it.*index_col=0.*rename it", get_message(run_paired, saved))
    indexed = pd.read_csv(io.StringIO(text), index_col=0)
    stored = indexed.assign(__index_level_0__=INDICES)
    assert "drop it or make it the index" in get_message(run_paired, stored)
    for x in indexed, saved.iloc[:, 1:], stored.set_index("__index_level_0__"):
        assert_equal_fields(run_paired(x), run_paired(counts))
    renamed = saved.set_axis(list("iabc"), axis=1)
    assert_equal_fields(run_paired(renamed), run_paired(np.c_[INDICES, counts]))


def test_precomputed_hints_fix_distances():
    condensed = scipy.spatial.distance.pdist(X)
    expected = run_paired(condensed, metric=("precomputed", "euclidean"))
    options = {"metric": ("precomputed", "euclidean")}
    pairs = pd.Series(condensed, pd.MultiIndex.from_arrays(np.triu_indices(len(X), 1)))
    (code,) = get_code(run_paired, pairs, **options)
    assert_equal_fields(run_paired(apply_code(code, "x", x=pairs), **options), expected)
    matrix = scipy.sparse.csr_array(scipy.spatial.distance.squareform(condensed))
    assert "a matrix with every entry" in get_message(run_paired, matrix, **options)
    assert run_paired(matrix.toarray(), **options).pvalue == expected.pvalue


def test_measurement_hints_give_valid_calls():
    values = pd.Series(INDICES // 2 / 8)
    *names, _, cast = get_code(run_grouped, values)
    assert names == [distance_covariance.__name__, hsic.__name__]
    assert (
        distance_covariance(X, values, **FAST_OPTIONS).n == hsic(X, values, **FAST_OPTIONS).n == 24
    )
    assert len(screen.columns(X, target=values, **FAST_OPTIONS).pvalue) == 3
    groups = apply_code(cast, "groups", groups=values)
    assert_equal_fields(run_grouped(groups), run_grouped(INDICES // 2))
    assert get_code(run_grouped, GROUPS, strata=X[:, 0])[0] == "given"
    assert run_grouped(GROUPS, Y, given=X[:, 0]).df == (1, 21)
    assert conditional_hsic(X[:, 1], Y, given=X[:, 0]).n == 24


def test_spelling_hints_merge_or_keep_labels():
    groups = pd.Series(["caf\xe9", "b", "Cafe\u0301 ", "b"] * 6)
    merge, cast = get_code(run_grouped, groups)
    assert_equal_fields(
        run_grouped(apply_code(merge, "groups", groups=groups)), run_grouped(GROUPS)
    )
    result = run_grouped(apply_code(cast, "groups", groups=groups))
    assert_equal_fields(result, run_grouped([0, 1, 2, 1] * 6))


def test_integer_covariate_hints_select_categorical_or_linear():
    subjects = pd.Series(INDICES // 2)
    *casts, polars_cast = get_code(run_grouped, GROUPS, given=subjects)
    degrees = [run_grouped(GROUPS, given=apply_code(c, "z", z=subjects)).df for c in casts]
    assert degrees == [(1, 11), (1, 21)]
    cast = apply_code(polars_cast, "z", z=pl.Series(INDICES // 2))
    assert [run_grouped(GROUPS, given=cast(to)).df for to in (pl.String, pl.Float64)] == degrees


def test_numeric_text_hints_convert_column():
    column = pd.Series([*map(str, INDICES[:-1] % 8 / 4), "n.d."])
    convert, cast = get_code(run_grouped, GROUPS, given=column)
    result = run_grouped(GROUPS, given=apply_code(convert, "z", column=column), nan_policy="omit")
    assert_equal_fields(result, run_grouped(GROUPS[:-1], X[:-1], given=INDICES[:-1] % 8 / 4))
    result = run_paired(apply_code(cast, "x", x=column), metric="standardized")
    assert_equal_fields(result, run_paired("level " + column, metric="standardized"))


def test_mixed_frame_hints_give_valid_calls():
    rows = FRAME.assign(site=["u", "v"] * 12)
    assert re.search("'standardized'.*'discrete'", get_message(run_paired, rows))
    assert run_paired(rows, metric="standardized").n == 24
    assert run_paired(rows.site, metric=("discrete", "euclidean")).n == 24
    assert Reference(rows.site, metric="discrete").test(rows.site, **FAST_OPTIONS).pvalue == 1
    for code in (
        *get_code(Reference, rows),
        *get_code(Reference(FRAME.assign(site=0)).test, rows),
    ):
        assert eval(code, {"energy_distance": energy_distance, "rows": rows, "batch": rows}).n == 48
    for metric in "standardized", "precomputed":
        assert "single call" in get_message(Reference, rows, metric=metric)


def test_type_conversion_hint_makes_samples_comparable():
    numbers = pd.Series(INDICES % 3)
    for metric in "discrete", "standardized":
        message = get_message(energy_distance, numbers, numbers.astype(str), metric=metric)
        assert "convert them to one type" in message
        for dtype in int, str:
            samples = numbers.astype(dtype), numbers.astype(str).astype(dtype)
            assert energy_distance(*samples, metric=metric, **FAST_OPTIONS).pvalue == 1


def test_column_order_hints_align_columns():
    other = pd.DataFrame(Y, columns=list("BAC"))
    (code,) = get_code(energy_distance, FRAME, other)
    result = energy_distance(FRAME, apply_code(code, "y", y=other), **FAST_OPTIONS)
    assert_equal_fields(result, energy_distance(X, Y, **FAST_OPTIONS))
    result = energy_distance(FRAME, other.rename(columns=str.lower), **FAST_OPTIONS)
    assert_equal_fields(result, energy_distance(X, Y[:, [1, 0, 2]], **FAST_OPTIONS))


def test_unit_hint_converts_quantities():
    first, second = X * UNITS.meter, Y * UNITS.centimeter
    for call in energy_distance, lambda rows, batch, **kw: Reference(rows).test(batch, **kw):
        (code,) = get_code(call, first, second)
        result = call(first, apply_code(code, "y", y=second), **FAST_OPTIONS)
        assert result.statistic == pytest.approx(call(X, Y / 100, **FAST_OPTIONS).statistic)
