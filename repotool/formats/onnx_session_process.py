"""The child process in which ONNX Runtime opens graphs, as its parent sees it.

A graph may be hostile, and opening one runs its constant parts. So the child has bounded time and memory, and is given
bytes and no path. One child serves a run of graphs, since starting it is most of the cost.
"""

import atexit
import json
import math
import pickle
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from repotool.processes import child_environment

TIME_LIMIT_SECONDS = 20
_IDLE_SECONDS = 2
_WATCH_SECONDS = 0.5


class SessionProcess:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._deadline_lock = threading.Lock()
        self._ends_at = math.inf  # At the time limit of a request, or after an idle spell.

    def start_early(self) -> None:
        """Lets it import ONNX Runtime while the caller does other work."""
        with self._lock:
            self._allow(TIME_LIMIT_SECONDS)
            self._process = self._process or self._start()

    def request(self, model: bytes, level: str) -> dict[str, Any] | None:
        """None if the child died, or was ended at the time limit."""
        with self._lock:
            self._allow(TIME_LIMIT_SECONDS)
            if self._process and self._process.poll() is not None:
                self._stop()
            process = self._process = self._process or self._start()
            assert process.stdin and process.stdout
            answer: dict[str, Any] | None = None
            try:
                with suppress(OSError, ValueError):
                    pickle.dump((model, level), process.stdin)
                    process.stdin.flush()
                    answer = json.loads(process.stdout.readline())
            finally:
                if answer is None:
                    self._stop()
            self._allow(_IDLE_SECONDS)
            return answer

    def close(self) -> None:
        with self._lock:
            self._stop()

    def _start(self) -> "subprocess.Popen[bytes]":
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "repotool.formats.onnx_session_worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=child_environment()
            | {"ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        )
        threading.Thread(target=self._watch, args=[process], daemon=True).start()
        return process

    def _watch(self, process: "subprocess.Popen[bytes]") -> None:
        """One thread for the child's life, since a timer for each request costs as much as a small graph."""
        while process.returncode is None:
            time.sleep(_WATCH_SECONDS)
            with self._deadline_lock:
                if time.monotonic() > self._ends_at:
                    process.kill()
                    process.wait()

    def _allow(self, seconds: float) -> None:
        with self._deadline_lock:
            self._ends_at = time.monotonic() + seconds

    def _stop(self) -> None:
        if self._process:
            process, self._process = self._process, None
            with suppress(OSError), process:
                process.kill()


SESSION_PROCESS = SessionProcess()
atexit.register(SESSION_PROCESS.close)
