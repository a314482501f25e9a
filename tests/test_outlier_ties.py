"""One extreme value, such as a missing-value code, does not create false ties."""

import numpy as np
import pytest
from scipy.spatial.distance import pdist

from distkern import equality

from .support.assertions import create_replay_plan
from .support.catalog import parametrize_tests

FORMS = {
    "one-column": lambda x: (x, {}),
    "two-columns": lambda x: (np.column_stack([x, x]), {}),
    "precomputed": lambda x: (pdist(x[:, None]), {"metric": "precomputed"}),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("k", [8, 24, 31, 32, 40, 48, 60])
def test_lattice_energy_count_is_exact_or_undecidable(form, k):
    data, options = form(np.array([0, 1] * 5 + [1, 2] * 4 + [2, 2.0**k - 1]))
    result = equality.energy_distance(
        data, groups=np.arange(20) < 10, n_resamples=184_756, **options
    )
    assert result.exceedances == 252 or (k > 40 and result.undecidable > 0)


def count_exact_exceedances(test, result, arrays, n_resamples):
    plan, rng = create_replay_plan(test, result, arrays, exact=True), np.random.default_rng(7)
    observed = plan.score(plan.observed)
    return sum(plan.score(plan.sample_permutation(rng)) >= observed for _ in range(n_resamples))


@parametrize_tests("energy_distance")
@pytest.mark.parametrize("sizes", [(8, 8), (7, 9), (5, 5, 5)], ids=str)
@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize("outlier", [-999_999_999, 1e11])
def test_continuous_energy_count_matches_exact_arithmetic(test, sizes, copies, outlier):
    rng = np.random.default_rng(1)
    arrays = [rng.standard_normal(size) + k for k, size in enumerate(sizes)]
    arrays[1][:copies] = outlier
    result = test(*arrays, calibration="monte-carlo", n_resamples=150, rng=7)
    assert result.exceedances == count_exact_exceedances(test, result, arrays, 150)


@parametrize_tests("distance_covariance", "distance_multivariance")
@pytest.mark.parametrize("outlier", [2.0**36, 2.0**42])
def test_outlier_term_common_to_all_permutations_creates_no_ties(test, outlier):
    y = np.arange(12) % 2
    x = np.append(2 * y[1:] + np.arange(11) % 3, outlier)[np.arange(12) - 1]
    result = test(x, y, n_resamples=150, rng=7)
    assert result.exceedances == count_exact_exceedances(test, result, [x, y], 150) < 30
