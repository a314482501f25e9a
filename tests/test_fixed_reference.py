"""`Reference.test` and screens with a control match the single call."""

import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.spatial.distance import pdist

from distkern import _core, equality, screen
from distkern.equality import Reference

from .support.assertions import (
    approx,
    assert_matches_replay,
    assert_same_null,
    assert_same_screen,
    run_on_all_backends,
)
from .support.catalog import CORE_TESTS
from .support.replay import create_plan, run_monte_carlo

NAMES = ["energy_distance", "mmd"]
RESAMPLING = {"n_resamples": 199, "rng": 7}
reference_tests = pytest.mark.parametrize("name", NAMES)


def create_samples(n=150, m=21, width=6, shift=0.2):
    rng = np.random.default_rng([n, m, width])
    return rng.standard_normal((n, width)), rng.standard_normal((m, width)) + shift


def assert_equal_results(result, expected, approximate_fields=()):
    """Compares every field. The summation order differs, so floats agree to rounding."""
    assert type(result) is type(expected)
    for field in dataclasses.fields(expected):
        actual, expected_value = getattr(result, field.name), getattr(expected, field.name)
        if field.name == "null_distribution":
            if len(expected_value):
                assert_same_null(actual, expected_value)
        elif np.asarray(expected_value).dtype.kind != "f" or "pvalue" in field.name:
            np.testing.assert_equal(actual, expected_value, field.name)
        else:
            atol = 1e-12 * np.abs(np.nan_to_num(expected_value)).max(initial=0)
            rtol = 0.9 if field.name in approximate_fields else 1e-9
            np.testing.assert_allclose(actual, expected_value, rtol, atol, err_msg=field.name)


def assert_matches_single_call(name, rows, batch, measure=None, approximate_fields=(), **options):
    measure, options = measure or {}, RESAMPLING | options
    policy = {"nan_policy": options.get("nan_policy", "raise")}
    reference = Reference(rows, name, **measure, **policy)
    bandwidth = {"bandwidth": reference.bandwidth} if name == "mmd" else {}
    expected = getattr(equality, name)(rows, batch, **measure | bandwidth, **options)
    for instance in (reference, pickle.loads(pickle.dumps(reference))):
        assert_equal_results(instance.test(batch, **options), expected, approximate_fields)
    return expected


@reference_tests
@pytest.mark.parametrize(
    "shape", [(2, 2, 2), (4, 3, 2), (150, 16, 1), (40, 90, 3), (300, 33, 70), (1100, 5, 4)], ids=str
)
def test_every_field_matches_single_call(name, shape):
    assert_matches_single_call(name, *create_samples(*shape), confidence_level=0.9)


@reference_tests
@pytest.mark.parametrize("stop_after", [None, 10])
def test_many_permutations_switch_to_pooled_matrix(name, stop_after):
    options = {"calibration": "monte-carlo", "n_resamples": 2500, "stop_after": stop_after}
    result = assert_matches_single_call(name, *create_samples(500, 40, 80, 0.08), **options)
    assert result.n_resamples > 300


@reference_tests
def test_every_backend_matches_replay(name):
    rows, batch = create_samples(130, 19)
    measure = {"bandwidth": 2.0} if name == "mmd" else {}
    expected = run_monte_carlo(
        create_plan(name, (rows, batch), **measure), stop_after=None, **RESAMPLING
    )
    for result in run_on_all_backends(Reference(rows, name, **measure).test, batch, **RESAMPLING):
        assert_matches_replay(result, expected)


@reference_tests
@pytest.mark.parametrize(
    "options",
    [
        {"calibration": None},
        {"stop_after": 3},
        {"strata": np.arange(171) % 3},
        {"strata": np.r_[np.nan, np.arange(170) % 3], "nan_policy": "omit"},
        {"max_memory": 1 << 18},
    ],
    ids=lambda options: "+".join(options),
)
def test_keywords_match_single_call(name, options):
    assert_matches_single_call(name, *create_samples(), **options)


