"""Column screens between groups match single calls, for sparse tables and any control."""

import os
import pickle
import runpy
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from scipy import sparse

import distkern
from distkern import screen
from distkern.equality import energy_distance

from .support import replay
from .support.assertions import approx, assert_same_screen
from .support.catalog import equality_tests

FIXED_RESAMPLING = {"n_resamples": 699, "stop_after": 20, "rng": 7}
N = 90


def create_edge_case_columns(n, seed=0):
    """Counts, mixed signs, ties, outliers and extreme scales. Some columns depend on row % 3."""
    rng = np.random.default_rng(seed)
    is_shifted, noise = np.arange(n) % 3 == 0, rng.standard_normal((9, n))
    counts = rng.poisson(0.3 + is_shifted * np.array([[0], [0.3], [2]]))
    is_nonzero = rng.random((9, n)) < 0.4
    outlier_column = np.where(np.arange(n) == 5, 1e13, noise[3] * is_nonzero[3])
    return np.column_stack(
        [
            *np.log1p(counts / rng.lognormal(0, 0.3, n)),
            counts[1],
            counts[1] > 0,
            -1.0 * counts[2],
            (noise[0] + is_shifted) * is_nonzero[0],
            noise[1] + 0.5 * is_shifted,
            1e9 + noise[2].round(),
            outlier_column,
            np.where(is_nonzero[4], -999, noise[4] * 1e-9),
            1e-310 * counts[1],
            3e307 * np.sign(noise[5]) * is_nonzero[5],
            np.arange(n) == 7,
            np.zeros(n),
            np.full(n, 0.1),
        ]
    )


TABLE = create_edge_case_columns(N)
GROUPINGS = {
    "two": np.arange(N) % 3 == 0,
    "three equal": np.arange(N) % 3,
    "one row": np.arange(N) == 4,
    "seven unequal": np.random.default_rng(1).permutation(
        np.repeat(range(7), [1, 2, 4, 4, 11, 20, 48])
    ),
    "thirty": np.arange(N) // 3,
}
SEVEN_GROUPS = GROUPINGS["seven unequal"]
pytestmark = pytest.mark.filterwarnings("ignore:.*unattainable", "ignore:.*undecidable")


def assert_rows_match(result, singles):
    assert len(result) == len(singles)
    for field in ("n", "n_resamples", "calibration", "pvalue"):
        np.testing.assert_equal(list(getattr(result, field)), [getattr(s, field) for s in singles])
    assert result.statistic == approx([s.statistic for s in singles], 1e-14)
    for field, tolerance in {"effect_corrected": 1e-12, "zscore": 1e-2}.items():
        expected = [getattr(single, field) for single in singles]
        np.testing.assert_allclose(getattr(result, field), expected, rtol=tolerance, atol=tolerance)


def generate_comparisons(groups, control):
    """Each comparison's group and rows, in the order of separate samples."""
    for group in dict.fromkeys(groups.tolist()):
        others = groups != group if control is screen.REST else groups == control
        if group != control:
            yield group, np.r_[np.flatnonzero(groups == group), np.flatnonzero(others)]


def run_against_control(test, x, groups, control, **options):
    paired = {name: options.pop(name) for name in ("strata", "clusters") if name in options}
    return [
        test(
            x[rows],
            groups=groups[rows] == group,
            **options,
            **{k: v[rows] for k, v in paired.items()},
        )
        for group, rows in generate_comparisons(groups, control)
    ]


@pytest.mark.parametrize("groups", GROUPINGS.values(), ids=GROUPINGS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stop_after": None},
        {"calibration": "cycles"},
        {"calibration": "cycles", "stop_after": 200},
        {"calibration": "approximate"},
        {"calibration": None},
        {"strata": np.arange(N) // 20},
    ],
    ids=lambda options: "-".join(k if k == "strata" else f"{k}={v}" for k, v in options.items()),
)
def test_rows_match_single_calls(groups, options):
    options = FIXED_RESAMPLING | options
    result = screen.columns(sparse.csr_array(TABLE), groups=groups, **options)
    assert_rows_match(result, [energy_distance(x, groups=groups, **options) for x in TABLE.T])
    assert_same_screen(screen.columns(TABLE, groups=groups, **options), result)


