"""Waking an event loop on time. Its own timers round to a millisecond, which would count as the server's latency."""

import asyncio
import ctypes
import os
import sys
import time
from collections.abc import Callable

_ABSOLUTE_TIME = 1  # TFD_TIMER_ABSTIME


class Alarm:
    """Calls back at a `time.monotonic()` moment: through a timerfd on Linux, and the loop's timer elsewhere."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._callback = callback
        self._handle: asyncio.Handle | None = None
        self._descriptor = -1
        if sys.platform == "linux":
            self._libc = ctypes.CDLL(None)
            self._interval_and_moment = (ctypes.c_long * 4)()
            self._descriptor = self._libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor >= 0:
            self._loop.add_reader(self._descriptor, callback)

    def set(self, moment: float) -> None:
        """Must be called again, or the alarm closed, in each callback: that is what silences it."""
        if self._descriptor < 0:
            self._handle = self._loop.call_later(moment - time.monotonic(), self._callback)
            return
        self._interval_and_moment[2:] = list(divmod(int(moment * 1e9) + 1, 10**9))
        self._libc.timerfd_settime(self._descriptor, _ABSOLUTE_TIME, self._interval_and_moment, None)

    def close(self) -> None:
        if self._handle:
            self._handle.cancel()
        if self._descriptor >= 0:
            self._loop.remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = -1
