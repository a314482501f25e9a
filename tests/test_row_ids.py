"""Row ids: invalid pairings raise an error with a working hint, and valid ones pass."""

import io
import re
from decimal import Decimal
from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

from distkern.equality import energy_distance
from distkern.independence import dhsic, distance_covariance

from .support.assertions import assert_equal_fields
from .support.catalog import CALLS, FAST_OPTIONS, GROUPED_CALLS, PAIRED_CALLS, parametrize_cases
from .support.containers import skbio

pa = pytest.importorskip("pyarrow")

N = 12
X, Y = np.random.default_rng(3).standard_normal((2, N))
G = np.array(list("uuuuuuvvvvvv"))
ORDERED, SHUFFLED = np.arange(N), np.array([7, 0, 4, 11, 1, 5, 9, 2, 6, 10, 3, 8])
TEXT = pd.Index(list("abcdefghijkl"))
INTEGERS = pd.Index(100 + 7 * ORDERED)
DAYS = pd.date_range("2024-02-25", periods=N)
ZONED = pd.date_range("2024-03-30 20:00", periods=N, freq="h", tz="Europe/Paris")
NANOS = pd.to_datetime(2**60 + ORDERED)
PANEL = pd.MultiIndex.from_arrays([list("pq") * 6, DAYS])

# Pairs of representations of the same ids.
EQUIVALENT_IDS = {
    "text": (TEXT, TEXT),
    "categorical": (TEXT, pd.CategoricalIndex(TEXT)),
    "arrow-text": (TEXT, TEXT.astype("string[pyarrow]")),
    "bytes": (TEXT, TEXT.map(str.encode)),
    "integers": (INTEGERS, INTEGERS.astype("Int64")),
    "integers-floats": (INTEGERS, INTEGERS.astype(float)),
    "integers-text": (INTEGERS, INTEGERS.astype(str)),
    "integers-padded": (INTEGERS, INTEGERS.map("{:05}".format)),
    "large-text": (INTEGERS + 2**60, (INTEGERS + 2**60).astype(str)),
    "floats-text": (INTEGERS / 10, (INTEGERS / 10).map(str)),
    "singles-text": ((INTEGERS / 10).astype("float32"), (INTEGERS / 10).map(str)),
    "decimals": (INTEGERS, INTEGERS.map(Decimal)),
    "mixed-text": (pd.Index([*INTEGERS[1:], "z"]), pd.Index([*map(str, INTEGERS[1:]), "z"])),
    "days-text": (DAYS, DAYS.astype(str)),
    "days-compact": (DAYS, DAYS.strftime("%Y%m%d")),
    "days-objects": (DAYS, pd.Index(DAYS.date)),
    "days-units": (DAYS, DAYS.as_unit("s")),
    "objects-text": (pd.Index(DAYS.date), DAYS.astype(str)),
    "nanoseconds-text": (NANOS, NANOS.astype(str)),
    "zones": (ZONED, ZONED.tz_convert("Asia/Tokyo")),
    "zoned-text": (ZONED, ZONED.astype(str)),
    "zoned-clock": (ZONED, ZONED.tz_localize(None).astype(str)),
    "periods-text": (DAYS.to_period(), DAYS.to_period().astype(str)),
    "durations-text": (DAYS - DAYS[0], (DAYS - DAYS[0]).astype(str)),
    "panel": (PANEL, PANEL),
    "panel-text": (PANEL, pd.MultiIndex.from_arrays([list("pq") * 6, DAYS.astype(str)])),
    "panel-tuples": (PANEL, PANEL.to_flat_index()),
}
DEFAULTS = {
    "range": pd.RangeIndex(N),
    "floats": pd.Index(ORDERED / 1),
    "text": pd.Index(ORDERED).astype(str),
    "columns": pd.Index([f"column_{k}" for k in ORDERED]),
    "columns-from-1": pd.Index([f"column_{k + 1}" for k in ORDERED]),
}


def create_frame(values, ids):
    return pd.DataFrame({"value": values}, ids)


def compute_distances(values):
    return abs(values[:, None] - values)


