"""Trying a library in a child process, since a broken CUDA install can crash the one that loads it."""

import json
import signal
import subprocess
import sys
from enum import StrEnum

from repotool.processes import child_environment

_TIMEOUT_S = 300


class ProbeStatus(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_INSTALLED = "not installed"
    SKIPPED = "skipped"


def probe(name: str, *, on_cpu: bool = False) -> tuple[ProbeStatus, str]:
    """Run the probe of that name in `probe_worker`."""
    command = [sys.executable, "-P", "-m", "repotool.doctor.probe_worker", name]
    environment = child_environment() | ({"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {})
    try:
        run = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S, env=environment
        )
    except subprocess.TimeoutExpired:
        return ProbeStatus.FAILED, f"it had not ended after {_TIMEOUT_S} s"
    if run.returncode:
        how = signal.strsignal(-run.returncode) if run.returncode < 0 else f"exit status {run.returncode}"
        last_words = run.stderr.strip().rpartition("\n")[2]
        return ProbeStatus.FAILED, f"it stopped ({how}). {last_words}".rstrip()
    outcome, detail = json.loads(run.stdout)
    return ProbeStatus(outcome), " ".join(detail.split())
