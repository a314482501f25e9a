"""Approximate p-values match Monte Carlo, and fall back to it where they would be invalid."""

import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import pdist

from distkern import equality, independence

from .support.assertions import approx, run_on_all_backends
from .support.catalog import CORE_TESTS, core_tests, parametrize_tests

approximate_tests = parametrize_tests(where=lambda test: test.name != "ball_divergence")


def run_approximate(test, *arrays, **options):
    return test(*arrays, calibration="approximate", **{"rng": 0} | options)


def assert_matches_monte_carlo(test, *arrays, **options):
    resampled = test(*arrays, n_resamples=9999, rng=0, **options)
    result = run_approximate(test, *arrays, **options)
    assert result.calibration == "approximate"
    assert result.statistic == approx(resampled.statistic)
    assert (
        abs(result.pvalue - resampled.pvalue)
        <= 4 * resampled.mcse + min(0.2 * resampled.pvalue, 0.03) + 5e-4
    )


@approximate_tests
@pytest.mark.parametrize(("kind", "width"), [("normal", 1), ("normal", 3), ("tied", 2)])
@pytest.mark.parametrize("effect", [0.0, 0.15, 0.3])
def test_pvalue_matches_monte_carlo(test, kind, width, effect):
    assert_matches_monte_carlo(test, *test.create_data(100, width=width, kind=kind, effect=effect))


@approximate_tests
def test_pvalue_matches_monte_carlo_for_other_measures(test):
    options = {"kernel": "laplacian", "bandwidth": 2.0} if test.has_kernel else {"exponent": 0.5}
    assert_matches_monte_carlo(
        test, *test.create_data(100, width=3, effect=0.1), metric="cosine", **options
    )


@parametrize_tests("dhsic", "distance_multivariance", "energy_distance")
@pytest.mark.parametrize("array_count", [2, 4])
def test_pvalue_matches_monte_carlo_for_any_block_or_group_count(test, array_count):
    assert_matches_monte_carlo(test, *test.create_data(100, array_count=array_count, effect=0.1))


@parametrize_tests("energy_distance", "mmd")
def test_pvalue_matches_monte_carlo_for_unequal_groups(test):
    pooled = np.vstack(test.create_data(200))
    assert_matches_monte_carlo(test, pooled[:20] + 0.4, pooled[20:])


@parametrize_tests("hsic", "energy_distance")
def test_low_rank_estimate_matches_monte_carlo(test):
    assert_matches_monte_carlo(test, *test.create_data(1200, effect=0.04))


GROUPS = np.arange(100) < 35
LOW_RANK_CALLS = {
    "permanova": lambda x, y, **options: equality.permanova(x, groups=GROUPS, **options),
    "permanova with given": lambda x, y, **options: equality.permanova(
        x, groups=GROUPS, given=y[:, 0], **options
    ),
    "mmd": lambda x, y, **options: equality.mmd(x, groups=GROUPS, bandwidth=8.0, **options),
    "energy": lambda x, y, **options: equality.energy_distance(x, groups=GROUPS, **options),
    "hsic": lambda x, y, **options: independence.hsic(x, y, bandwidth=8.0, **options),
    "dcov": lambda x, y, **options: independence.distance_covariance(x, y, exponent=1.9, **options),
}


@pytest.mark.parametrize("name", LOW_RANK_CALLS)
@pytest.mark.parametrize("column_count", [1, 2])
def test_large_pvalues_match_permutation_pvalues_for_low_rank_matrices(name, column_count):
    call = LOW_RANK_CALLS[name]
    errors = []
    for x, y in np.random.default_rng(0).uniform(0, 4, (40, 2, 100, column_count)):
        result = run_approximate(call, x, y)
        if result.calibration == "approximate" and result.pvalue > 0.7:
            errors.append(result.pvalue - call(x, y, n_resamples=9999, rng=0).pvalue)
    assert len(errors) >= 4
    assert np.abs(errors).max() <= 0.03


