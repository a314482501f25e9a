"""The conditional test's regressions, against an oracle that knows the true noise."""

import numpy as np
import pytest

from audit.conditional_confounders import ROW_COUNTS, simulate_dataset, simulate_field
from distkern import screen
from distkern.independence import conditional_hsic


def simulate_mean(learner, rng):
    """`given`, and a mean that only `learner` fits well."""
    match learner:
        case "periodogram":
            time = rng.uniform(0, 300, 600)
            return time, np.sin(2 * np.pi * time) + np.cos(4 * np.pi * time)
        case "products":
            given = rng.normal(size=(400, 20))
            return given, (given[:, ::2] * given[:, 1::2]).sum(1)
        case "tree":
            given = rng.normal(size=(500, 5))
            a, b, c, d, _ = given.T
            return given, np.where(a > 0.3, (b > -0.5) * 2.0, np.where(c > 0, -1.0, d > 0.2))
        case "local process":
            given = rng.random((1500, 2))
            return given, simulate_field(given, 0.07, rng)
        case "subset kernel":
            given = rng.uniform(-2, 2, (800, 16))
            return given, (np.sin(1.5 * given[:, :3]) * np.cos(1.5 * given[:, 3:6])).sum(1)
        case "projection pursuit":
            given = rng.normal(size=(600, 14))
            index = given.sum(1) / np.sqrt(14)
            return given, index + np.sin(3 * index)
        case "network":
            given = rng.normal(size=(1000, 4))
            return given, given.max(1)
    raise KeyError(learner)


def measure_recovery(x, noise, given):
    """The normalized HSIC between the residual features of `x` and those of its true noise."""
    return screen.columns(x[:, None], noise, given=given, test="conditional_hsic").effect[0]


@pytest.mark.parametrize(
    ("learner", "noise_scale", "min_recovery"),
    [
        ("periodogram", 0.1, 0.6),
        ("products", 0.1, 0.2),
        ("tree", 0.1, 0.6),
        ("local process", 0.2, 0.4),
        ("subset kernel", 0.2, 0.4),
        ("projection pursuit", 0.1, 0.3),
        ("network", 0.03, 0.6),
    ],
)
def test_each_learner_recovers_the_noise(learner, noise_scale, min_recovery):
    # Each bound lies between the recovery with that learner and the recovery without it.
    rng = np.random.default_rng(0)
    given, mean = simulate_mean(learner, rng)
    noise = rng.normal(size=len(mean))
    assert measure_recovery(mean / mean.std() + noise_scale * noise, noise, given) > min_recovery


@pytest.mark.parametrize("design", ["daily cycle", "weekend", "interactions"])
def test_statistic_matches_oracle_on_true_noise(design):
    def simulate(correlation):
        return simulate_dataset(design, ROW_COUNTS[design], np.random.default_rng(0), correlation)

    x, y, given = simulate(0.4)
    # Opposite correlations give y opposite noises.
    mean = (simulate(1)[1] + simulate(-1)[1]) / 2
    products = (x - mean) * (y - mean)
    oracle_zscore = products.sum() / np.sqrt(products @ products)
    # The statistic is on the scale of a squared z-score.
    zscore = np.sqrt(conditional_hsic(x, y, given=given).statistic)
    assert zscore == pytest.approx(oracle_zscore, rel=0.2)
