"""Less common numeric containers, invalid containers, and column names."""

import array
import io
import subprocess
import sys
from decimal import Decimal
from itertools import count, permutations

import dask.array
import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from scipy import sparse
from scipy.spatial.distance import pdist, squareform

from distkern import screen
from distkern._validation import ArgumentReader
from distkern.equality import energy_distance, mmd
from distkern.independence import distance_covariance

from .support.assertions import assert_equal_fields
from .support.catalog import CALLS, FAST_OPTIONS, GROUPED_CALLS, parametrize_cases
from .support.containers import skbio

pa = pytest.importorskip("pyarrow")

N = 16
X = np.random.default_rng(4).integers(0, 9, (N, 3)).astype(float)
Y, G = np.arange(N) % 5.0, np.arange(N) % 2
WITH_NAN = np.where(np.arange(N * 3).reshape(N, 3) == 7, np.nan, X)
NAMED = dict(zip("abc", X.T, strict=True))
D = squareform(pdist(X))


class DLPackTensor:
    """Implements only the DLPack protocol."""

    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


class FakeAnnData:
    """Like an AnnData: it has a length, and indexing returns another AnnData."""

    obs = obsm = X = None
    shape = (N, 3)

    def __len__(self):
        return N

    def __getitem__(self, row):
        raise AssertionError("its rows must not be iterated")


def replace_nan_with_none(x):
    return [[None if np.isnan(v) else v for v in row] for row in x.tolist()]


# Each takes an array that may hold NaN.
CONTAINERS = {
    "dict": lambda x: dict(zip("abc", x.T, strict=True)),
    "structured": lambda x: np.rec.fromarrays(x.T),
    "structured-vector": lambda x: np.array([(row[0], row[1:]) for row in x], "f4, 2f8"),
    "records": lambda x: [
        dict(sorted(zip("abc", row, strict=True), reverse=k % 2)) for k, row in enumerate(x)
    ],
    "tuples": lambda x: list(map(tuple, replace_nan_with_none(x))),
    "rows": list,
    "masked-rows": lambda x: list(np.ma.masked_array(np.nan_to_num(x).astype(int), np.isnan(x))),
    "masked-entries": lambda x: [list(row) for row in np.ma.masked_invalid(x)],
    "series-rows": lambda x: [row for _, row in pd.DataFrame(x).iterrows()],
    "matrix": np.matrix,
    "dlpack": lambda x: DLPackTensor(x.copy()),
    "dask": dask.array.from_array,
    "xarray": xr.DataArray,
    "dataset": lambda x: xr.Dataset({"a": ("row", x[:, 0]), "b": (("row", "k"), x[:, 1:])}),
    "narwhals": lambda x: nw.from_native(pl.DataFrame(x)),
    "pandas-vectors": lambda x: pd.Series(list(x)),
    "pandas-tuples": lambda x: pd.Series(list(map(tuple, x))),
    "pandas-vector-column": lambda x: pd.DataFrame({"a": x[:, 0], "b": x[:, 1:].tolist()}),
    "pandas-repeated-names": lambda x: pd.DataFrame(x, columns=list("aab")).astype({"b": "int8"}),
    "pandas-sparse": lambda x: pd.DataFrame(x).astype(pd.SparseDtype(float, 0)),
    "pandas-categorical": lambda x: pd.DataFrame(x).astype("category"),
    "pandas-arrow-lists": lambda x: pd.Series(
        replace_nan_with_none(x), dtype=pd.ArrowDtype(pa.list_(pa.int8()))
    ),
    "pandas-filtered-arrow": lambda x: pa.Table.from_pandas(pd.DataFrame(x, np.arange(N) ** 2)),
    "polars-array": lambda x: pl.Series(x),
    "polars-list": lambda x: pl.DataFrame({"a": x[:, 0], "b": replace_nan_with_none(x[:, 1:])}),
    "polars-struct": lambda x: pl.DataFrame(x).to_struct(),
    "polars-decimal": lambda x: pl.DataFrame(x).fill_nan(None).cast(pl.Decimal(9, 2)),
    "arrow-repeated-names": lambda x: pa.table(list(x.T), list("aab")),
    "arrow-sliced-lists": lambda x: pa.array(
        [[1, 2, 3], *replace_nan_with_none(x)], pa.list_(pa.float32(), 3)
    )[1:],
    "arrow-tensor": lambda x: pa.FixedShapeTensorArray.from_numpy_ndarray(x.copy()),
}


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@parametrize_cases(CONTAINERS)
def test_numeric_containers_match_arrays(case):
    for x in X, WITH_NAN:
        container = case(x)
        for name, call in CALLS.items():
            y = G if name in GROUPED_CALLS else Y
            assert_equal_fields(
                call(container, y, nan_policy="omit"), call(x, y, nan_policy="omit")
            )


