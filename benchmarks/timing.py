"""Best-of-several timing."""

import time
from collections.abc import Callable

Call = Callable[[], object]

MIN_REPEATS = 5


def measure_time(call: Call, clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    call()
    return clock() - start


def repeat_timer(timer: Callable[[], float], time_budget: float = 2.0) -> float:
    """The minimum of repeated timings, which excludes the cold first call and other load.

    Fast calls repeat for a fifth of `time_budget` seconds. Slow calls stop when it is exceeded.
    """
    min_seconds = float("inf")
    total_seconds = 0.0
    repeat_count = 0
    while total_seconds < (time_budget if repeat_count < MIN_REPEATS else time_budget / 5):
        seconds = timer()
        min_seconds = min(min_seconds, seconds)
        total_seconds = total_seconds + seconds
        repeat_count = repeat_count + 1
    return min_seconds


def measure_min_time(call: Call, time_budget: float = 2.0) -> float:
    return repeat_timer(lambda: measure_time(call), time_budget)
