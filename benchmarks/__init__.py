"""Timing and memory commands: ``python -m benchmarks.peers``, ``memory``, ``cliffs``, ``sweep``."""
