"""The library's tests by name and family."""

from collections.abc import Callable
from typing import Any

from distkern import equality, independence

PAIRWISE = ("distance_covariance", "hsic")
MUTUAL = ("dhsic", "distance_multivariance")
EQUALITY = ("energy_distance", "mmd", "ball_divergence")
TESTS = PAIRWISE + MUTUAL + EQUALITY
KERNEL = ("hsic", "dhsic", "mmd")
APPROXIMABLE = tuple(test for test in TESTS if test != "ball_divergence")


def get_test_function(name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = getattr(
        equality if hasattr(equality, name) else independence, name
    )
    return function


def get_default_part_count(test: str) -> int:
    """Blocks or groups. With only two, a mutual test would repeat a pairwise one."""
    return 3 if test in MUTUAL else 2