@pytest.mark.parametrize("groups", [GROUPINGS["two"], SEVEN_GROUPS], ids=["two", "seven"])
def test_counts_match_replay_on_all_backends(groups):
    table, resampling = TABLE[:, :8], {"n_resamples": 299, "stop_after": None, "rng": 3}
    designs = [replay.create_plan("energy_distance", [x], groups=groups) for x in table.T]
    expected = [replay.run_monte_carlo(design, **resampling).pvalue for design in designs]
    for name in distkern.instruction_sets():
        with mock.patch.dict(os.environ, DISTKERN_SIMD=name):
            for workers in (1, 2):
                result = screen.columns(
                    sparse.csc_array(table), groups=groups, workers=workers, **resampling
                )
                assert result.pvalue == approx(expected, 1e-14), name


@pytest.mark.parametrize(
    "options", [{}, {"calibration": "approximate"}], ids=["auto", "approximate"]
)
def test_long_columns_match_single_calls(options):
    """Upper bounds decide most resamples of the columns with strong effects."""
    table, groups = (
        create_edge_case_columns(2500)[:, :9],
        np.arange(2500) % 6 // 2 + (np.arange(2500) % 50 == 0),
    )
    result = screen.columns(sparse.csc_array(table), groups=groups, **FIXED_RESAMPLING | options)
    assert_rows_match(
        result, [energy_distance(x, groups=groups, **FIXED_RESAMPLING | options) for x in table.T]
    )
    assert not options or "approximate" in result.calibration


@pytest.mark.parametrize("control", [6, 2, screen.REST], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"calibration": "cycles"}, {"strata": np.arange(N) % 2}, {"confidence_level": 0.9}],
    ids=["plain", "cycles", "strata", "interval"],
)
def test_columns_against_control_match_single_calls(control, options):
    table, options = TABLE[:, [1, 2, 4, 6, 7, 14]], FIXED_RESAMPLING | options
    groups = np.where(SEVEN_GROUPS == 0, 1, SEVEN_GROUPS) if "strata" in options else SEVEN_GROUPS
    result = screen.columns(sparse.csr_array(table), groups=groups, control=control, **options)
    singles = [
        s
        for x in table.T
        for s in run_against_control(energy_distance, x, groups, control, **options)
    ]
    assert_rows_match(result, singles)
    assert result.effect == approx([single.energy[0, 1] for single in singles], 1e-14)
    compared = [group for group, _ in generate_comparisons(groups, control)]
    assert result.first == tuple(np.repeat(range(6), len(compared)))
    assert result.second == tuple(compared * 6)


@equality_tests
@pytest.mark.parametrize("control", [1, screen.REST], ids=str)
@pytest.mark.parametrize("options", [{}, {"clusters": np.arange(N) % 18}], ids=["rows", "clusters"])
def test_all_equality_tests_accept_control(test, control, options):
    table, groups, options = (
        TABLE[:, [1, 2, 6]],
        GROUPINGS["three equal"],
        FIXED_RESAMPLING | options,
    )
    settings = {"control": control, "test": test.name, **options}
    result = screen.columns(sparse.csr_array(table), groups=groups, **settings)
    assert_rows_match(
        result,
        [s for x in table.T for s in run_against_control(test, x, groups, control, **options)],
    )
    result = screen.groups(table, groups, **settings)
    assert_rows_match(result, run_against_control(test, table, groups, control, **options))
    assert set(result.second) == {control}
    assert_same_screen(screen.groups(sparse.csr_array(table), groups, **settings), result)


def test_rest_sentinel_keeps_identity_after_pickling():
    assert pickle.loads(pickle.dumps(screen.REST)) is screen.REST
    groups = np.repeat(["REST", "a", "b"], 30)
    assert screen.groups(TABLE[:, 0], groups, control="REST", **FIXED_RESAMPLING).first == (
        "a",
        "b",
    )


