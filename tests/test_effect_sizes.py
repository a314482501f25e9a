"""Corrected effects, z-scores, confidence intervals and witnesses match their formulas."""

from functools import partial
from itertools import combinations

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

from distkern import equality, independence, screen

from .support import oracles, replay
from .support.assertions import approx, create_replay_plan, run_on_all_backends
from .support.catalog import MONTE_CARLO, core_tests, mutual_tests, parametrize_tests
from .support.datasets import KINDS, sample_rows

mpl.use("Agg")

two_matrix_tests = parametrize_tests(where=lambda test: test.name != "ball_divergence")
two_group_tests = parametrize_tests("energy_distance", "mmd")


@parametrize_tests("distance_covariance", "hsic", "dhsic", "distance_multivariance")
@pytest.mark.parametrize("width", [1, 3])
def test_two_block_effect_is_correlation_of_u_centered_matrices(test, width):
    arrays = test.create_data(30, width=width, array_count=2, effect=0.5)
    matrices = (m - np.diag(np.diag(m)) for m in oracles.compute_matrices(test.name, arrays))
    expected = oracles.compute_cosine(*map(oracles.u_center, matrices))
    assert test(*arrays, calibration=None).effect_corrected == approx(expected)


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("sizes", [(9, 20), (5, 2, 17)], ids=str)
def test_corrected_energy_matches_formula(width, sizes):
    codes = np.repeat(np.arange(len(sizes)), sizes)
    x = sample_rows(np.random.default_rng(0), len(codes), width) * 1e5 + 1e5 * codes[:, None]
    d, result = (
        oracles.compute_distances(x),
        equality.energy_distance(x, groups=codes, calibration=None),
    )
    normalized_energies = []
    for a, b in combinations(range(len(sizes)), 2):
        unbiased = oracles.compute_unbiased_energy(d, codes, a, b)
        assert result.energy_unbiased[a, b] == result.energy_unbiased[b, a] == approx(unbiased)
        normalized_energies.append(unbiased / (2 * d[np.ix_(codes == a, codes == b)].mean()))
    assert result.effect_corrected == approx(np.mean(normalized_energies))
    assert (result.witness is None) == (len(sizes) > 2)


