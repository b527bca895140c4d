"""Running the command as a user would."""

import os
import pty
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest

REPOTOOL = [sys.executable, "-m", "repotool"]


def stand_in_gpu(**variables):
    """The variables that show a child process a card, with no CUDA behind it."""
    paths = [Path(__file__).parent / "nvml_stand_in", Path(__file__).parents[2]]
    return {"PYTHONPATH": os.pathsep.join(map(str, paths)), "CUDA_VISIBLE_DEVICES": "0", **variables}


def run_repotool(*arguments, timeout=300, **options):
    """The finished process, with text output. No failure may show a traceback."""
    process = subprocess.run(
        [*REPOTOOL, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )
    assert "Traceback" not in process.stderr, process.stderr
    assert "error: unexpected" not in process.stderr, process.stderr
    return process


def on_a_terminal(*arguments, until=None):
    """What the command draws on stderr when that is a terminal. It is stopped once it has printed the line `until`."""
    ours, theirs = pty.openpty()
    command, environment = [*REPOTOOL, *map(str, arguments)], os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, text=True, env=environment) as process:
        os.close(theirs)
        drawn = []
        reader = threading.Thread(target=_read_terminal, args=[ours, drawn])
        reader.start()
        for line in process.stdout:
            if until and until in line:
                process.terminate()
    reader.join()
    return b"".join(drawn).decode()


def _read_terminal(descriptor, drawn):
    with os.fdopen(descriptor, "rb", buffering=0) as terminal, suppress(OSError):  # Which is how a terminal ends.
        while data := terminal.read(4096):
            drawn.append(data)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def program_or_skip(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")
