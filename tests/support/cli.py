"""Running the command as a user would."""

import shutil
import socket
import subprocess
import sys

import pytest

REPOTOOL = [sys.executable, "-m", "repotool"]


def run_repotool(*arguments, timeout=300, **options):
    """The finished process, with text output. No failure may show a traceback."""
    process = subprocess.run(
        [*REPOTOOL, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )
    assert "Traceback" not in process.stderr, process.stderr
    assert "error: unexpected" not in process.stderr, process.stderr
    return process


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def program_or_skip(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")
