"""Runs screens, in the calling process or as tasks on an executor."""

from .rounds import run_screen
from .workload import Settings, Workload

__all__ = ["Settings", "Workload", "run_screen"]
