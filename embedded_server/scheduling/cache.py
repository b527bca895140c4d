"""The response cache: one store for the whole server, which evicts the least recently used entry."""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable

from embedded_server.messages import Request, Response
from repotool.tensors.wire import encode_tensor

_ENTRY_OVERHEAD_BYTES = 512


def request_digest(request: Request) -> bytes:
    """Covers the inputs and the outputs asked for. As in Triton, request parameters are no part of it."""
    digest = hashlib.sha256(repr(sorted(request.outputs)).encode())
    for name, array in sorted(request.inputs.items()):
        data = encode_tensor(array)
        digest.update(repr((name, array.shape, len(data))).encode())
        digest.update(data)
    return digest.digest()


class ResponseCache:
    def __init__(self, capacity_bytes: int) -> None:
        self._capacity = capacity_bytes
        self._used = 0
        self._entries: OrderedDict[Hashable, tuple[Response, int]] = OrderedDict()

    def get(self, key: Hashable) -> Response | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def put(self, key: Hashable, response: Response) -> None:
        arrays = response.outputs.values()
        size = _ENTRY_OVERHEAD_BYTES + sum(len(encode_tensor(a)) if a.dtype.hasobject else a.nbytes for a in arrays)
        if size > self._capacity or key in self._entries:
            return
        while self._used + size > self._capacity:
            self._used -= self._entries.popitem(last=False)[1][1]
        # Copies, since each output is a view that would keep its whole batch alive.
        outputs = {name: array.copy() for name, array in response.outputs.items()}
        self._entries[key] = Response(outputs, parameters=response.parameters), size
        self._used += size