@pytest.mark.parametrize(
    ("name", "measure"),
    [
        ("energy_distance", {"metric": "cosine"}),
        ("energy_distance", {"exponent": 0.5}),
        ("mmd", {"metric": "cosine", "kernel": "laplacian"}),
        ("mmd", {"bandwidth": 0.7}),
        ("mmd", {"bandwidth": 1e30}),
        ("mmd", {"bandwidth": {1.0, 3.0}}),
        ("mmd", {"bandwidth": "adaptive"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("scale", [1, 40])
def test_measures_match_single_call(name, measure, scale):
    rows, batch = create_samples()
    # Rescaling by a factor that is not a power of two increases the rounding error bound.
    approximate_fields = ("statistic_error", "energy_error") if "exponent" in measure else ()
    assert_matches_single_call(name, rows, scale * batch, measure, approximate_fields)


@reference_tests
@pytest.mark.parametrize("outlier", [1e-300, 1e4, 1e9, 1e12, 1e290])
@pytest.mark.parametrize("sample_index", [0, 1])
def test_outlier_in_either_sample_matches_single_call(name, outlier, sample_index):
    arrays = create_samples()
    arrays[sample_index][3, 2] = outlier
    assert_matches_single_call(name, *arrays)


@reference_tests
@pytest.mark.parametrize("constant", [1, 5])
@pytest.mark.parametrize("batch_varies", [False, True])
def test_constant_reference_columns_match_single_call(name, constant, batch_varies):
    rows, batch = create_samples()
    rows[:, :constant] = 2
    batch[int(batch_varies) :, :constant] = 2
    assert_matches_single_call(name, rows, batch)


def test_constant_reference_requires_explicit_bandwidth():
    rows, batch = np.ones((30, 3)), create_samples(width=3)[1]
    assert assert_matches_single_call("energy_distance", rows, 1e-200 * batch).pvalue == 1 / 200
    assert assert_matches_single_call("energy_distance", rows, rows[:5]).pvalue == 1
    assert_matches_single_call("mmd", rows, batch, {"bandwidth": 1})
    with pytest.raises(ValueError, match=r"bandwidth must be a number.*all equal"):
        Reference(rows, "mmd")


@pytest.mark.parametrize("rounded", [False, True])
def test_single_row_batch_uses_exact_calibration(rounded):
    rows, batch = (x.round() if rounded else x for x in create_samples(180, 1, 2))
    result = assert_matches_single_call("energy_distance", rows, batch)
    # A single row's statistic grows with its sum of distances to all rows.
    pooled = np.vstack([rows, batch])
    sums = np.linalg.norm(pooled[:, None] - pooled, axis=2).sum(axis=1)
    assert result.calibration == "exact"
    assert result.pvalue == approx(np.mean(sums >= sums[-1] * (1 - 1e-12)))


@reference_tests
def test_auto_never_selects_cycles(name):
    rows, batch = (
        create_samples(3600, 2900, 2) if name == "energy_distance" else create_samples(300, 250, 2)
    )
    assert getattr(equality, name)(rows, batch, n_resamples=499).calibration == "cycles"
    assert Reference(rows, name).test(batch, n_resamples=499).calibration == "monte-carlo"


def test_bandwidth_depends_only_on_reference():
    rows, batch = create_samples(shift=5)
    reference, median = Reference(rows, "mmd"), np.median(pdist(rows))
    assert (
        reference.test(batch, **RESAMPLING).bandwidths
        == (reference.bandwidth,)
        == (approx(median),)
    )
    grid = sorted(Reference(rows, "mmd", bandwidth="adaptive").bandwidth)
    assert grid == approx(median * 2.0 ** np.arange(-5, 2))
    assert Reference(rows).bandwidth is None


@reference_tests
def test_omitted_rows_keep_witness_indices(name):
    rows, batch = create_samples()
    rows[4, 0] = batch[2, 1] = np.nan
    witness = assert_matches_single_call(name, rows, batch, nan_policy="omit").witness
    assert np.flatnonzero(np.isnan(witness)).tolist() == [4, 152]


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_columns_are_matched_by_name(frame):
    rows, batch = create_samples(width=3)
    reference = pickle.loads(pickle.dumps(Reference(frame(dict(zip("abc", rows.T, strict=True))))))
    columns, expected = dict(zip("abc", batch.T, strict=True)), reference.test(batch, **RESAMPLING)
    assert_equal_results(
        reference.test(frame({k: columns[k] for k in "cab"}), **RESAMPLING), expected
    )
    with pytest.raises(ValueError, match="the reference and batch share column names"):
        reference.test(frame(dict(zip("bcd", batch.T, strict=True))))


@reference_tests
@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_label_codes_are_consistent_across_batches(name, frame):
    def create_table(n, label_count):
        codes = np.random.default_rng(n).integers(label_count, size=(3, n))
        words = np.array(["new", "b", "c", "a"])[3 - codes[0]].tolist()
        times = np.datetime64("2020-01-01", "ns") + codes[2].astype("m8[ns]")
        return frame({"word": words, "id": 2**60 + codes[1], "time": times})

    assert_matches_single_call(
        name, create_table(120, 3), create_table(30, 4), {"metric": "discrete"}
    )


@reference_tests
def test_concurrent_calls_match_single_calls(name):
    rows, batch = create_samples(600, 160)
    reference, batches = Reference(rows, name), np.split(batch, 8) * 3
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda part: reference.test(part, **RESAMPLING), batches))
    bandwidth = {"bandwidth": reference.bandwidth} if name == "mmd" else {}
    for result, batch in zip(results, batches, strict=True):
        assert_equal_results(
            result, getattr(equality, name)(rows, batch, **bandwidth, **RESAMPLING)
        )


def test_reference_copies_rows_and_is_immutable():
    rows, batch = create_samples()
    # This batch's scale makes the test recompute distances from the stored rows.
    batch[0, 0], reference = 1e100, Reference(rows)
    expected = equality.energy_distance(rows, batch, **RESAMPLING)
    rows[:] = 0
    assert_equal_results(reference.test(batch, **RESAMPLING), expected)
    with pytest.raises(AttributeError, match="immutable"):
        reference.bandwidth = 1


def test_pickle_stores_sums_and_checks_version():
    rows, batch = create_samples()
    reference, restored = Reference(rows), Reference.__new__(Reference)
    *head, saved_rows, sums = reference.__getstate__()
    restored.__setstate__((*head, saved_rows, sums * np.r_[np.ones(3), np.full(len(sums) - 3, 2)]))
    within = [
        instance.test(batch, **RESAMPLING).mean_distances[0, 0]
        for instance in (reference, restored)
    ]
    assert within[1] == 2 * within[0]
    with pytest.raises(ValueError, match="damaged"):
        restored.__setstate__((*head, saved_rows, sums[:-1]))
    with pytest.raises(ValueError, match=f"pickled by distkern 0.0.1, not {_core.VERSION}"):
        restored.__setstate__(("0.0.1", *head[1:], saved_rows, sums))


ROWS, BATCH = create_samples(30, 8, 3)


@pytest.mark.parametrize(
    ("rows", "keywords", "message"),
    [
        (ROWS, {"metric": "standardized"}, "cannot be 'standardized'"),
        (pdist(ROWS), {"metric": "precomputed"}, "cannot be 'precomputed'"),
        (ROWS, {"test": "mmd", "kernel": "precomputed"}, "cannot be 'precomputed'"),
        (ROWS, {"test": "ball_divergence"}, "test must be"),
        (ROWS, {"test": "mmd", "exponent": 0.5}, "no keyword 'exponent'"),
        (ROWS, {"bandwidth": 2}, "no keyword 'bandwidth'"),
        (ROWS, {"n_resamples": 99}, "n_resamples"),
        (ROWS, {"exponent": 2}, "exponent"),
        (ROWS, {"test": "mmd", "bandwidth": -1}, "bandwidth"),
        (ROWS[:0], {}, "rows has too few rows.*minimum 1"),
        (ROWS[:1], {"test": "mmd"}, "rows has too few rows.*minimum 2"),
        (ROWS[:, :0], {"metric": "discrete"}, "rows has no columns"),
        ([1, np.nan, 2], {}, "rows has a missing value"),
        ([1, np.inf, 2], {"metric": "discrete"}, "rows has an infinite value"),
    ],
)
def test_invalid_references_are_rejected(rows, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Reference(rows, **keywords)


@pytest.mark.parametrize(
    ("batch", "keywords", "message"),
    [
        (BATCH[:, :2], {}, "batch has 2 columns but the reference has 3"),
        (BATCH[:1], {}, "batch has too few rows.*minimum 2"),
        (BATCH * [1, np.nan, 1], {}, "batch has a missing value"),
        (BATCH * [1, np.inf, 1], {}, "batch has an infinite value"),
        (0 * BATCH, {}, "batch .*row 0"),
        (BATCH, {"calibration": "cycles"}, "cycles.* not available for Reference"),
        (BATCH, {"calibration": "approximate"}, "approximate.* not available for Reference"),
        (BATCH, {"clusters": np.arange(38)}, "clusters is not available for Reference"),
        (BATCH, {"serial": True}, "serial"),
        (BATCH, {"strata": [0] * 7}, "strata has 7 rows but the reference with the batch has 38"),
        (BATCH, {"bandwidth": 1}, "unexpected keyword argument 'bandwidth'"),
    ],
)
def test_invalid_batches_are_rejected(batch, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Reference(ROWS, "mmd", metric="cosine").test(batch, **keywords)


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("energy_distance", {"confidence_level": 0.9}),
        ("energy_distance", {"exponent": 1.5, "calibration": "cycles"}),
        ("energy_distance", {"calibration": "approximate"}),
        ("energy_distance", {"metric": "discrete"}),
        ("mmd", {}),
        ("mmd", {"bandwidth": 2.0}),
        ("mmd", {"bandwidth": {0.5, 2.0}}),
    ],
    ids=str,
)
@pytest.mark.parametrize("width", [2, 60])
def test_screen_with_control_matches_single_calls(name, keywords, width):
    sizes = [2, 200, 17, 3, 70]
    groups = np.random.default_rng(0).permutation(np.repeat(np.arange(5), sizes))
    data = create_samples(len(groups), 1, width)[0].round(1)
    data[groups == 2] *= 3
    options = RESAMPLING | {"stop_after": 20} | keywords
    result = screen.groups(data, groups, control=1, test=name, **options)
    create_table = result.to_dict()
    singles = [
        CORE_TESTS[name](data[groups == g], data[groups == 1], **options)
        for g in create_table["first"]
    ]
    for field in ("pvalue", "n_resamples", "statistic", "effect_corrected", "zscore"):
        expected = [getattr(single, field) for single in singles]
        np.testing.assert_allclose(create_table[field], expected, 1e-9, 1e-12, err_msg=field)
    with ThreadPoolExecutor(2) as executor:
        distributed = screen.groups(
            data, groups, control=1, test=name, executor=executor, **options
        )
    assert_same_screen(distributed, result)
