"""Messages between the server and a model's process, over a Unix socket.

A frame is two lengths, a pickled description, and then the bytes of every tensor. The tensors that arrive are aligned,
writable views of one buffer, so a batch costs one system call each way however many requests it holds.
"""

import pickle
import socket
import struct
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from repotool.tensors.datatypes import DataType
from repotool.tensors.wire import Array, decode_tensor, encode_tensor

_LENGTHS = struct.Struct("<QQ")
_ALIGNMENT = 16
_READ_AHEAD = 64 * 1024
_COPY_BELOW = 16 * 1024  # Smaller tensors are cheaper to copy than to describe to the kernel.
_MAX_PARTS = 1024  # IOV_MAX.
_SOCKET_BUFFER = 4 * 1024 * 1024
_STRINGS = DataType.BYTES.value


class Message(NamedTuple):
    kind: str
    body: Any = None
    tensors: Sequence[Mapping[str, Array]] = ()  # A group for each request or response.


class Channel:
    """Any thread may send, and one may receive. Both raise ConnectionError once the other end has gone."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        self._socket = connection
        self._sending = threading.Lock()
        self._unread = b""

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Message) -> None:
        parts = _frame(message)
        with self._sending:
            try:
                self._write(parts)
            except OSError as error:
                raise ConnectionError(str(error)) from error

    def receive(self) -> Message:
        try:
            description_size, payload_size = _LENGTHS.unpack(self._read(_LENGTHS.size))
            frame = self._read(description_size + payload_size)
        except OSError as error:
            raise ConnectionError(str(error)) from error
        kind, body, groups = pickle.loads(frame[payload_size:])
        tensors = [{name: _view(frame, *place) for name, place in group.items()} for group in groups]
        return Message(kind, body, tensors)

    def shut_down(self) -> None:
        """Wake the threads that wait on either end, even if a forked process holds a copy of the socket."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _write(self, parts: list[Any]) -> None:
        for first in range(0, len(parts), _MAX_PARTS):
            some = parts[first : first + _MAX_PARTS]
            sent = self._socket.sendmsg(some)
            for part in some:
                if sent < len(part):
                    self._socket.sendall(memoryview(part)[max(sent, 0) :])
                sent -= len(part)

    def _read(self, size: int) -> memoryview:
        # Each system call gives up the GIL, which a busy event loop is slow to give back, so make few.
        if not self._unread:
            self._unread = self._socket.recv(_READ_AHEAD)
        buffer = np.empty(size, np.uint8).data
        filled = min(size, len(self._unread))
        buffer[:filled] = self._unread[:filled]
        self._unread = self._unread[filled:]
        while filled < size:
            received = self._socket.recv_into(buffer[filled:], 0, socket.MSG_WAITALL)
            if not received:
                raise ConnectionError("the other process has gone")
            filled += received
        return buffer


@cache
def _datatype_name(dtype: np.dtype[Any]) -> str:
    return DataType.from_dtype(dtype).value


@cache
def _dtype(name: str) -> np.dtype[Any]:
    return DataType(name).dtype


def _frame(message: Message) -> list[Any]:
    parts: list[Any] = []
    groups = []
    offset = 0
    for tensors in message.tensors:
        group = {}
        for name, array in tensors.items():
            datatype = _datatype_name(array.dtype)
            copied = array.nbytes < _COPY_BELOW or datatype == _STRINGS
            data = encode_tensor(array) if copied else array.ravel().view(np.uint8)
            group[name] = (datatype, array.shape, offset, len(data))
            parts.append(data)
            if padding := -len(data) % _ALIGNMENT:
                parts.append(bytes(padding))
            offset += len(data) + padding
        groups.append(group)
    description = pickle.dumps((message.kind, message.body, groups))
    return [_LENGTHS.pack(len(description), offset), *parts, description]


def _view(frame: memoryview, datatype: str, shape: tuple[int, ...], offset: int, size: int) -> Array:
    if datatype == _STRINGS:
        return decode_tensor(frame[offset : offset + size], DataType.BYTES, shape)
    return np.ndarray(shape, _dtype(datatype), frame, offset)
