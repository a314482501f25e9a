"""The median bandwidth of one sorted column, and of a matrix that another thread writes to."""

import contextlib
import threading
import time

import numpy as np
import pytest
from scipy.spatial.distance import pdist, squareform

from distkern import equality, independence

MIN_ACCEPTED_CALLS = 30
COLUMNS = {
    "normal": lambda rng, n: rng.standard_normal(n),
    "two values": lambda rng, n: rng.permutation(n) % 2,
    "five values": lambda rng, n: rng.permutation(n) % 5,
    "a grid": lambda rng, n: rng.permutation(n) / 10,
    "mostly zero": lambda rng, n: np.where(np.arange(n) % 9, 0, rng.random(n)),
    "far clusters": lambda rng, n: rng.random(n) + 1e15 * (np.arange(n) % 2),
    "any magnitude": lambda rng, n: 10 ** rng.uniform(-100, 100, n),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_single_column_median_is_exact(kind):
    rng = np.random.default_rng(0)
    for n in (*range(2, 60), 257, 1000):
        x = COLUMNS[kind](rng, n).astype(float)
        distances = pdist(x[:, None], "cityblock")
        actual = independence.hsic(x, x, calibration=None).bandwidths[0]
        assert actual == np.median(distances[distances > 0])


def test_call_terminates_under_concurrent_writes_to_input():
    clean = squareform(pdist(np.random.default_rng(0).standard_normal((400, 2))))
    states = [clean * 0, clean, clean * 1e-3, clean * np.nan, clean, clean * 1e3]
    matrix, done = clean.copy(), threading.Event()

    bandwidths = []

    def write_states():
        while not done.is_set():
            for state in states:
                np.copyto(matrix, state)
            # A pause on a valid matrix lets some calls pass validation before the next write.
            np.copyto(matrix, clean)
            time.sleep(0.001)

    def run_tests():
        for call_count in range(3000):
            if call_count >= 300 and len(bandwidths) >= MIN_ACCEPTED_CALLS:
                break
            with contextlib.suppress(ValueError):
                bandwidths.extend(
                    equality.mmd(
                        matrix, groups=[0, 1] * 200, metric="precomputed", calibration=None
                    ).bandwidths
                )
        done.set()

    for target in (write_states, run_tests):
        threading.Thread(target=target, daemon=True).start()
    has_finished = done.wait(60)
    done.set()
    assert has_finished
    assert len(bandwidths) >= MIN_ACCEPTED_CALLS