@pytest.mark.parametrize("name", ["mmd", "energy"])
def test_pvalues_decrease_with_statistic_across_both_approximations(name):
    column = np.random.default_rng(0).uniform(0, 4, (100, 1))
    permutations = np.random.default_rng(1).permuted(np.tile(np.arange(100), (200, 1)), axis=1)
    results = [run_approximate(LOW_RANK_CALLS[name], column[p], None) for p in permutations]
    pairs = sorted(tuple(result) for result in results if result.calibration == "approximate")
    pvalues = np.array(pairs)[:, 1]
    assert pvalues[0] > 0.9 > 0.1 > pvalues[-1]
    assert np.diff(pvalues).max() < 1e-6


@approximate_tests
def test_approximation_does_not_resample(test):
    arrays, passed_rng = test.create_data(60), np.random.default_rng(1)
    result = run_approximate(test, *arrays, rng=passed_rng, workers=1)
    assert result.pvalue == run_approximate(test, *arrays, rng=2, workers=2).pvalue
    assert (result.calibration, result.n_resamples, result.exceedances) == ("approximate", 0, 0)
    assert (result.mcse, result.pvalue_interval) == (None, None)
    assert passed_rng.random() == np.random.default_rng(1).random()


@approximate_tests
def test_pvalues_decrease_below_monte_carlo_resolution(test):
    pvalues = [
        run_approximate(test, *test.create_data(400, effect=e)).pvalue for e in (0.1, 0.2, 1.2)
    ]
    assert pvalues[0] > pvalues[1] > pvalues[2] > 0
    assert pvalues[2] < 1e-9


@approximate_tests
@pytest.mark.parametrize("power", [1016, -1070])
def test_pvalue_is_scale_invariant(test, power):
    arrays = test.create_data(40, kind="integers")
    result = run_approximate(test, *(np.ldexp(x, power) for x in arrays))
    assert result.pvalue == approx(run_approximate(test, *arrays).pvalue, 1e-9)


@approximate_tests
def test_constant_data_give_pvalue_one(test):
    assert run_approximate(test, *(np.ones_like(x) for x in test.create_data())).pvalue == 1


@core_tests
def test_unsupported_designs_are_rejected(test):
    invalid_calls = [(test.create_data(), {"strata": [0, 1] * 12}), (test.create_data(7), {})]
    if test.name == "ball_divergence":
        invalid_calls.append((test.create_data(), {}))
    for arrays, options in invalid_calls:
        with pytest.raises(ValueError, match="approximate"):
            run_approximate(test, *arrays, **options)


@approximate_tests
@pytest.mark.parametrize("distribution", ["standard_normal", "standard_exponential"])
def test_pvalue_is_monotone_in_effect_size(test, distribution):
    sample_values = getattr(np.random.default_rng(3), distribution)
    first, *rest = sample_values((test.array_count, 1000 if test.is_paired else 500))
    pvalues = []
    for effect in (0.25, 0.5, 1, 3, 30, 1e9):
        transformed = [other + effect * (first if test.is_paired else 1) for other in rest]
        pvalues.append(run_approximate(test, first, *transformed).pvalue)
    assert pvalues == sorted(pvalues, reverse=True)
    assert 0 < pvalues[2] < 1e-12


@pytest.mark.parametrize("one_count", [500, 100])
def test_perfect_separation_is_approximated(one_count):
    x = (np.arange(1000) < one_count).astype(float)
    result = run_approximate(CORE_TESTS["energy_distance"], x, groups=x)
    assert result.calibration == "approximate"
    assert stats.hypergeom.pmf(one_count, 1000, one_count, one_count) < result.pvalue < 1e-12


def test_rare_values_fall_back_to_monte_carlo():
    x = np.isin(np.arange(1000), [0, 500]).astype(float)
    result = run_approximate(CORE_TESTS["energy_distance"], x[:50], x[50:])
    assert (result.calibration, result.stopped, result.exceedances) == ("monte-carlo", True, 20)
    longer = run_approximate(CORE_TESTS["energy_distance"], x[:50], x[50:], stop_after=2000)
    assert longer.pvalue == pytest.approx(stats.hypergeom.sf(0, 1000, 2, 50), abs=0.012)


