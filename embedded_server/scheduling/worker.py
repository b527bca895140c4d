"""A model instance and the thread that it lives on."""

import ctypes
import logging
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from embedded_server.backends.interface import Instance, Placement

_log = logging.getLogger(__name__)
_Job = Callable[[Instance], None]


def _return_freed_memory() -> None:
    """glibc would keep an unloaded model's weights in the heap of its dead thread."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class Worker:
    """Loads an instance, runs jobs on it one after another, and closes it.

    Serving a scheduler's queue is one long job. So an instance passes to a new scheduler, without a reload, by being
    given the next job: it starts as soon as the old queue has drained.
    """

    def __init__(self, placement: Placement, load: Callable[[], Instance]) -> None:
        self.placement = placement
        self.loaded: Future[None] = Future()
        self._closed: Future[None] = Future()
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        for future in (self.loaded, self._closed):
            future.set_running_or_notify_cancel()  # A waiter that gives up must not cancel them.
        # A daemon, so that a model that hangs cannot keep the process alive.
        threading.Thread(target=self._live, args=[load], name=placement.name, daemon=True).start()

    def run(self, job: _Job) -> None:
        self._jobs.put(job)

    def close(self) -> Future[None]:
        """Close the instance, after the jobs that it already has."""
        self._jobs.put(None)
        return self._closed

    def _live(self, load: Callable[[], Instance]) -> None:
        try:
            self._work(load)
        except Exception:
            _log.exception("Instance %s failed.", self.placement.name)
        _return_freed_memory()
        self._closed.set_result(None)

    def _work(self, load: Callable[[], Instance]) -> None:
        try:
            instance = load()
        except Exception as error:
            self.loaded.set_exception(error)
            return
        self.loaded.set_result(None)
        try:
            while job := self._jobs.get():
                job(instance)
        finally:
            instance.close()