@parametrize_cases(
    {
        "array": array.array("d", Y),
        "memoryview": memoryview(Y),
        "index": pd.Index(Y),
        "arrow": pa.array(Y),
        "half": pa.array(Y.astype(np.float16)),
        "scalars": [np.array(y) for y in Y],
        "decimals": list(map(Decimal, Y)),
        "sparse": pd.arrays.SparseArray(Y, fill_value=0),
    }
)
def test_single_column_containers_match_arrays(case):
    assert_equal_fields(
        distance_covariance(X, case, **FAST_OPTIONS), distance_covariance(X, Y, **FAST_OPTIONS)
    )


@pytest.mark.parametrize("wrap", [list, pd.Series, pl.Series, pa.array])
def test_null_vector_is_missing_row(wrap):
    container = wrap([None, *X[1:].tolist()])
    result = distance_covariance(container, Y, nan_policy="omit", **FAST_OPTIONS)
    assert_equal_fields(result, distance_covariance(X[1:], Y[1:], **FAST_OPTIONS))
    with pytest.raises(ValueError, match="x is not a rectangular table"):
        distance_covariance(wrap([[1.0], *X[1:].tolist()]), Y)


DATES = np.arange(N).astype("datetime64[ns]")
SAVED = pd.DataFrame(NAMED).to_csv()


@parametrize_cases(
    {
        "annotated": (FakeAnnData(), r"\.obsm"),
        "lazy": (pl.LazyFrame(NAMED), r"\.collect\(\)"),
        "endless": (count(), r"pass `list\("),
        "object": (object(), "type object"),
        "path": ("data.csv", "type str"),
        "ragged-dict": ({"a": Y, "b": Y[1:]}, "rectangular"),
        "nested": ([[[1.0, 2.0]]] * N, "dimensions"),
        "nested-polars": (pl.Series([[[1.0, 2.0]]] * N), "dimensions"),
        "shuffled-series": (
            [pd.Series(row, np.roll([0, 1, 2], k)) for k, row in enumerate(X)],
            "indexes",
        ),
        "masked-dates": (np.ma.masked_array(DATES, G), "real numbers"),
        "categorical-dates": (pd.Categorical(DATES), "real numbers"),
        "arrow-dates": (pa.table({"a": Y, "when": DATES}), "column 'when'"),
        "numbers-as-text": (pl.Series(Y).cast(pl.String), "real numbers"),
        "stored-index": (pd.DataFrame({"a": Y, "__index_level_0__": range(N)}), "row ids"),
        "all-null-dictionary": (pa.array(pd.Categorical([None] * N, ["a"])), "missing value"),
        "empty-dictionary": (pa.chunked_array([], pa.dictionary(pa.int8(), pa.string())), "rows"),
        "saved-index": (pd.read_csv(io.StringIO(SAVED)), "index_col=0"),
        "saved-index-polars": (pl.read_csv(io.StringIO(SAVED)), "row ids"),
    }
)
def test_invalid_containers_are_rejected(case):
    container, message = case
    for name, call in CALLS.items():
        if name == "screen-pairs" and message in ("missing value", "rows"):
            # One column has no pairs to test.
            continue
        with pytest.raises((TypeError, ValueError), match=message):
            call(container, G if name in GROUPED_CALLS else Y)


@parametrize_cases(
    {
        "pandas": pd.DataFrame(NAMED),
        "polars": pl.DataFrame(NAMED).cast({"a": pl.Int8}),
        "arrow": pa.table(NAMED),
    }
)
def test_empty_frames_are_rejected(case):
    for empty in case[:0], (case[[]] if isinstance(case, pd.DataFrame) else case.select([])):
        with pytest.raises(ValueError):
            distance_covariance(empty, empty)


def test_column_kinds_are_inferred_from_any_container():
    columns = {"a": [1, None], "b": [0.5, None], "c": [Decimal(1), None], "d": [True, None]}
    columns |= {"e": ["x", None]}
    arrow = pa.table(columns)
    frames = pl.DataFrame(columns), arrow, arrow.to_pandas(types_mapper=pd.ArrowDtype)
    for container in columns, list(map(list, zip(*columns.values(), strict=True))), *frames:
        kinds = [
            column.kind for column in ArgumentReader().read_table(container, "given").get_columns()
        ]
        assert kinds == ["integer", "float", "float", "label", "label"]
    for container in pd.Categorical([1, 2]), pa.array([1, 2]).dictionary_encode():
        assert ArgumentReader().read_table(container, "given").get_columns()[0].kind == "label"


