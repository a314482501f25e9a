"""One run of the audit: named seeds, the worker processes and the count of failed rows."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks.distributions import Array
from benchmarks.filters import matches_filters
from benchmarks.markdown import Table

Trial = Callable[[np.random.Generator], float | Sequence[float]]


def create_generator(name: str, index: int = 0) -> np.random.Generator:
    """The stream of one data set of a cell, whichever process runs it and whatever else runs."""
    seed = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "big")
    return np.random.default_rng([seed, index])


def _run_trial(trial: Trial, name: str, index: int) -> float | Sequence[float]:
    return trial(create_generator(name, index))


@dataclass
class Run:
    pool: Executor
    small: bool
    filters: Sequence[str]
    row_count: int = 0
    failure_count: int = 0

    def is_selected(self, name: str) -> bool:
        return matches_filters(name, self.filters)

    def run_trials(self, name: str, trial: Trial, count: int) -> Array:
        """The outcomes of `count` independent trials, seeded by `name`."""
        chunk_size = max(1, count // 16)
        outcomes = self.pool.map(
            partial(_run_trial, trial, name), range(count), chunksize=chunk_size
        )
        return np.array(list(outcomes))

    def record_row(self, table: Table, *cells: str, passed: bool | None) -> None:
        """Adds a row with its pass or fail status. `passed=None` marks a row without a bound."""
        self.row_count += 1
        if passed is None:
            table.add_row(*cells, "reported")
        else:
            self.failure_count += not passed
            table.add_row(*cells, "pass" if passed else "**FAIL**")
