"""The data and calls that the benchmarks time. The same arguments give the same data."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import pdist, squareform

from benchmarks.catalog import EQUALITY, get_default_part_count, get_test_function
from benchmarks.distributions import DISTRIBUTIONS, Array
from benchmarks.timing import Call

RESAMPLE_COUNT = 999
COLUMNS = 5
DEFAULTS: dict[str, object] = {"calibration": "auto", "n_resamples": 9_999}


def generate_arrays(*shapes: tuple[int, int], distribution: str = "normal") -> list[Array]:
    rng = np.random.default_rng(0)
    return [DISTRIBUTIONS[distribution](rng, shape) for shape in shapes]


def generate_inputs(
    test: str, n: int, columns: int = COLUMNS, part_count: int = 0, distribution: str = "normal"
) -> list[Array]:
    """Null data: `part_count` equal groups of n rows in all, or `part_count` blocks of n rows."""
    part_count = part_count or get_default_part_count(test)
    if test in EQUALITY:
        shapes = [((n + part) // part_count, columns) for part in range(part_count)]
    else:
        shapes = [(n, columns if part < 2 else min(columns, 3)) for part in range(part_count)]
    return generate_arrays(*shapes, distribution=distribution)


def pool_samples(samples: Sequence[Array]) -> tuple[Array, NDArray[np.intp]]:
    """The samples stacked, and each row's group."""
    sizes = [len(sample) for sample in samples]
    return np.concatenate(samples), np.repeat(np.arange(len(samples)), sizes)


def build_options(**options: object) -> dict[str, object]:
    """The keywords of a timed call, of which `options` may replace any."""
    return {
        "n_resamples": RESAMPLE_COUNT,
        "calibration": "monte-carlo",
        "rng": 0,
        "progress": False,
        **options,
    }


def create_call(test: str, data: Sequence[object], **options: object) -> Call:
    # `distance_correlation` does not resample, and takes no calibration keywords.
    keywords = options if test == "distance_correlation" else build_options(**options)
    return partial(get_test_function(test), *data, **keywords)


def generate_table_and_target(rows: int, columns: int) -> tuple[Array, Array]:
    table, target = generate_arrays((rows, columns), (rows, 1))
    return table, target[:, 0]


def generate_control_and_groups() -> list[Array]:
    """A perturbation screen: 2,000 controls, then 50 groups of 300, in 50 columns."""
    return generate_arrays((2_000, 50), *[(300, 50)] * 50)


def generate_conditional_table(n: int, given: int) -> Array:
    """x, y and the given columns, side by side."""
    return np.random.default_rng(0).standard_normal((n, 2 + given))


def generate_distances_and_groups(n: int) -> tuple[Array, NDArray[np.intp]]:
    rows, groups = pool_samples(generate_inputs("energy_distance", n))
    return squareform(pdist(rows)), groups