@pytest.mark.parametrize("control", [None, 6, screen.REST], ids=str)
def test_missing_rows_are_omitted_per_column(control):
    table, groups = (
        TABLE[:, :4].copy(),
        np.where(np.arange(N) == 11, np.nan, np.maximum(SEVEN_GROUPS, 3)),
    )
    table[[3, 40], 1] = np.nan
    options = FIXED_RESAMPLING | {"nan_policy": "omit"}
    result = screen.columns(sparse.csr_array(table), groups=groups, control=control, **options)
    table, groups = np.delete(table, 11, 0), np.delete(groups, 11)
    if control is None:
        singles = [energy_distance(x, groups=groups, **options) for x in table.T]
    else:
        singles = [
            s
            for x in table.T
            for s in run_against_control(energy_distance, x, groups, control, **options)
        ]
    assert_rows_match(result, singles)


def create_noncanonical_sparse(kind, dtype, index_type):
    """Returns a sparse table with unsorted indices, explicit zeros and duplicate entries."""
    rng = np.random.default_rng(2)
    major_count, width = (N, 5) if kind is sparse.csr_array else (5, N)
    starts = np.r_[0, np.sort(rng.integers(0, 300, major_count - 1)), 300]
    values = rng.integers(0 if np.dtype(dtype).kind in "bu" else -2, 3, 300)
    values = values / 10 if np.dtype(dtype).kind == "f" else values * 60
    table = kind((values.astype(dtype), rng.integers(0, width, 300), starts), shape=(N, 5))
    table.indices, table.indptr = table.indices.astype(index_type), starts.astype(index_type)
    return table


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize("dtype", list("?bBhHiIlLfdg"))
def test_noncanonical_sparse_table_matches_dense(kind, dtype):
    table = create_noncanonical_sparse(kind, dtype, np.int32 if dtype in "?bhifg" else np.int64)
    before = [array.copy() for array in (table.data, table.indices, table.indptr)]
    dense = table.copy().toarray()
    if dtype == "g":
        dense = kind((table.data.astype(float), *before[1:]), shape=table.shape).toarray()
    with ThreadPoolExecutor(1) as threads:
        for run in (
            lambda table, **execution: screen.columns(
                table, groups=SEVEN_GROUPS, **FIXED_RESAMPLING, **execution
            ),
            lambda table, **execution: screen.columns(
                table, SEVEN_GROUPS, n_resamples=49, rng=7, **execution
            ),
            lambda table, **execution: screen.pairs(table, calibration=None, **execution),
        ):
            assert_same_screen(run(table), run(dense))
            assert_same_screen(run(table, executor=threads), run(dense))
    np.testing.assert_equal([table.data, table.indices, table.indptr], before)


def test_integer_labels_beyond_float64_stay_distinct():
    table = (TABLE[:, 3:4] > 0) * (2**60 + np.arange(N)[:, None] % 3)
    options = {"groups": GROUPINGS["two"], "metric": "discrete", **FIXED_RESAMPLING}
    assert_same_screen(*(screen.columns(t, **options) for t in (sparse.csr_array(table), table)))


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize(
    "design", [{"groups": SEVEN_GROUPS}, {"target": SEVEN_GROUPS}], ids=["groups", "target"]
)
def test_invalid_entries_are_rejected_with_position(kind, design):
    for value, message in {np.nan: "missing", -np.inf: "infinite"}.items():
        table = TABLE[:, :6].copy()
        table[9, 1] = table[7, 4] = value
        with pytest.raises(ValueError, match=f"{message}.* row 7, column 4"):
            screen.columns(kind(table), **design)
    for part, index, value in [("indices", 3, -1), ("indices", 3, N), ("indptr", 2, 10**6)]:
        table = kind(TABLE)
        getattr(table, part)[index] = value
        with pytest.raises(ValueError, match="not a valid sparse matrix"):
            screen.columns(table, **design)
    with pytest.raises(TypeError, match="real numbers"):
        screen.columns(kind(TABLE * 1j), **design)
    with pytest.raises(ValueError, match=r"rows but table has 80"):
        screen.columns(kind(TABLE[:80]), **design)
    with pytest.raises(ValueError, match="looks like a matrix of distances"):
        screen.columns(kind(abs(TABLE[:, 7:8] - TABLE[:, 7])), **design)


