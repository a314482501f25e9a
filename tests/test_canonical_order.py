"""Seeded counts of independence tests are invariant to row order, block order and isometries."""

from itertools import product

import numpy as np
import pytest

from .support.assertions import (
    approx,
    assert_counts_match_enumeration,
    assert_counts_match_replay,
    assert_same_null,
    get_counts,
)
from .support.catalog import MONTE_CARLO, independence_tests, parametrize_tests
from .support.datasets import create_polygon, rotate_randomly, sample_rows


def create_generic_factory(n):
    return lambda rng: [sample_rows(rng, n, width) for width in (3, 2, 1)]


def create_repeated_rows(rng):
    rows = rng.integers(0, 12, 60)
    return [block[rows] for block in create_generic_factory(12)(rng)]


def create_grids(rng):
    grid = np.array(list(product(range(4), repeat=2)), dtype=float)
    return [grid, grid % 2, abs(grid - 1.5)]


def create_duplicate_blocks(rng):
    x = sample_rows(rng, 30)
    return [x, x.copy(), sample_rows(rng, 30)]


def create_exchangeable_blocks(rng):
    """Exchanging the first two blocks is the same as reordering the rows."""
    a, b, c = (sample_rows(rng, 10) for _ in range(3))
    return [np.vstack([a, b]), np.vstack([b, a]), np.vstack([c, c])]


FAMILIES = {
    **{f"ordinary-{n}": create_generic_factory(n) for n in (10, 47, 300)},
    "ranks": lambda rng: [rng.permutation(40)[:, None] * 1.0 for _ in range(3)],
    "many-ranks": lambda rng: [rng.permutation(800)[:, None] * 1.0 for _ in range(3)],
    "binary-target": lambda rng: [
        sample_rows(rng, 50, 1),
        np.arange(50.0)[:, None] % 2,
        sample_rows(rng, 50),
    ],
    "few-levels": lambda rng: [sample_rows(rng, 61, 1, "tied") for _ in range(3)],
    "repeated-rows": create_repeated_rows,
    "polygons": lambda rng: [
        create_polygon(12),
        create_polygon(12, 0.3, step=5),
        create_polygon(12, 1.0, step=2),
    ],
    "polygon-and-noise": lambda rng: [
        create_polygon(9),
        sample_rows(rng, 9),
        create_polygon(9, step=2),
    ],
    "grids": create_grids,
    "copies": create_duplicate_blocks,
    "all-copies": lambda rng: [sample_rows(rng, 20)] * 3,
    "exchanged": create_exchangeable_blocks,
}


def shuffle_rows(blocks, rng):
    rows = rng.permutation(len(blocks[0]))
    return [block[rows] for block in blocks]


# Translation is first, because it is exact only before the other transforms.
TRANSFORMS = {
    "translation": lambda blocks, rng: [block + 16 for block in blocks],
    "row order": shuffle_rows,
    "block order": lambda blocks, rng: blocks[::-1],
    "block cycle": lambda blocks, rng: [*blocks[1:], blocks[0]],
    "rotation": lambda blocks, rng: [rotate_randomly(block, rng) for block in blocks],
    "reflection": lambda blocks, rng: [np.hstack([-b[:, :1], b[:, 1:]]) for b in blocks],
    "column order": lambda blocks, rng: [block[:, ::-1] for block in blocks],
    "rescaling": lambda blocks, rng: [block * 10 ** rng.uniform(-3, 3) for block in blocks],
}


def apply_all_transforms(blocks, rng):
    for transform in TRANSFORMS.values():
        blocks = transform(blocks, rng)
    return blocks


def assert_same_resamples(result, expected):
    assert get_counts(result) == get_counts(expected)
    # A count of zero would match for any permutations, so compare the null distributions too.
    assert_same_null(*(r.null_distribution / r.statistic for r in (result, expected)))


@independence_tests
@pytest.mark.parametrize("family", FAMILIES)
def test_seeded_counts_are_invariant_to_transforms(test, family):
    rng = np.random.default_rng(11)
    # Rounded so that adding 16 is exact.
    blocks = [(block + 16) - 16 for block in FAMILIES[family](rng)[: test.array_count]]
    options = MONTE_CARLO | {"n_resamples": 49}
    expected = test(*blocks, **options)
    assert expected.canonical == "metric"
    assert expected.statistic > 0
    for transform in (*TRANSFORMS.values(), apply_all_transforms, apply_all_transforms):
        result = test(*transform(blocks, rng), **options)
        assert result.canonical == "metric"
        assert_same_resamples(result, expected)


@independence_tests
@pytest.mark.parametrize("width", [1, 3])
def test_generic_data_are_ordered_without_search(test, width):
    # At this size, one refinement pass exceeds the search budget.
    blocks = [(block + 16) - 16 for block in test.create_data(2000, width=width)]
    options = MONTE_CARLO | {"n_resamples": 19}
    expected = test(*blocks, **options)
    result = test(*apply_all_transforms(blocks, np.random.default_rng(0)), **options)
    assert (expected.canonical, result.canonical) == ("metric", "metric")
    assert_same_resamples(result, expected)


