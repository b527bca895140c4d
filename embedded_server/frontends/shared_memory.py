"""The system shared memory regions that clients have registered."""

import mmap
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from embedded_server.errors import ErrorStatus, ServerError, invalid
from embedded_server.messages import Parameters

_POSIX_OBJECTS = Path("/dev/shm")


@dataclass(frozen=True)
class _Region:
    key: str
    offset: int
    byte_size: int
    memory: mmap.mmap  # Never closed by hand: a request may still hold a view of it after it is unregistered.


class SharedMemory:
    def __init__(self, allowed: bool) -> None:
        self.allowed = allowed
        self._regions: dict[str, _Region] = {}

    def register(self, name: str, key: str, offset: int, byte_size: int) -> None:
        self._require_allowed()
        if name in self._regions:
            raise ServerError(ErrorStatus.ALREADY_EXISTS, f"shared memory region '{name}' already in manager")
        memory = _map(key)
        if offset < 0 or byte_size < 0 or offset + byte_size > len(memory):
            raise invalid(f"failed to register shared memory region '{name}': '{key}' has only {len(memory)} bytes")
        self._regions[name] = _Region(key, offset, byte_size, memory)

    def unregister(self, name: str) -> None:
        """An empty name stands for every region."""
        if name:
            self._regions.pop(name, None)
        else:
            self._regions.clear()

    def status(self, name: str) -> list[dict[str, Any]]:
        if name and name not in self._regions:
            raise ServerError(ErrorStatus.NOT_FOUND, f"Unable to find system shared memory region: '{name}'")
        return [
            {"name": each, "key": region.key, "offset": region.offset, "byte_size": region.byte_size}
            for each, region in sorted(self._regions.items())
            if name in ("", each)
        ]

    def view(self, parameters: Parameters) -> memoryview:
        """The bytes that a tensor's `shared_memory_*` parameters point to."""
        self._require_allowed()
        name = str(parameters["shared_memory_region"])
        offset, size = parameters.get("shared_memory_offset", 0), parameters.get("shared_memory_byte_size")
        if not isinstance(offset, int) or not isinstance(size, int):
            raise invalid(f"shared memory region '{name}' needs an integer 'shared_memory_byte_size' and offset")
        region = self._regions.get(name)
        if region is None:
            raise ServerError(ErrorStatus.NOT_FOUND, f"Unable to find shared memory region: '{name}'")
        start = region.offset + offset
        # Touching a page of an object that its owner has since truncated would kill the process.
        if offset < 0 or size < 0 or offset + size > region.byte_size or start + size > region.memory.size():
            raise invalid(f"Invalid offset + byte size for shared memory region: '{name}'")
        return memoryview(region.memory)[start : start + size]

    def _require_allowed(self) -> None:
        if not self.allowed:
            raise invalid("Client shared memory is disabled. Start the server with --allow-client-shm=true.")


def _map(key: str) -> mmap.mmap:
    name = key.lstrip("/")
    if "/" in name:
        raise invalid(f"the shared memory key '{key}' is a path; it must be a name, such as '/input_data'")
    try:
        descriptor = os.open(_POSIX_OBJECTS / name, os.O_RDWR | os.O_NOFOLLOW)
        try:
            return mmap.mmap(descriptor, 0)
        finally:
            os.close(descriptor)
    except (OSError, ValueError) as error:
        raise ServerError(ErrorStatus.INTERNAL, f"Unable to open shared memory region: '{key}'") from error