def test_screen_reports_column_names_of_any_container():
    for container in NAMED, pa.table(NAMED), xr.DataArray(X, {"k": list("abc")}, ("row", "k")):
        assert screen.columns(container, Y, calibration=None).first == ("a", "b", "c")
    nested = CONTAINERS["polars-list"](X)
    assert screen.pairs(nested, calibration=None).names == ("a", "b[0]", "b[1]")


PAIRS = pd.DataFrame(D).where(np.tri(N, k=-1, dtype=bool)).stack().dropna()


@parametrize_cases(
    {
        "sparse": (sparse.csr_array(np.where(D < 5, D, 0)), "sparse"),
        "sparse-frame": (pd.DataFrame(D).astype(pd.SparseDtype(float, 0)), "sparse"),
        "pairs": (PAIRS, "indexed by pairs"),
        "tuples": (PAIRS.set_axis(PAIRS.index.to_flat_index()), "indexed by pairs"),
        "text": (PAIRS.set_axis(PAIRS.index.map("{0[0]}-{0[1]}".format)), "indexed by pairs"),
        "xarray": (xr.DataArray(PAIRS), "indexed by pairs"),
        "sorted": (pd.Series(pdist(X)).sort_values(), "indexed by pairs"),
    }
)
def test_invalid_precomputed_containers_are_rejected(case):
    container, message = case
    for call in (
        lambda: energy_distance(container, groups=G, metric="precomputed"),
        lambda: mmd(container, groups=G, kernel="precomputed"),
        lambda: screen.groups(container, G, metric="precomputed"),
        lambda: screen.columns(X, container, metric=("euclidean", "precomputed")),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_precomputed_containers_match_arrays():
    groups = pd.Series(G, [f"s{k}" for k in range(N)])
    expected = energy_distance(D, groups=G, metric="precomputed", **FAST_OPTIONS)
    containers = [pd.Series(pdist(X)), pl.Series(pdist(X)), pl.DataFrame(D), pd.Series(list(D))]
    for container in containers + ([skbio.DistanceMatrix(D, groups.index)] if skbio else []):
        result = energy_distance(container, groups=groups, metric="precomputed", **FAST_OPTIONS)
        assert (result.pvalue, result.statistic) == (
            expected.pvalue,
            pytest.approx(expected.statistic),
        )


def test_float32_matrix_keeps_its_tolerance_in_any_frame():
    rounded = (D * (1 + 5e-7 * np.tri(N))).astype(np.float32)
    expected = energy_distance(rounded, groups=G, metric="precomputed", **FAST_OPTIONS)
    for container in pl.DataFrame(rounded), pd.DataFrame(rounded).astype("Float32"):
        assert_equal_fields(
            energy_distance(container, groups=G, metric="precomputed", **FAST_OPTIONS), expected
        )


def test_names_are_matched_between_all_samples_in_any_order():
    a, b, c = X[:5, :2], X[5:10, :2] * [1, 9], X[10:, :2] * [1, 9]
    samples = [
        pd.DataFrame(a, columns=["p", "q"]),
        pl.DataFrame(b, ["x", "y"]),
        pa.table({"y": c[:, 1], "x": c[:, 0]}),
    ]
    expected = energy_distance(a, b, c, calibration=None).statistic
    for order in permutations(samples):
        assert energy_distance(*order, calibration=None).statistic == pytest.approx(expected)
    for order in permutations([*samples[:2], pd.DataFrame(c, columns=["y", "z"])]):
        with pytest.raises(ValueError, match="column names"):
            energy_distance(*order)


def test_names_match_across_types_and_containers():
    first, expected = pd.DataFrame(X[:8]), energy_distance(X[:8], X[8:], **FAST_OPTIONS)
    reordered = {str(k): X[8:, k] for k in (2, 0, 1)}
    for second in reordered, pl.DataFrame(reordered), pl.DataFrame(reordered).to_struct():
        assert_equal_fields(energy_distance(first, second, **FAST_OPTIONS), expected)
    with pytest.raises(ValueError, match="column names"):
        energy_distance(*(pd.DataFrame(X, columns=list(names)) for names in ("aab", "aba")))


def test_frame_libraries_are_imported_lazily():
    code = (
        "import sys, distkern; "
        "distkern.equality.energy_distance([[1], [2], [3], [4]], groups=iter('aabb')); "
        "print({'narwhals', 'pandas', 'polars', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