@independence_tests
def test_duplicate_rows_are_ordered_without_search(test):
    assert test(*test.create_data(1500, width=1, kind="tied"), n_resamples=9).canonical == "metric"


@parametrize_tests("hsic", "dhsic")
@pytest.mark.parametrize("is_duplicated", [False, True], ids=["distinct", "copies"])
@pytest.mark.parametrize("kernels", [("rbf", "laplacian", "rbf"), ("rbf",) * 3])
def test_kernels_and_bandwidths_are_reordered_with_blocks(test, is_duplicated, kernels):
    d = test.array_count
    blocks = test.create_data(30)[:1] * d if is_duplicated else test.create_data(30)
    kernels, bandwidths, scales = kernels[:d], (0.7, 1.3, 2.1)[:d], (1e3, 0.37, 5.0)[:d]
    expected = test(*blocks, kernel=kernels, bandwidth=bandwidths, **MONTE_CARLO)
    scaled = [block * scale for block, scale in zip(blocks, scales, strict=True)]
    widths = tuple(np.multiply(bandwidths, scales)[::-1].tolist())
    result = test(*scaled[::-1], kernel=kernels[::-1], bandwidth=widths, **MONTE_CARLO)
    assert_same_resamples(result, expected)
    assert result.kernels == kernels[::-1]
    assert result.bandwidths == approx(widths, 1e-15)


@independence_tests
@pytest.mark.parametrize("kind", ["normal", "tied"])
def test_strata_are_reordered_with_rows(test, kind):
    blocks, strata = test.create_data(40, kind=kind), np.arange(40) % 7 % 3
    *transformed, shuffled_strata = shuffle_rows([*blocks, strata], np.random.default_rng(5))
    assert_same_resamples(
        test(*transformed, strata=shuffled_strata, **MONTE_CARLO),
        test(*blocks, strata=strata, **MONTE_CARLO),
    )


@independence_tests
def test_orders_are_reported_for_monte_carlo_only(test):
    blocks = test.create_data(6, array_count=2)
    result = test(*blocks, **MONTE_CARLO)
    assert sorted(result.row_order) == list(range(6))
    assert sorted(result.block_order) == [0, 1]
    for calibration in ("exact", None):
        other = test(*blocks, calibration=calibration)
        assert (other.canonical, other.row_order, other.block_order) == (None, None, None)
        assert other.statistic == approx(result.statistic, 1e-13)


@parametrize_tests("distance_covariance", "dhsic")
@pytest.mark.parametrize("dimension", [6, 8])
def test_search_terminates_on_hypercubes(test, dimension):
    cube = np.array(list(product((0.0, 1.0), repeat=dimension)))
    result = assert_counts_match_replay(test, *[cube] * test.array_count, n_resamples=19)
    assert result.canonical in ("metric", "coordinate")


def create_symmetric_blocks():
    """All rows have equal distance profiles, and their count exceeds the search budget."""
    return [create_polygon(800), create_polygon(800, step=3)]


@parametrize_tests("distance_covariance", "hsic")
def test_coordinate_fallback_is_deterministic(test):
    expected = assert_counts_match_replay(test, *create_symmetric_blocks(), n_resamples=9)
    result = test(
        *shuffle_rows(create_symmetric_blocks(), np.random.default_rng(6)), n_resamples=9, rng=7
    )
    assert (expected.canonical, result.canonical) == ("coordinate", "coordinate")
    assert_same_resamples(result, expected)


@parametrize_tests("distance_covariance")
def test_coordinate_fallback_preserves_exact_pvalue(test):
    # Only four rows are exchangeable, so the permutations can be enumerated.
    strata = np.arange(800)
    strata[[170, 333, 610]] = 0
    expected = assert_counts_match_enumeration(test, *create_symmetric_blocks(), strata=strata)
    transformed = TRANSFORMS["rotation"](create_symmetric_blocks()[::-1], np.random.default_rng(7))
    assert get_counts(test(*transformed, strata=strata)) == get_counts(expected)


@independence_tests
@pytest.mark.parametrize("perturbation", [0.25, 0.5, 1, 2, 4, 8])
def test_perturbation_near_tolerance_preserves_exact_pvalue(test, perturbation):
    x, y = (create_polygon(6) + 16) - 16, create_polygon(6, step=2)
    x[0, 0] += perturbation * 2.0**-36
    blocks = [x, (y + 16) - 16]
    expected = test(*blocks, calibration="exact")
    for seed in range(3):
        transformed = apply_all_transforms(blocks, np.random.default_rng(seed))
        assert get_counts(test(*transformed, calibration="exact")) == get_counts(expected)
        # The resamples may differ here, but must come from the same permutation set.
        resampled = test(*transformed, calibration="monte-carlo", rng=seed)
        assert resampled.pvalue == pytest.approx(expected.pvalue, abs=0.025)