ROWS = {
    "series": pd.Series,
    "frame": create_frame,
    "arrow": lambda v, ids: pa.Table.from_pandas(create_frame(v, ids), preserve_index=True),
    "arrow-batch": lambda v, ids: pa.RecordBatch.from_pandas(create_frame(v, ids)),
    "polars": lambda v, ids: pl.from_arrow(pa.Table.from_pandas(create_frame(v, ids))),
    "xarray": lambda v, ids: xr.DataArray(v, {"cell": ids}, "cell"),
    "dataset": lambda v, ids: xr.Dataset({"value": ("cell", v)}, {"cell": ids}),
    "dict": lambda v, ids: {"value": pd.Series(v, ids), "twin": v * 0},
}
MATRICES = {
    "pandas-matrix": lambda v, ids: pd.DataFrame(compute_distances(v), ids, ids),
    "columns-only": lambda v, ids: pd.DataFrame(compute_distances(v), columns=ids),
    "rows-only": lambda v, ids: pd.DataFrame(compute_distances(v), ids),
    "csv-matrix": lambda v, ids: pd.DataFrame(compute_distances(v), ids, ids.astype(str)),
    "polars-matrix": lambda v, ids: pl.DataFrame(compute_distances(v), list(ids.astype(str))),
    "arrow-matrix": lambda v, ids: pa.table(list(compute_distances(v)), list(ids.astype(str))),
    "xarray-matrix": lambda v, ids: xr.DataArray(
        compute_distances(v), {"i": ids, "j": ids}, ("i", "j")
    ),
}
if skbio:
    MATRICES["skbio"] = lambda v, ids: skbio.DistanceMatrix(
        compute_distances(v), list(ids.astype(str))
    )
CONTAINERS = ROWS | MATRICES
# The row indices of x and of y.
OVERLAPS = {
    "reordered": (ORDERED, SHUFFLED),
    "first-within": (ORDERED[2:], SHUFFLED),
    "second-within": (ORDERED, SHUFFLED[2:]),
    "separate-dropna": (ORDERED[1:], SHUFFLED[1:]),
}


def get_hints(call, names):
    """The code in the error message of `call`, keyed by "by id" or "by position"."""
    with pytest.raises(ValueError, match="different ids") as caught:
        eval(call, names)
    actual = re.findall(r"(by id|by position)[^`]*`([^`]+)`", str(caught.value))
    return dict(actual)


def run_with_hint(code, call, names):
    names = names | {"pandas": pd}
    exec(code, names)
    return eval(call, names)


def assert_aligns(x, y, rows_x, rows_y, metric="euclidean", converted=None):
    """`converted` are x and y as pandas objects with ids of one type, which the hint requires."""

    def run(x, y, metric=metric):
        return distance_covariance(x, y, metric=metric, **FAST_OPTIONS)

    names = {"run": run, "x": x, "y": y}
    hints = get_hints("run(x, y)", names)
    names |= dict(zip("xy", converted or (x, y), strict=True))
    shared = np.intersect1d(rows_x, rows_y)
    expected = {"by id": run(X[shared], Y[shared], "euclidean")}
    if len(rows_x) == len(rows_y):
        expected["by position"] = run(X[rows_x], Y[rows_y], "euclidean")
    assert hints.keys() == expected.keys()
    for hint_kind, code in hints.items():
        result = run_with_hint(code, "run(x, y)", names)
        assert (result.n, result.pvalue) == (expected[hint_kind].n, expected[hint_kind].pvalue), (
            code
        )
        assert result.statistic == pytest.approx(expected[hint_kind].statistic, rel=1e-12), code


@parametrize_cases(EQUIVALENT_IDS)
def test_ids_compare_by_value(case):
    for a, b in case, case[::-1]:
        result = distance_covariance(pd.Series(X, a), pd.Series(Y, b), **FAST_OPTIONS)
        assert_equal_fields(result, distance_covariance(X, Y, **FAST_OPTIONS))
        for i, j in OVERLAPS.values():
            x = pd.Series(X[i], a[i])
            assert_aligns(x, pd.Series(Y[j], b[j]), i, j, converted=(x, pd.Series(Y[j], a[j])))


