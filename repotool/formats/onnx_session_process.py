"""The child process in which ONNX Runtime opens graphs, as its parent sees it.

A graph may be hostile, and opening one runs its constant parts. So the child has bounded time and memory, and is given
bytes and no path. One child serves a run of graphs, since starting it is most of the cost.
"""

import atexit
import json
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from repotool.processes import child_environment

TIME_LIMIT_SECONDS = 20
_IDLE_SECONDS = 2


class SessionProcess:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._idle: threading.Timer | None = None

    def start_early(self) -> None:
        """Lets it import ONNX Runtime while the caller does other work."""
        with self._lock:
            self._process = self._process or self._start()

    def request(self, model: bytes, level: str) -> dict[str, Any] | None:
        """None if the child died, or was ended at the time limit."""
        with self._lock:
            if self._idle:
                self._idle.cancel()
            process = self._process = self._process or self._start()
            assert process.stdin and process.stdout
            deadline = _after(TIME_LIMIT_SECONDS, process.kill)
            answer: dict[str, Any] | None = None
            try:
                with suppress(OSError, ValueError):
                    pickle.dump((model, level), process.stdin)
                    process.stdin.flush()
                    answer = json.loads(process.stdout.readline())
            finally:
                deadline.cancel()
                if answer is None:
                    self._stop()
            self._idle = _after(_IDLE_SECONDS, self.close)
            return answer

    def close(self) -> None:
        with self._lock:
            self._stop()

    def _start(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "repotool.formats.onnx_session_worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=child_environment()
            | {"ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        )

    def _stop(self) -> None:
        if self._process:
            process, self._process = self._process, None
            with suppress(OSError), process:
                process.kill()


def _after(seconds: float, action: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer


SESSION_PROCESS = SessionProcess()
atexit.register(SESSION_PROCESS.close)
