"""Results as objects: printing, pickling, tables and plots."""

import pickle

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib import pyplot as plt

from distkern import screen

from .support.assertions import assert_same_screen
from .support.catalog import MONTE_CARLO, core_tests, equality_tests, k_sample_tests

mpl.use("Agg")

FIELDS = {
    "statistic": float,
    "pvalue": float,
    "n": int,
    "calibration": str,
    "n_resamples": int,
    "exceedances": int,
    "mcse": float,
    "pvalue_interval": tuple,
    "undecidable": int,
    "pvalue_conservative": float,
    "statistic_error": float,
    "null_distribution": np.ndarray,
    "seed": int,
}
MARKUP = "<script>&"


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def get_public_fields(result):
    values = {name: getattr(result, name) for name in dir(result) if not name.startswith("_")}
    return {name: value for name, value in values.items() if not callable(value)}


@core_tests
def test_fields_have_plain_types(test):
    result = test(*test.create_data(), **MONTE_CARLO)
    assert {name: type(getattr(result, name)) for name in FIELDS} == FIELDS


@core_tests
def test_result_unpacks_to_statistic_and_pvalue(test):
    result = test(*test.create_data(), **MONTE_CARLO)
    statistic, pvalue = result
    assert (statistic, pvalue) == (result.statistic, result.pvalue)


@core_tests
def test_results_are_immutable(test):
    result = test(*test.create_data(), **MONTE_CARLO)
    for name, value in get_public_fields(result).items():
        with pytest.raises(AttributeError):
            setattr(result, name, value)
        assert not isinstance(value, list | dict | set), name
        assert not (isinstance(value, np.ndarray) and value.flags.writeable), name


@core_tests
@pytest.mark.parametrize("calibration", ["monte-carlo", "exact", None])
def test_result_round_trips_through_pickle_and_prints(test, calibration):
    result = test(*test.create_data(6, array_count=2), calibration=calibration)
    restored = pickle.loads(pickle.dumps(result))
    assert type(restored) is type(result)
    np.testing.assert_equal(get_public_fields(restored), get_public_fields(result))
    assert "statistic" in repr(restored)
    assert "<table" in restored._repr_html_()


@core_tests
def test_repr_length_is_bounded(test):
    text = repr(test(*test.create_data(200), n_resamples=999))
    assert "pvalue" in text
    assert len(text) < 600


@k_sample_tests
def test_repr_length_is_bounded_for_many_groups(test):
    assert len(repr(test(*test.create_data(400, array_count=200), n_resamples=9))) < 1000


@core_tests
def test_null_distribution_keeps_first_10000_resamples(test):
    long, short = (test(*test.create_data(), n_resamples=b, rng=7) for b in (25_000, 100))
    assert (len(long.null_distribution), long.n_resamples) == (10_000, 25_000)
    np.testing.assert_allclose(
        long.null_distribution[:100], short.null_distribution, rtol=1e-3, atol=1e-5
    )


def assert_escaped(html):
    assert MARKUP not in html
    assert "&lt;script&gt;&amp;" in html


@equality_tests
def test_labels_are_escaped_in_html(test):
    result = test(np.vstack(test.create_data()), groups=[MARKUP, "b"] * 12, **MONTE_CARLO)
    assert_escaped(result._repr_html_())


@core_tests
@pytest.mark.parametrize("n", [6, 24], ids=["exact", "monte-carlo"])
def test_plot_shows_null_distribution_and_statistic(test, n):
    result = test(*test.create_data(n, array_count=2, effect=3.0), n_resamples=999, rng=7)
    ax = result.plot()
    ax.figure.canvas.draw()
    assert ax.patches or ax.collections
    low, high = ax.get_xlim()
    assert low <= np.median(result.null_distribution) < result.statistic <= high


@core_tests
def test_plot_uses_given_axes(test):
    _, (other, ax) = plt.subplots(2)
    assert test(*test.create_data(), **MONTE_CARLO).plot(ax=ax) is ax
    assert ax.has_data()
    assert not other.has_data()


@k_sample_tests
def test_heatmap_has_group_labels(test):
    result = test(np.vstack(test.create_data()), groups=list("zam") * 8, **MONTE_CARLO)
    ax = result.plot(kind="matrix")
    ax.figure.canvas.draw()
    assert [label.get_text() for label in ax.get_xticklabels()] == list("zam")
    (image,) = (*ax.images, *ax.collections)
    expected = result.energy if test.name == "energy_distance" else result.divergence
    np.testing.assert_allclose(np.ma.filled(image.get_array(), 0).reshape(3, 3), expected)
    with pytest.raises(ValueError, match="kind"):
        result.plot(kind="pie")


@pytest.mark.parametrize("control", [None, "b"])
def test_screen_result_supports_pickle_html_and_plot(control):
    values = np.random.default_rng(0).standard_normal(60)
    result = screen.groups(values, [MARKUP, "b", "c"] * 20, control=control, rng=0)
    assert_same_screen(pickle.loads(pickle.dumps(result)), result)
    assert_escaped(result._repr_html_())
    ax = result.plot()
    ax.figure.canvas.draw()
    assert ax.has_data()


def test_screen_repr_length_is_bounded():
    table = np.random.default_rng(0).standard_normal((20, 60))
    assert len(repr(screen.pairs(table, calibration=None))) < 3000