@pytest.mark.parametrize("first", CONTAINERS)
@pytest.mark.parametrize("ids", [TEXT, INTEGERS], ids=["text", "integers"])
def test_hints_work_between_any_containers(first, ids):
    for second, (i, j) in product(CONTAINERS, OVERLAPS.values()):
        if second in ("frame", "arrow-batch"):
            continue
        # A list, since Arrow would keep a range as metadata, which Polars drops.
        x, y = CONTAINERS[first](X[i], pd.Index(list(ids[i]))), CONTAINERS[second](Y[j], ids[j])
        metric = tuple(
            "precomputed" if name in MATRICES else "euclidean" for name in (first, second)
        )
        converted = [
            CONTAINERS["pandas-matrix" if name in MATRICES else "frame"](values[rows], ids[rows])
            for name, values, rows in ((first, X, i), (second, Y, j))
        ]
        assert_aligns(x, y, i, j, metric, converted)


@pytest.mark.parametrize("ids", [DAYS, ZONED, NANOS, PANEL, DAYS.to_period()], ids=range(5))
def test_arrow_index_keeps_its_dtype(ids):
    x = ROWS["arrow"](X, ids)
    assert_equal_fields(
        distance_covariance(x, create_frame(Y, ids), **FAST_OPTIONS),
        distance_covariance(X, Y, **FAST_OPTIONS),
    )
    y = create_frame(Y[SHUFFLED], ids[SHUFFLED])
    assert_aligns(x, y, ORDERED, SHUFFLED, converted=(x.to_pandas(), y))


@parametrize_cases(DEFAULTS, "default")
def test_default_ids_conflict_only_with_their_permutation(default):
    x, expected = pd.Series(X, default), distance_covariance(X, Y, **FAST_OPTIONS)
    for ids in (
        TEXT,
        INTEGERS[SHUFFLED],
        DAYS,
        PANEL,
        SHUFFLED // 2,
        SHUFFLED + 1,
        *DEFAULTS.values(),
    ):
        assert_equal_fields(distance_covariance(x, pd.Series(Y, ids), **FAST_OPTIONS), expected)
    for ids in DEFAULTS.values():
        converted = x, pd.Series(Y[SHUFFLED], default[SHUFFLED])
        assert_aligns(
            x, pd.Series(Y[SHUFFLED], ids[SHUFFLED]), ORDERED, SHUFFLED, converted=converted
        )
        shuffled = pd.Series(X[SHUFFLED], ids[SHUFFLED])
        converted = shuffled, pd.Series(Y, ids)
        assert_aligns(shuffled, pd.Series(Y, default), SHUFFLED, ORDERED, converted=converted)


@pytest.mark.parametrize("convert", [pa.table, pa.RecordBatch.from_pandas])
@pytest.mark.parametrize("index", [None, pd.RangeIndex(5, 5 + 2 * N, 2)])
def test_arrow_range_metadata_gives_no_ids(convert, index):
    source = create_frame(X, index)
    x, y = convert(source).sort_by("value"), source.sort_values("value")
    assert distance_covariance(x, y, **FAST_OPTIONS).dcor == pytest.approx(1)


