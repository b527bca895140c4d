"""Starting our own modules in other processes, and knowing how many can run at once."""

import math
import os
from pathlib import Path

import repotool


def child_environment() -> dict[str, str]:
    """For a child run with `python -P -m`: it finds this same copy of repotool, even in an uninstalled checkout."""
    root = Path(repotool.__file__).parent.parent
    environment = dict(os.environ)
    if (root / "pyproject.toml").exists():
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), environment.get("PYTHONPATH")]))
    return environment


def usable_cores() -> int:
    """The cores that this process may use, which in a container are fewer than the machine's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # No cgroup, or its quota is "max".
        return cores
