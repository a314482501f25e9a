"""Describes the hardware on which a measurement runs."""

import os
import platform
import re
from pathlib import Path


def count_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def describe_hardware() -> str:
    path = Path("/proc/cpuinfo")
    text = path.read_text() if path.exists() else ""
    info = dict(re.findall(r"^(.+?)\t*: (.+)$", text, flags=re.MULTILINE))
    name = info.get("model name") or platform.processor() or platform.machine()
    # Virtual machines often hide the generation from the name.
    if "cpu family" in info:
        name += f" (family {info['cpu family']}, model {info['model']})"
    return f"{name}, {count_cores()} cores"
