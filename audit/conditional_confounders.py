"""Periodic, spatial, tree-like and interacting confounders that x and y share.

Each design returns `given` and the shared mean. The `HELD_OUT` designs were written before the
regressions were, and first run after they were final.
"""

import numpy as np

from benchmarks.distributions import Array

Confounder = tuple[Array, Array]

# The number of rows of each design.
BASIC = {
    "daily cycle": 720, "weekend": 730, "spatial field": 1000, "undersampled field": 300,
    "interactions": 500, "tree": 500, "chessboard": 2000, "relu layer": 500,
}  # fmt: skip
DEVELOPMENT = {
    "irregular sawtooth": 800, "trend and two seasons": 1500, "field beside covariates": 1500,
    "random walk": 1000, "triple products": 800, "seasonal variance": 1000,
}  # fmt: skip
HELD_OUT = {
    "opening hours": 1344, "chirp": 1000, "volume field": 2000, "monitoring stations": 1500,
    "boosted stumps": 800, "sparse interactions": 1000,
}  # fmt: skip
ROW_COUNTS = BASIC | DEVELOPMENT | HELD_OUT
NOISE_SCALE = 0.5


def simulate_dataset(
    design: str, row_count: int, rng: np.random.Generator, noise_correlation: float = 0.0
) -> tuple[Array, Array, Array]:
    """x, y and `given`. With `noise_correlation` 0, x and y are independent given `given`."""
    simulate = next(function for designs, function in FAMILIES if design in designs)
    given, mean = simulate(design, row_count, rng)
    x_noise, y_noise = rng.normal(size=(2, row_count))
    y_noise = noise_correlation * x_noise + np.sqrt(1 - noise_correlation**2) * y_noise
    if design == "seasonal variance":
        return np.exp(mean) * x_noise, np.exp(mean) * y_noise, given
    return mean + NOISE_SCALE * x_noise, mean + NOISE_SCALE * y_noise, given


def simulate_field(points: Array, length_scale: float | Array, rng: np.random.Generator) -> Array:
    """A Gaussian random field with variance 1, from 100 random Fourier features."""
    phases = (points / length_scale) @ rng.normal(size=(points.shape[1], 100))
    return np.asarray(np.cos(phases + rng.uniform(0, 2 * np.pi, 100)).sum(1) / np.sqrt(50))


def simulate_tree(given: Array, depth: int, rng: np.random.Generator) -> Array:
    """A complete regression tree with random splits and standard normal leaf values."""
    columns = rng.integers(given.shape[1], size=2**depth)
    thresholds = rng.normal(size=2**depth) / 2
    node = np.ones(len(given), int)
    for _ in range(depth):
        node = 2 * node + (given[np.arange(len(given)), columns[node]] > thresholds[node])
    return rng.normal(size=2 ** (depth + 1))[node]


def simulate_basic(design: str, row_count: int, rng: np.random.Generator) -> Confounder:
    time = np.arange(row_count, dtype=float)
    match design:
        case "daily cycle":
            return time, np.sin(2 * np.pi * time / 24)
        case "weekend":
            return time, 1.0 * (time % 7 > 4)
        case "spatial field" | "undersampled field":
            given = rng.random((row_count, 2))
            return given, simulate_field(given, 0.05, rng)
        case "interactions":
            given = rng.normal(size=(row_count, 20))
            mean = (given[:, ::2] * given[:, 1::2]).sum(1)
            return given, mean / mean.std()
        case "tree":
            given = rng.normal(size=(row_count, 8))
            return given, simulate_tree(given, 4, rng)
        case "chessboard":
            given = rng.uniform(0, 6, (row_count, 2))
            return given, np.floor(given).sum(1) % 2
        case "relu layer":
            given = rng.normal(size=(row_count, 20))
            mean = np.maximum(given @ rng.normal(size=(20, 10)), 0) @ rng.normal(size=10)
            return given, mean / mean.std()
    raise KeyError(design)


def simulate_development(design: str, row_count: int, rng: np.random.Generator) -> Confounder:
    time = np.arange(row_count, dtype=float)
    match design:
        case "irregular sawtooth":
            time = rng.uniform(0, 60, row_count)
            return time, 2 * (time / rng.uniform(0.7, 1.5) % 1)
        case "trend and two seasons":
            yearly = np.cos(2 * np.pi * time / 365.25) * (1 + time / row_count)
            weekly = rng.normal(size=7)[time.astype(int) % 7] / 2
            return time, 3 * (time / row_count) ** 2 + yearly + weekly
        case "field beside covariates":
            points = rng.random((row_count, 2))
            covariates = rng.normal(size=(row_count, 4))
            mean = simulate_field(points, 0.08, rng) + covariates[:, 0] + np.tanh(covariates[:, 1])
            return np.column_stack([covariates, points]), mean
        case "random walk":
            return time, np.cumsum(rng.normal(size=row_count)) / 10
        case "triple products":
            given = rng.normal(size=(row_count, 9))
            return given, (given[:, :3] * given[:, 3:6] * given[:, 6:]).sum(1) / np.sqrt(3)
        case "seasonal variance":
            return time, 0.7 * np.sin(2 * np.pi * time / 12)
    raise KeyError(design)


def simulate_held_out(design: str, row_count: int, rng: np.random.Generator) -> Confounder:
    time = np.arange(row_count, dtype=float)
    match design:
        case "opening hours":
            is_open = (time % 24 >= 9) & (time % 24 < 18) & (time % 168 < 120)
            temperature = rng.normal(size=row_count)
            return np.column_stack([time, temperature]), 1.5 * is_open + temperature / 2
        case "chirp":
            time = rng.random(row_count)
            return time, np.sin(2 * np.pi * (5 * time + 30 * time**2))
        case "volume field":
            given = rng.random((row_count, 4))
            return given, simulate_field(given[:, :3], np.array([0.15, 0.15, 0.3]), rng)
        case "monitoring stations":
            stations = rng.random((30, 2))[np.arange(row_count) % 30]
            given = np.column_stack([stations, time // 30])
            field = simulate_field(given, np.array([0.2, 0.2, 8]), rng)
            return given, field + np.sin(2 * np.pi * given[:, 2] / 7) / 2
        case "boosted stumps":
            given = rng.normal(size=(row_count, 6))
            return given, np.sum([simulate_tree(given, 2, rng) for _ in range(5)], axis=0) / 2
        case "sparse interactions":
            given = rng.uniform(-2, 2, (row_count, 35))
            left, right = rng.permutation(35)[:12].reshape(2, 6)
            mean = (np.tanh(2 * given[:, left]) * given[:, right]).sum(1)
            return given, mean / mean.std()
    raise KeyError(design)


FAMILIES = (
    (BASIC, simulate_basic),
    (DEVELOPMENT, simulate_development),
    (HELD_OUT, simulate_held_out),
)
