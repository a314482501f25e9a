"""Real data: statistics from R packages, and seeded counts that the Rust tests also check."""

import pytest

from .support import replay
from .support.assertions import approx, assert_matches_replay, create_replay_plan
from .support.catalog import CORE_TESTS
from .support.datasets import format_case_id, load_arguments, load_cases


@pytest.mark.parametrize("case", load_cases("peer_values.json"), ids=format_case_id)
def test_statistics_match_r_packages(case):
    arrays, options = load_arguments(case)
    result = CORE_TESTS[case["test"]](*arrays, calibration=None, **options)
    for field, value in case["expect"].items():
        assert getattr(result, field) == approx(value), field


@pytest.mark.parametrize("case", load_cases("replay_counts.json"), ids=format_case_id)
def test_seeded_counts_match_fixture(case):
    test = CORE_TESTS[case["test"]]
    arrays, options = load_arguments(case)
    resampling = {"rng": case["seed"], "n_resamples": case["n_resamples"]}
    result = test(*arrays, calibration="monte-carlo", **resampling, **options)
    # The oracle compares radii exactly, so it requires integers.
    arrays, _ = load_arguments(case, as_integers=test.name == "ball_divergence")
    assert_matches_replay(
        result,
        replay.run_monte_carlo(create_replay_plan(test, result, arrays, **options), **resampling),
    )
    assert 0 < result.exceedances < case["n_resamples"]
    assert result.exceedances == case["exceedances"]
