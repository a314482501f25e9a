"""Arbitrary shapes, values, options and containers give a valid result or a clear error.

`FUZZ_SEEDS=5000` in the environment tries that many random calls of each form.
"""

import os
import pickle
import warnings
from datetime import date

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from distkern.equality import energy_distance
from distkern.independence import distance_correlation

from .support.assertions import assert_counts_match_enumeration, assert_counts_match_replay
from .support.catalog import core_tests
from .support.random_calls import FORMS, SCREEN_FORMS, RandomCall

SEEDS = range(int(os.environ.get("FUZZ_SEEDS", "150")))

seeded_settings = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)

FINITE_FLOATS = st.one_of(
    st.floats(allow_nan=False, allow_infinity=False),
    st.sampled_from([0.0, -0.0, 0.1, 1.0, 5e-324, 1e-300, 1.7e308, -1.7e308]),
    st.integers(-2, 2).map(float),
)
DTYPES = st.sampled_from(["f8", "f4", "i8", "u1", "?", "c16", "U1"])
ARBITRARY_ARRAYS = hnp.arrays(
    DTYPES, hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=6)
)
# Without a minimum, a test that allows errors would pass if every input raised one.
MIN_ACCEPTANCE_RATE = 0.05


@st.composite
def generate_valid_arrays(draw, test, elements, rows):
    """Arrays of shapes that the test accepts."""
    array_count = draw(st.integers(2, test.array_count))
    n, width = draw(rows), st.integers(1, 3)
    shapes = [(n, draw(width)) for _ in range(array_count)]
    if not test.is_paired:
        shapes = [(size, shapes[0][1]) for size in (n // 2, n - n // 2)]
    return [draw(hnp.arrays(float, shape, elements=elements)) for shape in shapes]


def generate_options(test, n):
    optional = {
        "calibration": st.sampled_from(["auto", "exact", "monte-carlo", "approximate", None]),
        "metric": st.sampled_from(["euclidean", "cosine", "discrete", "precomputed"]),
        "nan_policy": st.sampled_from(["raise", "omit"]),
        "strata": st.lists(st.integers(0, 2), min_size=n, max_size=n),
        "stop_after": st.integers(0, 5),
        "workers": st.integers(1, 3),
        "max_memory": st.sampled_from([2**12, 2**20, 2**30]),
    }
    if test.has_kernel:
        optional |= {
            "kernel": st.sampled_from(["rbf", "laplacian"]),
            "bandwidth": FINITE_FLOATS.map(abs),
        }
    elif test.name != "ball_divergence":
        optional["exponent"] = st.floats(0, 2)
    required = {"n_resamples": st.integers(1, 200), "rng": st.integers(0, 2**64)}
    return st.fixed_dictionaries(required, optional=optional)


def assert_valid(result):
    assert not np.isnan(result.statistic)
    assert result.statistic_error >= 0
    assert 0 <= result.exceedances <= result.n_resamples
    if result.calibration is None:
        assert np.isnan(result.pvalue)
    elif result.calibration == "approximate":
        assert 0 <= result.pvalue <= 1
    else:
        assert 0 < result.pvalue <= result.pvalue_conservative <= 1


def assert_valid_or_rejected(test, arrays, options):
    """Returns whether the call was accepted."""
    # A Rust panic is a BaseException, which is not caught here.
    try:
        result = test(*arrays, **options)
    except (ValueError, TypeError, MemoryError) as error:
        assert str(error)
        return False
    assert_valid(result)
    return True


@core_tests
@seeded_settings
@given(data=st.data())
def test_every_finite_input_is_accepted(test, data):
    arrays = data.draw(generate_valid_arrays(test, FINITE_FLOATS, st.integers(6, 20)))
    result = test(*arrays, n_resamples=49, rng=0)
    assert_valid(result)
    if test.name == "distance_covariance":
        assert 0 <= result.dcor <= 1
        assert 0 <= distance_correlation(*arrays) <= 1


@core_tests
def test_random_options_give_valid_result_or_error(test):
    accepted = []

    @seeded_settings
    @given(data=st.data())
    def run_example(data):
        n = data.draw(st.integers(2, 12))
        elements = data.draw(st.sampled_from([FINITE_FLOATS, st.floats(1, 2), st.floats()]))
        arrays = data.draw(generate_valid_arrays(test, elements, st.just(n)))
        accepted.append(
            assert_valid_or_rejected(test, arrays, data.draw(generate_options(test, n)))
        )

    run_example()
    assert np.mean(accepted) >= MIN_ACCEPTANCE_RATE


@core_tests
def test_random_arrays_give_valid_result_or_error(test):
    accepted = []
    # Independent shapes almost never match, so some examples have one valid shape.
    same_shape = st.lists(hnp.arrays(DTYPES, (6, 2)), min_size=2, max_size=test.array_count)

    @settings(seeded_settings, max_examples=100)
    @given(arrays=st.lists(ARBITRARY_ARRAYS, min_size=2, max_size=3) | same_shape)
    def run_example(arrays):
        accepted.append(assert_valid_or_rejected(test, arrays, {"n_resamples": 19, "rng": 0}))

    run_example()
    assert np.mean(accepted) >= MIN_ACCEPTANCE_RATE


@core_tests
@settings(seeded_settings, max_examples=20)
@given(data=st.data())
def test_counts_match_replay_for_random_ties(test, data):
    arrays = data.draw(generate_valid_arrays(test, st.integers(0, 3).map(float), st.integers(6, 9)))
    assert_counts_match_replay(test, *arrays, n_resamples=29)
    if not test.is_paired:
        assert_counts_match_enumeration(test, *arrays)


NULLS = [None, np.nan, pd.NA, pd.NaT, np.ma.masked, np.datetime64("NaT", "s"), ("a", None)]
# The values in each inner list are the same label.
LEVELS = [
    [1, 1.0, True, np.int8(1)],
    ["1", np.str_("1")],
    [2**60 + 1, np.uint64(2**60 + 1)],
    [2**60, 2.0**60],
    [0.5, np.float32(0.5)],
    [date(2020, 1, 2), pd.Timestamp("2020-01-02"), np.datetime64("2020-01-02T00", "ns")],
    [("a", 1), ("a", 1.0)],
]


@settings(seeded_settings, max_examples=300)
@given(data=st.data())
def test_equal_labels_of_mixed_types_form_one_group(data):
    used = data.draw(st.lists(st.integers(0, len(LEVELS) - 1), min_size=2, max_size=3, unique=True))
    codes = used + data.draw(st.lists(st.sampled_from([-1, *used]), max_size=6))
    labels = [data.draw(st.sampled_from(NULLS if code < 0 else LEVELS[code])) for code in codes]
    result = energy_distance(range(len(codes)), groups=labels, nan_policy="omit", calibration=None)
    assert list(result.sizes) == [codes.count(code) for code in used]


SCALARS = st.sampled_from([*NULLS, *(value for level in LEVELS for value in level)])
NESTED_OBJECTS = st.recursive(
    SCALARS,
    lambda inner: st.one_of(
        st.lists(inner, max_size=2), st.tuples(inner), st.fixed_dictionaries({"a": inner})
    ),
    max_leaves=3,
)


def test_random_objects_give_valid_result_or_error_naming_argument():
    accepted = []

    @settings(seeded_settings, max_examples=500)
    @given(
        rows=st.lists(NESTED_OBJECTS, max_size=3) | st.lists(SCALARS, min_size=1, max_size=3),
        metric=st.sampled_from(["euclidean", "discrete", "precomputed"]),
    )
    def run_example(rows, metric):
        groups = [0] * len(rows) + [1] * len(rows)
        for samples, labels in (rows * 2, groups), (groups, rows * 2):
            try:
                result = energy_distance(samples, groups=labels, metric=metric, nan_policy="omit")
            except (TypeError, ValueError) as error:
                assert str(error).startswith(("samples", "groups"))
                accepted.append(False)
            else:
                assert_valid(result)
                accepted.append(True)

    run_example()
    assert np.mean(accepted) >= MIN_ACCEPTANCE_RATE


FIELDS = ("statistic", "pvalue", "n", "n_resamples", "effect_corrected", "zscore")


def capture_outcome(run, *arguments):
    """Returns the result or exception, and the warning text. A RuntimeWarning fails the test."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = run(*arguments)
        except (ValueError, TypeError, MemoryError) as error:
            result = error
    assert not [warning for warning in caught if warning.category is RuntimeWarning]
    return result, " ".join(str(warning.message) for warning in caught)


def assert_valid_screen(result, warning_text):
    untested = np.isnan(result.statistic)
    assert untested.any() == (f"{untested.sum()} of {len(result)} tests are NaN" in warning_text)
    tested = ~untested & np.array(
        [calibration is not None for calibration in result.calibration], bool
    )
    assert np.isnan(result.pvalue[~tested]).all()
    p, adjusted = result.pvalue[tested], result.pvalue_adjusted[tested]
    assert ((p > 0) & (p <= adjusted * (1 + 1e-12)) & (adjusted <= 1)).all()


def assert_matches_single_call(call, result):
    row = call.rng.integers(len(result)) if call.form in SCREEN_FORMS else 0
    single, _ = capture_outcome(call.run_equivalent_call, result, row)
    actual = [np.ravel(getattr(result, field))[row] for field in FIELDS[:4]]
    if isinstance(single, Exception):
        assert np.isnan(actual[0]), single
    else:
        expected = [getattr(single, field) for field in FIELDS[:4]]
        assert actual[0] == pytest.approx(expected[0], 1e-6, 4 * single.statistic_error)
        assert actual[1:] == pytest.approx(expected[1:], 1e-6, nan_ok=True)


def serialize_arguments(blocks, options):
    """Uses `repr` for pandas objects, whose pickles include caches."""
    return [
        repr(np.asarray(value, object).tolist())
        if type(value).__module__.startswith("pandas")
        else pickle.dumps(value)
        for value in (*blocks, *options.values())
    ]


def check_random_call(call):
    """Returns whether the call was accepted."""
    clean, wrapped = call.get_arguments(), call.wrap_arguments()
    before = serialize_arguments(*clean), serialize_arguments(*wrapped)
    (expected, warning_text), (result, _) = (
        capture_outcome(call.run, *clean),
        capture_outcome(call.run, *wrapped),
    )
    assert (serialize_arguments(*clean), serialize_arguments(*wrapped)) == before
    assert type(result) is type(expected), (result, expected)
    if isinstance(result, Exception):
        return False
    for field in (*FIELDS, "effect_interval"):
        np.testing.assert_array_equal(getattr(result, field), getattr(expected, field), field)
    assert repr(result)
    if call.form in SCREEN_FORMS:
        assert_valid_screen(result, warning_text)
    else:
        assert_valid(result)
        if result.effect_interval is not None and not np.isnan(result.effect_corrected):
            assert result.effect_interval[0] <= result.effect_interval[1]
    if call.form == "reference" or (call.form in SCREEN_FORMS and "n_resamples" in call.options):
        assert_matches_single_call(call, expected)
    return True


@pytest.mark.parametrize("form", FORMS)
def test_random_calls_are_invariant_to_container(form):
    accepted = sum(check_random_call(RandomCall(form, seed)) for seed in SEEDS)
    assert accepted > len(SEEDS) / 4
