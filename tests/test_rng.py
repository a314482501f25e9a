"""Seeds and generators behave as they do in NumPy."""

import numpy as np
import pytest
from numpy.random import MT19937, PCG64, PCG64DXSM, Generator, Philox, SeedSequence, default_rng

from .support import replay
from .support.assertions import (
    assert_counts_match_replay,
    assert_matches_replay,
    assert_same_result,
    create_replay_plan,
)
from .support.catalog import MONTE_CARLO, core_tests, parametrize_tests


@parametrize_tests("hsic", "energy_distance")
@pytest.mark.parametrize("seed", [0, 7, 2**32 - 1, 2**32 + 5, 2**63 + 11, 2**64 + 1, 2**200 + 3])
def test_integer_seeds_of_any_size_match_replay(test, seed):
    assert assert_counts_match_replay(test, *test.create_data(), rng=seed).seed == seed


@core_tests
@pytest.mark.parametrize("create_rng", [default_rng, PCG64, SeedSequence, lambda seed: [seed]])
def test_rng_accepts_default_rng_arguments(test, create_rng):
    result = test(*test.create_data(), **MONTE_CARLO | {"rng": create_rng(7)})
    expected = test(*test.create_data(), **MONTE_CARLO)
    assert_same_result(result, expected)
    np.testing.assert_array_equal(result.null_distribution, expected.null_distribution)
    assert result.seed is None


@core_tests
def test_unseeded_call_reports_reproducible_seed(test):
    arrays = test.create_data()
    first, second = (test(*arrays, n_resamples=199) for _ in range(2))
    replayed = test(*arrays, n_resamples=199, rng=first.seed)
    assert first.seed != second.seed
    assert_same_result(replayed, first)
    np.testing.assert_array_equal(replayed.null_distribution, first.null_distribution)


def sample_next_words(rng):
    return rng.integers(0, 2**32, 5, dtype=np.uint32).tolist()


@core_tests
@pytest.mark.parametrize("buffered", [False, True])
@pytest.mark.parametrize("stop_after", [None, 3])
@pytest.mark.parametrize("strata", [None, [0, 1, 1] * 8], ids=["free", "strata"])
def test_generator_advances_by_counted_resamples(test, buffered, stop_after, strata):
    arrays, passed_rng, reference_rng = test.create_data(), default_rng(5), default_rng(5)
    if buffered:
        # After an odd number of 32-bit values, the generator buffers half of a 64-bit output.
        assert sample_next_words(passed_rng) == sample_next_words(reference_rng)
    result = test(*arrays, rng=passed_rng, n_resamples=151, stop_after=stop_after, strata=strata)
    plan = create_replay_plan(test, result, arrays, strata=strata)
    assert_matches_replay(
        result, replay.run_monte_carlo(plan, reference_rng, result.n_resamples, stop_after)
    )
    assert passed_rng.bit_generator.state == reference_rng.bit_generator.state
    assert sample_next_words(passed_rng) == sample_next_words(reference_rng)


@core_tests
@pytest.mark.parametrize("calibration", ["exact", None])
def test_generator_is_unchanged_without_resampling(test, calibration):
    passed_rng = default_rng(5)
    test(*test.create_data(6, array_count=2), calibration=calibration, rng=passed_rng)
    assert sample_next_words(passed_rng) == sample_next_words(default_rng(5))


@parametrize_tests("hsic", "energy_distance")
@pytest.mark.parametrize("kind", [MT19937, Philox, PCG64DXSM])
def test_other_bit_generators_supply_seed(test, kind):
    def compute_null(rng):
        result = test(*test.create_data(), n_resamples=99, rng=rng)
        assert result.seed is None
        return result.null_distribution.tolist()

    passed_rng = Generator(kind(1))
    assert compute_null(passed_rng) == compute_null(Generator(kind(1))) != compute_null(passed_rng)


@core_tests
@pytest.mark.parametrize("rng", [None, 7])
def test_global_random_state_is_unchanged(test, rng):
    before = np.random.get_state()
    test(*test.create_data(), n_resamples=99, rng=rng)
    np.testing.assert_equal(np.random.get_state(), before)