def test_invalid_controls_are_rejected():
    with pytest.raises(TypeError, match="control"):
        screen.columns(TABLE, SEVEN_GROUPS, control=1)
    with pytest.raises(ValueError, match="control is 9"):
        screen.columns(TABLE, groups=SEVEN_GROUPS, control=9)
    for run in (screen.columns, screen.groups):
        with pytest.raises(ValueError, match="two distinct labels"):
            run(TABLE, groups=np.zeros(N), control=screen.REST)
    huge = sparse.csr_array((10**4, 10**7))
    with pytest.raises(MemoryError, match="max_memory"):
        screen.groups(huge, np.arange(10**4) % 3, control=screen.REST, max_memory=1 << 30)


@pytest.fixture(scope="module")
def expression_data():
    rng = np.random.default_rng(0)
    groups = rng.choice(4, 3000, p=[0.1, 0.2, 0.3, 0.4])
    rates = 0.1 + 0.1 * np.outer(groups == 0, np.arange(300) % 10 == 0)
    return sparse.csr_array(rng.poisson(rates) * rng.random(rates.shape, np.float32)), groups


@pytest.mark.parametrize("control", [None, 1, screen.REST], ids=str)
def test_low_memory_limit_preserves_result(expression_data, control):
    """The table is split into chunks, and most permutations are regenerated for each chunk."""
    options = {
        "groups": expression_data[1],
        "control": control,
        **FIXED_RESAMPLING,
        "n_resamples": 2999,
    }
    result = screen.columns(expression_data[0], **options)
    assert result.n_resamples.max() == 2999
    assert_same_screen(screen.columns(expression_data[0], max_memory=3 << 20, **options), result)


def test_sparse_table_is_not_copied(expression_data):
    table, groups = expression_data
    tracemalloc.start()
    screen.columns(table, groups=groups, calibration=None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.indices.nbytes


def test_progress_callback_error_stops_resampling(expression_data):
    with (
        mock.patch("distkern._call.Progress") as progress,
        pytest.raises(KeyboardInterrupt),
    ):
        progress.return_value.__exit__.return_value = False
        progress.return_value.__enter__.return_value.side_effect = KeyboardInterrupt
        screen.columns(
            expression_data[0], groups=expression_data[1], n_resamples=10**9, stop_after=None
        )


def test_marker_example_finds_simulated_genes():
    names = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "marker_genes.py"))
    best = names["significant"].groupby("type").head(1)
    assert dict(zip(best["type"], best["gene"], strict=True)) == {"B": 0, "T": 1, "NK": 2}
    by_cell, by_donor = (names[name].pvalue_adjusted <= 0.05 for name in ("by_cell", "by_donor"))
    assert by_donor[3]
    assert by_donor.sum() <= 2 < by_cell.sum()


@pytest.mark.parametrize("sizes", [[900, 900], [600] * 3, [900, 600, 250, 50]], ids=str)
def test_rare_exceedances_match_single_calls(sizes):
    """P-values near 1 / n_resamples, where upper bounds decide only some batches."""
    rng, groups = np.random.default_rng(0), np.repeat(range(len(sizes)), sizes)
    shifts = np.outer(groups == 0, np.linspace(0.18, 0.38, 11))
    table = np.maximum(rng.standard_normal((len(groups), 1)) + shifts, 0)
    options = {"groups": groups, "n_resamples": 3999, "stop_after": 20, "rng": 7}
    singles = [energy_distance(x, **options) for x in table.T]
    assert_rows_match(screen.columns(table, **options), singles)
    assert any(0 < single.exceedances < 8 for single in singles)
