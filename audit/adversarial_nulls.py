"""Null data on which a smooth curve is a poor fit to the permutation distribution."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.spatial.distance import pdist

from benchmarks.distributions import Array

SIZES = (20, 100, 1_000)


class AdversarialNull(NamedTuple):
    test: str
    data: str
    # Data sets at each size: 20,000, or what takes one core 15 to 20 seconds.
    counts: tuple[int, int, int]
    sample_block: Callable[[Generator, int], Array]
    block_count: int = 2
    options: dict[str, object] | None = None
    groups: Callable[[int], Array] | None = None

    def simulate(self, n: int, rng: Generator) -> tuple[list[Array], dict[str, object]]:
        options = dict(self.options or {})
        if self.groups:
            return [self.sample_block(rng, n)], options | {"groups": self.groups(n)}
        return [self.sample_block(rng, n) for _ in range(self.block_count)], options


def create_normal_sampler(columns: int) -> Callable[[Generator, int], Array]:
    return lambda rng, n: rng.standard_normal((n, columns))


def create_outlier_sampler(
    count: int, outlier_value: float, noise: float = 1
) -> Callable[[Generator, int], Array]:
    return lambda rng, n: np.where(
        rng.permutation(n) < count, outlier_value, rng.normal(0, noise, n)
    )


def simulate_sparse_distances(rng: Generator, n: int) -> Array:
    return np.asarray(pdist(rng.poisson(0.05, (n, 20))))


def create_imbalanced_groups(n: int) -> Array:
    return (np.arange(n) < max(2, n // 20)).astype(float)


def create_tiny_groups(n: int) -> Array:
    rows = np.arange(n)
    return np.where(rows < 4, 2.0 + rows // 2, rows % 2)


DCOV = "distance_covariance"
MULTIVARIANCE = "distance_multivariance"
ENERGY = "energy_distance"
FULL_COUNTS = (20_000, 20_000, 20_000)
NULLS = (
    AdversarialNull(
        ENERGY,
        "two ones among zeros, 1 : 19",
        FULL_COUNTS,
        create_outlier_sampler(2, 1, 0),
        groups=create_imbalanced_groups,
    ),
    AdversarialNull(DCOV, "Cauchy", (20_000, 20_000, 7_000), lambda rng, n: rng.standard_cauchy(n)),
    AdversarialNull(
        DCOV,
        "2% binary",
        (20_000, 20_000, 8_000),
        lambda rng, n: (rng.random(n) < 0.02).astype(float),
    ),
    AdversarialNull(
        DCOV, "one value of 100", (20_000, 20_000, 5_000), create_outlier_sampler(1, 100)
    ),
    AdversarialNull(
        MULTIVARIANCE, "20 normal blocks", (6_000, 400, 40), create_normal_sampler(1), 20
    ),
    AdversarialNull(
        "hsic",
        "3 columns, bandwidth 0.1",
        (20_000, 20_000, 600),
        create_normal_sampler(3),
        options={"bandwidth": 0.1},
    ),
    AdversarialNull(DCOV, "five values of 15", FULL_COUNTS, create_outlier_sampler(5, 15)),
    AdversarialNull(
        DCOV,
        "rare categories (Zipf)",
        (20_000, 20_000, 5_000),
        lambda rng, n: rng.zipf(1.3, n).astype(float),
        options={"metric": "discrete"},
    ),
    AdversarialNull(
        "hsic",
        "20 sparse counts, precomputed",
        (20_000, 20_000, 700),
        simulate_sparse_distances,
        options={"metric": "precomputed"},
    ),
    AdversarialNull(
        "dhsic",
        "4 blocks, bandwidth 0.2",
        (20_000, 20_000, 1_000),
        create_normal_sampler(1),
        4,
        {"bandwidth": 0.2},
    ),
    AdversarialNull(
        MULTIVARIANCE,
        "3 blocks of t(3)",
        (20_000, 20_000, 1_000),
        lambda rng, n: rng.standard_t(3, n),
        3,
    ),
    AdversarialNull(
        ENERGY,
        "lognormal, two groups of 2 beside two large",
        (20_000, 20_000, 10_000),
        lambda rng, n: rng.lognormal(size=n),
        groups=create_tiny_groups,
    ),
    AdversarialNull(
        ENERGY,
        "t(2), 10 groups",
        FULL_COUNTS,
        lambda rng, n: rng.standard_t(2, n),
        groups=lambda n: np.arange(n) % 10.0,
    ),
    AdversarialNull(
        "mmd",
        "3 columns, bandwidth 0.2, 1 : 19",
        (20_000, 20_000, 4_000),
        create_normal_sampler(3),
        options={"bandwidth": 0.2},
        groups=create_imbalanced_groups,
    ),
)