UNEQUAL_IDS = {
    "one-mistyped": (TEXT, TEXT[SHUFFLED].str.replace("h", "H")),
    "different-format": ("S-" + TEXT, "S." + TEXT[SHUFFLED]),
    "text-against-integers": (TEXT, INTEGERS),
    "two-splits": (INTEGERS, INTEGERS + 1),
    "equal-as-floats": (pd.Index(2**60 + ORDERED), pd.Index(2**60 + SHUFFLED)),
    "rounded-to-floats": (pd.Index(2**60 + ORDERED), pd.Index(2**60 + ORDERED).astype(float)),
    "underscores": (pd.Index(ORDERED + 100), pd.Index([f"1_{k:02}" for k in ORDERED])),
    "zoned-against-naive": (ZONED, ZONED.tz_convert(None)),
    "ambiguous-dates": (DAYS, DAYS.strftime("%d/%m/%Y")),
    "repeats": (TEXT[ORDERED // 2], TEXT[SHUFFLED // 2]),
    "one-level-of-two": (PANEL, DAYS),
    "one-missing": (TEXT, TEXT.where(ORDERED != 3)),
}


@parametrize_cases(UNEQUAL_IDS)
def test_unequal_ids_are_rejected_by_every_call(case):
    first, second = case
    x = pd.DataFrame({"p": X, "q": Y}, first)
    for name, call in CALLS.items():
        y = pd.Series(G if name in GROUPED_CALLS else Y, second)
        if name != "screen-pairs":
            with pytest.raises(ValueError, match=r"at row \d+, .*to_numpy\(\)"):
                call(x, y)
        if name != "distance_correlation":
            with pytest.raises(ValueError, match="and strata have different ids"):
                call(x, y.to_numpy(), strata=pd.Series(ORDERED % 2, second))


def test_message_shows_first_mismatch_and_aligns_only_unique_ids():
    with pytest.raises(ValueError, match="x and y have different ids: at row 7, 'h' and 'H'"):
        distance_covariance(pd.Series(X, TEXT), pd.Series(Y, TEXT).rename({"h": "H"}))
    for a, b in UNEQUAL_IDS["repeats"], UNEQUAL_IDS["different-format"]:
        names = {"run": distance_covariance, "x": pd.Series(X, a), "y": pd.Series(Y, b)}
        assert list(get_hints("run(x, y)", names)) == ["by position"]


@pytest.mark.parametrize("call", [*PAIRED_CALLS, *GROUPED_CALLS])
def test_hints_use_argument_names_of_each_call(call):
    first, second = {
        "screen-target": ("table", "target"),
        "screen-between": ("table", "groups"),
        "screen-groups": ("data", "groups"),
    }.get(call, ("samples", "groups") if call in GROUPED_CALLS else ("x", "y"))
    y = G if call in GROUPED_CALLS else Y
    arguments = [pd.Series(X, TEXT), pd.Series(y, TEXT).iloc[SHUFFLED]]
    names, text = dict(zip((first, second), arguments, strict=True)), f"run({first}, {second}"
    if call in ("dhsic", "distance_multivariance"):
        names, text = {"blocks": arguments}, "run(*blocks"
    names |= {"run": CALLS[call], "strata": pd.Series(ORDERED % 2, TEXT)[::-1]}
    text += ", strata=strata)"
    exec(get_hints(text, names)["by id"], names)
    result = run_with_hint(get_hints(text, names)["by id"], text, names)
    assert_equal_fields(result, CALLS[call](X, y, strata=ORDERED % 2))


def test_default_ids_do_not_mask_mismatch_of_other_blocks():
    with pytest.raises(ValueError, match=r"blocks\[0\] and blocks\[2\]"):
        dhsic(pd.Series(X, TEXT), pd.Series(Y), pd.Series(Y, TEXT[SHUFFLED]))


def test_separate_columns_are_checked():
    first, second = pd.Series(G, TEXT), pd.Series(ORDERED % 2, TEXT[SHUFFLED])
    for groups in [first, second], {"a": first, "b": second}:
        names = {"run": energy_distance, "X": X, "groups": groups, "FAST_OPTIONS": FAST_OPTIONS}
        call = "run(X, groups=groups, **FAST_OPTIONS)"
        result = run_with_hint(get_hints(call, names)["by id"], call, names)
        assert_equal_fields(
            result, energy_distance(X, groups=[G, second[TEXT].to_numpy()], **FAST_OPTIONS)
        )


@pytest.mark.parametrize(
    "ids", [TEXT, INTEGERS, pd.RangeIndex(N)], ids=["text", "integers", "range"]
)
@parametrize_cases(
    {
        "pandas": pd.DataFrame,
        "csv": lambda d, rows, columns: pd.DataFrame(d, rows, columns.astype(str)),
        "arrow": lambda *array_count: pa.Table.from_pandas(
            pd.DataFrame(*array_count), preserve_index=True
        ),
        "xarray": lambda d, rows, columns: xr.DataArray(d, {"i": rows, "j": columns}, ("i", "j")),
    }
)
def test_matrix_rows_and_columns_are_checked(case, ids):
    def run(matrix):
        return distance_covariance(matrix, matrix, metric="precomputed", calibration=None)

    for i, j in [(ORDERED, SHUFFLED)] + [(ORDERED[1:], SHUFFLED[1:])] * bool(ids[0]):
        names = {"run": run, "x": case(compute_distances(X)[np.ix_(i, j)], ids[i], ids[j])}
        shared = X[np.intersect1d(i, j)]
        code = get_hints("run(x)", names)["by id"]
        names["x"] = pd.DataFrame(compute_distances(X)[np.ix_(i, j)], ids[i], ids[j])
        result = run_with_hint(code, "run(x)", names)
        assert result.statistic == pytest.approx(
            run(compute_distances(shared)).statistic, rel=1e-12
        )


@pytest.mark.parametrize("ids", [TEXT, pd.RangeIndex(N)], ids=["text", "range"])
@pytest.mark.parametrize("container", ["series", "arrow", "xarray"])
def test_strata_are_aligned_with_separate_samples(ids, container):
    def run(samples, strata):
        return energy_distance(*samples, strata=strata, **FAST_OPTIONS)

    array_count, labels = (ORDERED[::2], ORDERED[1::2]), ORDERED // 4
    samples = [ROWS[container](X[rows], ids[rows]) for rows in array_count]
    names = {"run": run, "samples": samples, "strata": pd.Series(labels, ids)}
    expected = run([X[rows] for rows in array_count], labels[np.concatenate(array_count)])
    code = get_hints("run(samples, strata)", names)["by id"]
    names["samples"] = [create_frame(X[rows], ids[rows]) for rows in array_count]
    assert_equal_fields(run_with_hint(code, "run(samples, strata)", names), expected)


def test_strata_are_checked_against_samples_with_ids():
    strata, first = pd.Series(ORDERED % 2, TEXT), pd.Series(X[:6], TEXT[:6])
    expected = energy_distance(X[:6], X[6:], strata=ORDERED % 2, **FAST_OPTIONS)
    for second in X[6:], pd.Series(X[6:]):
        assert_equal_fields(energy_distance(first, second, strata=strata, **FAST_OPTIONS), expected)
        with pytest.raises(ValueError, match="different ids"):
            energy_distance(second, first, strata=strata)
        names = {
            "run": energy_distance,
            "a": second,
            "b": first,
            "strata": strata,
            "FAST_OPTIONS": FAST_OPTIONS,
        }
        call = "run(a, b, strata=strata, **FAST_OPTIONS)"
        result = run_with_hint(get_hints(call, names)["by position"], call, names)
        assert_equal_fields(
            result, energy_distance(X[6:], X[:6], strata=ORDERED % 2, **FAST_OPTIONS)
        )


def test_strata_of_one_sample_length_get_pairing_hint():
    with pytest.raises(ValueError, match="strata has 12 rows but samples has 24") as caught:
        energy_distance(X, Y, strata=ORDERED)
    call, names = "run(X, Y, strata=strata)", {"run": energy_distance, "X": X, "Y": Y}
    result = run_with_hint(re.search("`(.*)`", str(caught.value))[1], call, names)
    assert_equal_fields(result, energy_distance(X, Y, strata=np.tile(ORDERED, 2)))
    assert result.calibration == "exact"


def test_valid_pairings_pass():
    table = pd.DataFrame({"x": X, "y": Y, "g": G}, TEXT)
    split = table.reset_index(drop=True).iloc[SHUFFLED[:8]]
    resampled = table.iloc[SHUFFLED // 2]
    incomplete = table.set_axis(TEXT.where(ORDERED != 3))
    for x, y in (
        (split.x, pd.Series(Y[SHUFFLED[:8]])),
        (resampled.x, resampled.y),
        (incomplete.x, incomplete.y.copy()),
    ):
        expected = distance_covariance(x.to_numpy(), y.to_numpy(), **FAST_OPTIONS)
        assert_equal_fields(distance_covariance(x, y, **FAST_OPTIONS), expected)
    # An embedding without ids beside the table that describes its rows, as `obsm` is beside `obs`.
    expected = energy_distance(X, groups=G, **FAST_OPTIONS)
    for embedding in X[:, None], pd.DataFrame(X):
        assert_equal_fields(energy_distance(embedding, groups=table.g, **FAST_OPTIONS), expected)
    # Separate samples are not paired.
    assert_equal_fields(
        energy_distance(table.x[:6], pd.Series(X[6:], TEXT[5::-1]), **FAST_OPTIONS), expected
    )


@pytest.mark.parametrize("ids", [TEXT, INTEGERS, INTEGERS / 8, DAYS, ZONED], ids=range(5))
def test_matrix_from_csv_passes(ids):
    text = pd.DataFrame(compute_distances(X), ids, ids).to_csv()
    matrix = pd.read_csv(io.StringIO(text), index_col=0)
    result = energy_distance(matrix, groups=pd.Series(G, ids), metric="precomputed")
    assert result.pvalue == energy_distance(X, groups=G).pvalue
