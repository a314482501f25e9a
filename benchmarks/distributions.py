"""Arrays of independent entries, by the name of their distribution."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Sampler = Callable[[np.random.Generator, tuple[int, int]], Array]


def _create_discrete_sampler(level_count: int) -> Sampler:
    return lambda rng, shape: rng.integers(level_count, size=shape).astype(np.float64)


DISTRIBUTIONS: dict[str, Sampler] = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "exponential": lambda rng, shape: rng.standard_exponential(shape),
    "Student t(3)": lambda rng, shape: rng.standard_t(3, shape),
    "Cauchy": lambda rng, shape: rng.standard_cauchy(shape),
    "binary": _create_discrete_sampler(2),
    "three-level": _create_discrete_sampler(3),
    "five-level": _create_discrete_sampler(5),
}