@pytest.mark.parametrize("row_count", [1000, 100, 10])
def test_corrected_energy_of_separated_groups_is_one_at_any_size(row_count):
    groups = np.arange(1000 + row_count) >= 1000
    column = groups * 1.0
    table = np.column_stack([column, 3 * column])
    options = {"calibration": None}
    results = [
        equality.energy_distance(column[groups], column[~groups], **options),
        equality.energy_distance(table, groups=groups, **options),
        equality.energy_distance(column, groups=groups, clusters=np.arange(len(column)) // 2),
        equality.Reference(table[~groups]).test(table[groups], **options),
        screen.columns(table, groups=groups, **options),
        screen.columns(sparse.csc_array(table), groups=groups, **options),
        screen.groups(table, groups, control=False, **options),
    ]
    for result in results:
        assert np.ravel(result.effect_corrected)[0] == approx(1)


@pytest.mark.parametrize("test", [independence.distance_covariance, independence.hsic])
@pytest.mark.parametrize(("row_count", "agreement"), [(40, 0.97), (100, 0.99), (60, 0.9)])
def test_interval_covers_binary_columns_that_nearly_agree(test, row_count, agreement):
    """The coverage is summed over the numbers of disagreeing rows."""
    x = np.arange(row_count) % 2
    coverage = 0
    for count in range(16):
        y = x ^ (np.arange(row_count) < count)
        low, high = test(x, y, confidence_level=0.95, calibration=None).effect_interval
        assert low < high
        is_covered = low <= (2 * agreement - 1) ** 2 <= high
        coverage += is_covered * stats.binom.pmf(count, row_count, 1 - agreement)
    assert coverage >= 0.92


@two_group_tests
@pytest.mark.parametrize(
    ("sizes", "p", "q"),
    [
        ((60, 60), 0.08, 0.01),
        ((20, 200), 0.1, 0.01),
        ((20, 20), 0.97, 0.03),
        ((10, 1000), 0.9, 0.0),
    ],
)
def test_interval_covers_binary_groups_under_full_enumeration(test, sizes, p, q):
    between = p + q - 2 * p * q
    expected = (p - q) ** 2 * (2 * (1 - np.exp(-0.5)) if test.has_kernel else 1 / between)
    probabilities = np.outer(
        *(stats.binom.pmf(range(n + 1), n, rate) for n, rate in zip(sizes, (p, q), strict=True))
    )
    coverage = 0
    for counts in np.argwhere(probabilities > 1e-4):
        samples = [1.0 * (np.arange(n) < k) for n, k in zip(sizes, counts, strict=True)]
        low, high = test(*samples, confidence_level=0.95, calibration=None).effect_interval
        assert low < high
        coverage += (low <= expected <= high) * probabilities[tuple(counts)]
    assert coverage >= 0.92


@pytest.mark.parametrize("one_count", [0, 1])
def test_interval_is_unbounded_with_at_most_one_rare_value(one_count):
    x = np.arange(60) < one_count
    result = independence.distance_covariance(x, np.arange(60) < 3, confidence_level=0.95)
    assert result.effect_interval == (0, 1)


@two_matrix_tests
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("width", [1, 2])
def test_zscore_matches_enumeration(test, kind, width):
    arrays = test.create_data(
        6 if test.is_paired else 9, width=width, kind=kind, array_count=2, effect=0.5
    )
    enumeration = replay.run_exact(replay.create_plan(test.name, arrays))
    expected = (enumeration.statistic - enumeration.null.mean()) / enumeration.null.std()
    for result in run_on_all_backends(test, *arrays, calibration=None):
        assert result.zscore == approx(expected, 1e-9, 1e-11)


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("sizes", [(1, 2), (1, 3, 4), (2, 2, 2, 1), (4, 4)], ids=str)
@pytest.mark.parametrize("outlier", [3, 1e7])
def test_zscore_matches_enumeration_with_outlier(width, sizes, outlier):
    codes = np.repeat(np.arange(len(sizes)), sizes)
    x = sample_rows(np.random.default_rng(0), len(codes), width)
    x[-1] = outlier
    enumeration = replay.run_exact(replay.create_plan("energy_distance", [x], groups=codes))
    result = equality.energy_distance(x, groups=codes, calibration=None)
    assert result.zscore == approx(
        (enumeration.statistic - enumeration.null.mean()) / enumeration.null.std(), 1e-6
    )


@parametrize_tests("hsic", "mmd")
def test_zscore_matches_enumeration_for_gram_matrix(test):
    arrays, options = test.pool_arrays(test.create_data(6 if test.is_paired else 9))
    arrays, options = [x @ x.T for x in arrays], options | {"kernel": "precomputed"}
    enumeration = replay.run_exact(replay.create_plan(test.name, arrays, **options))
    expected = (enumeration.statistic - enumeration.null.mean()) / enumeration.null.std()
    assert test(*arrays, **options).zscore == approx(expected, 1e-9)


@core_tests
def test_stratified_zscore_is_estimated_from_resamples(test):
    arrays, strata = test.create_data(40, effect=0.4), [0, 1] * 20
    result = test(*arrays, strata=strata, **MONTE_CARLO)
    resampled = replay.run_monte_carlo(
        create_replay_plan(test, result, arrays, strata=strata), 7, 199
    )
    assert result.zscore == approx(
        (resampled.statistic - resampled.null.mean()) / resampled.null.std(), 1e-4
    )
    assert np.isnan(test(*arrays, strata=strata, calibration=None).zscore)
    if test.name == "ball_divergence":
        assert result.effect_corrected == approx(resampled.statistic - resampled.null.mean(), 1e-4)


@mutual_tests
def test_three_blocks_have_no_corrected_effect(test):
    assert np.isnan(test(*test.create_data(), **MONTE_CARLO).effect_corrected)


@two_matrix_tests
def test_constant_data_give_zero_effect_and_nan_zscore(test):
    result = test(*(np.ones_like(x) for x in test.create_data(array_count=2)), confidence_level=0.9)
    low, high = result.effect_interval
    # Rare values may be missing from the sample, so a positive effect remains possible.
    assert result.effect_corrected == low == 0 < high <= 1
    assert (high == 1) == test.is_paired
    assert np.isnan(result.zscore)


@two_group_tests
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize(("n", "fraction"), [(7, 0.5), (40, 0.2), (450, 0.9)])
@pytest.mark.parametrize("order", [np.sort, np.asarray])
def test_witness_matches_formula(test, width, n, fraction, order):
    rng = np.random.default_rng(0)
    codes = order(np.r_[0, 1, 0, 1, rng.random(n - 4) < fraction])
    x = 1000 * sample_rows(rng, n, width, "tied" if n == 40 else "normal")
    m = oracles.compute_matrix(test.name, x) * (1 if test.has_kernel else -1)
    for result in run_on_all_backends(test, x, groups=codes, calibration=None):
        assert result.witness == approx(
            oracles.compute_witness(m, codes), 1e-9, 1e-12 * abs(m).max()
        )


@two_group_tests
def test_witness_is_nan_at_omitted_rows(test):
    x, y = test.create_data()
    expected = test(x[1:], y, calibration=None).witness
    x[0] = np.nan
    result = test(x, y, calibration=None, nan_policy="omit")
    np.testing.assert_array_equal(result.witness, [np.nan, *expected])


@two_matrix_tests
@pytest.mark.parametrize("effect", [0, 1.5])
@pytest.mark.parametrize("width", [1, 2])
def test_intervals_are_nested_and_scale_invariant(test, effect, width):
    arrays = test.create_data(60, width=width, array_count=2, effect=effect)
    results = [test(*arrays, confidence_level=level, calibration=None) for level in (0.5, 0.95)]
    (low, high), (lower, higher) = (result.effect_interval for result in results)
    assert lower <= low <= results[0].effect_corrected <= high < higher
    assert (lower > 0) == (effect > 0)
    scaled = test(*(x * 2.0**900 for x in arrays), confidence_level=0.95, calibration=None)
    assert scaled.effect_interval == approx((lower, higher), 1e-9)
    assert test(*arrays, calibration=None).effect_interval is None


@two_matrix_tests
def test_interval_matches_jackknife_for_strong_effect(test):
    arrays, options = test.pool_arrays(test.create_data(300, array_count=2, effect=1.0))
    options |= {"calibration": None} | ({"bandwidth": 2.0} if test.has_kernel else {})
    low, high = test(*arrays, confidence_level=0.95, **options).effect_interval

    def compute_effect_without(row):
        labels = {
            name: np.delete(value, row) for name, value in options.items() if name == "groups"
        }
        return test(*(np.delete(x, row, 0) for x in arrays), **options | labels).effect_corrected

    error = np.std(list(map(compute_effect_without, range(300)))) * np.sqrt(299)
    assert high - low == approx(2 * 1.96 * error, 0.06)


@core_tests
def test_confidence_level_is_rejected_where_unsupported(test):
    invalid_calls = [(2, {"strata": [0, 1] * 12}), (2, {"confidence_level": 1})]
    invalid_calls += (
        [(3, {})] if test.name in ("dhsic", "distance_multivariance", "energy_distance") else []
    )
    invalid_calls += [(2, {})] if test.name == "ball_divergence" else []
    for array_count, options in invalid_calls:
        with pytest.raises(ValueError, match="confidence_level"):
            test(*test.create_data(array_count=array_count), **{"confidence_level": 0.9} | options)


def test_screen_intervals_match_single_calls():
    table, groups = np.random.default_rng(0).standard_normal((40, 3)), np.arange(40) % 2
    options = {"groups": groups, "confidence_level": 0.9, "calibration": None}
    rows = screen.columns(table, **options).to_pandas()[["effect_low", "effect_high"]]
    singles = [equality.energy_distance(x, **options).effect_interval for x in table.T]
    assert rows.to_numpy() == approx(singles, 1e-9)


@parametrize_tests("energy_distance", "ball_divergence")
def test_group_matrices_convert_to_labeled_frames(test):
    result = test(np.vstack(test.create_data()), groups=list("zam") * 8, calibration=None)
    field = "energy_unbiased" if test.name == "energy_distance" else "divergence"
    assert result.to_pandas(field).loc["a", "m"] == getattr(result, field)[1, 2] != 0
    assert list(result.to_pandas().index) == list(result.to_pandas().columns) == list("zam")
    with pytest.raises(ValueError, match=field):
        result.to_pandas("pvalue")


NAME = r"$\nope$ <b>"


def test_volcano_plot_labels_largest_effect_as_plain_text():
    table = pd.DataFrame(np.random.default_rng(0).standard_normal((60, 8))).rename(
        columns={3: NAME}
    )
    groups = np.arange(60) % 2
    table[NAME] += 3 * groups
    result = screen.columns(table, groups=groups, rng=0)
    ax = result.plot(kind="volcano")
    ax.figure.canvas.draw()
    assert ax.texts[0].get_text() == NAME.replace("$", r"\$")
    assert ax.texts[0].xy == approx(
        [result.effect_corrected[3], -np.log10(result.pvalue_adjusted[3])]
    )


@two_group_tests
@pytest.mark.parametrize("columns", [[NAME], [NAME, "b"]])
def test_witness_plot_uses_selected_columns(test, columns):
    frame = pd.DataFrame(np.vstack(test.create_data()), columns=[NAME, "b"])
    result = test(frame, groups=[NAME, "v"] * 12, calibration=None)
    ax = result.plot(kind="witness", over=frame[columns])
    ax.figure.canvas.draw()
    assert sorted(ax.collections[0].get_array()) == sorted(result.witness)
    with pytest.raises(ValueError, match="24 rows"):
        result.plot(kind="witness", over=frame[1:])


def test_interval_includes_variance_of_median_bandwidth():
    """In 3,000 simulations, the estimate varied 1.10 times as much as at a fixed bandwidth."""
    x, noise = np.random.default_rng(0).standard_normal((2, 1500))
    call = partial(independence.hsic, x, 0.8 * x + 0.6 * noise, calibration=None)
    result = call(confidence_level=0.95)
    fixed = call(confidence_level=0.95, bandwidth=result.bandwidths)
    assert 1.05 < np.ptp(result.effect_interval) / np.ptp(fixed.effect_interval) < 1.2