@pytest.mark.parametrize(
    ("n", "rows", "outlier", "overlap"),
    [(300, 1, 100, 1), (1000, 1, 45, 1), (1000, 2, 60, 2), (1000, 5, 20, 3), (1000, 5, 26, 2)],
)
def test_pvalue_is_bounded_by_probability_of_outlier_overlap(n, rows, outlier, overlap):
    rng = np.random.default_rng(0)
    probability = stats.hypergeom.sf(overlap - 1, n, rows, rows)
    for _ in range(20):
        x, y = rng.standard_normal((2, n))
        x[:rows] = y[rows - overlap :][:rows] = outlier
        # With one resample, any small p-value comes from the approximation.
        assert (
            run_approximate(CORE_TESTS["distance_covariance"], x, y, n_resamples=1).pvalue
            > probability / 2
        )


@pytest.mark.parametrize("name", ["distance_covariance", "hsic", "energy_distance", "mmd"])
@pytest.mark.parametrize("noise", [0, 0.01])
def test_binary_data_fall_back_to_monte_carlo(name, noise):
    rng = np.random.default_rng(0)
    x, y = rng.integers(2, size=(2, 200)) + noise * rng.standard_normal((2, 200))
    options = {"bandwidth": 1.0} if CORE_TESTS[name].has_kernel else {}
    assert run_approximate(CORE_TESTS[name], x, y, **options).calibration == "monte-carlo"


@pytest.mark.parametrize(
    ("name", "blocks", "distribution", "options"),
    [
        ("distance_covariance", 2, lambda rng: rng.standard_cauchy(100), {}),
        ("distance_covariance", 2, lambda rng: rng.random(100) < 0.02, {}),
        ("distance_multivariance", 20, lambda rng: rng.standard_normal(100), {}),
        ("hsic", 2, lambda rng: rng.standard_normal((100, 3)), {"bandwidth": 0.1}),
    ],
)
def test_adversarial_nulls_give_no_extreme_pvalues(name, blocks, distribution, options):
    rng = np.random.default_rng(0)
    # With 99 resamples, only the approximation can give a p-value below 0.01.
    pvalues = [
        run_approximate(
            CORE_TESTS[name], *(distribution(rng) for _ in range(blocks)), n_resamples=99, **options
        ).pvalue
        for _ in range(300 if blocks == 2 else 50)
    ]
    assert min(pvalues) > 1e-4


@pytest.mark.parametrize("kind", ["normal", "tied"])
@pytest.mark.parametrize("offset", [0, 1e6])
def test_single_column_matches_precomputed_distances(kind, offset):
    x, y = (
        block + offset
        for block in CORE_TESTS["hsic"].create_data(333, width=1, kind=kind, effect=0.05)
    )
    groups = np.arange(333) % 3
    for test, blocks, options in (
        (independence.distance_covariance, [x, y], {}),
        (equality.energy_distance, [x], {"groups": groups}),
    ):
        plain = run_approximate(test, *map(pdist, blocks), metric="precomputed", **options)
        result = run_approximate(test, *blocks, **options)
        assert result.calibration == plain.calibration == "approximate"
        assert result.pvalue == approx(plain.pvalue, 1e-4)


@pytest.mark.parametrize(("n", "rows"), [(1000, 3), (1000, 4), (4000, 3)])
@pytest.mark.parametrize("name", ["energy_distance", "mmd"])
def test_small_group_pvalue_is_at_least_exact_minimum(name, n, rows):
    x = (np.arange(n) < rows).astype(float)
    result = run_approximate(CORE_TESTS[name], x, groups=x, n_resamples=1)
    assert result.pvalue >= stats.hypergeom.pmf(rows, n, rows, rows)


def test_kernel_underflow_falls_back_to_monte_carlo():
    x, y = np.random.default_rng(0).standard_normal((2, 60, 50))
    result = run_approximate(CORE_TESTS["dhsic"], x, x, y, bandwidth=0.4, n_resamples=99)
    assert result.calibration == "monte-carlo"


@approximate_tests
@pytest.mark.parametrize("width", [1, 6])
def test_pvalue_is_invariant_to_backend_and_row_order(test, width):
    arrays, options = test.pool_arrays(test.create_data(403, width=width, effect=0.05))
    results = run_on_all_backends(test, *arrays, calibration="approximate", **options)
    options = {name: values[::-1] for name, values in options.items()}
    results.append(run_approximate(test, *(x[::-1] for x in arrays), **options))
    for result in results:
        assert (result.calibration, result.pvalue) == (
            "approximate",
            approx(results[0].pvalue, 1e-7),
        )
