"""From a workload to the requests that the generator's workers will send."""

import itertools
import math
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.shared_memory import SharedMemory

from perf.clients.base import Client, InferRequest, RefusedError, UnreachableError
from perf.generator.messages import Script
from perf.workload import Workload
from repotool.errors import RepotoolError
from repotool.tensors.spec import VARIABLE
from repotool.tensors.wire import encode_tensor

_ALIGNMENT = 64


def request_lists(workload: Workload, lanes: int, binary: bool) -> list[list[InferRequest]]:
    """One list for a stateless model; otherwise one for each of the `lanes` sequences that are open at once."""
    model = workload.model
    sequences = [
        [InferRequest(model.name, step, model.version, binary=binary) for step in steps] for steps in workload.sequences
    ]
    if not model.stateful:
        return sequences
    # Random, so as not to cut into the sequences of the server's other clients.
    identifiers = itertools.count(secrets.randbelow(1 << 30) + 1)
    shares = [sequences[lane % len(sequences) :: lanes] for lane in range(lanes)]
    return [[step for steps in share for step in _as_sequence(steps, next(identifiers))] for share in shares]


def _as_sequence(steps: Sequence[InferRequest], identifier: int) -> Iterator[InferRequest]:
    for position, step in enumerate(steps):
        flags = {"sequence_start": position == 0, "sequence_end": position == len(steps) - 1}
        yield replace(step, parameters={"sequence_id": identifier, **flags})


def send_trial_request(client: Client, request: InferRequest, workload: Workload, timeout: float) -> None:
    """One request goes first, so that wrong inputs give one message and not a run of errors."""
    if workload.model.stateful:
        request = replace(request, parameters={**request.parameters, "sequence_end": True})
    try:
        client.infer(request, timeout)
    except RefusedError as error:
        raise RefusedError(
            f"{request.model!r} refused a trial request ({workload.description}): {error}",
            "Give other sizes with --shape, or real inputs with --input-data.",
        ) from error


def encode_script(client: Client, requests: Sequence[InferRequest], first: int = 0) -> Script:
    ends = tuple(position for position, request in enumerate(requests) if request.parameters.get("sequence_end"))
    return Script([client.encode(request) for request in requests], ends, first=first)


@contextmanager
def in_shared_memory(
    client: Client, workload: Workload, lists: list[list[InferRequest]]
) -> Iterator[list[list[InferRequest]]]:
    """The same requests, with their inputs and their outputs of fixed size in a registered region."""
    region = f"repotool_{secrets.token_hex(6)}"
    content = bytearray()

    def place(data: bytes) -> dict[str, int | str]:
        content.extend(bytes(-len(content) % _ALIGNMENT))
        content.extend(data)
        offset = len(content) - len(data)
        return {"shared_memory_region": region, "shared_memory_offset": offset, "shared_memory_byte_size": len(data)}

    model = workload.model
    rows = len(next(iter(lists[0][0].inputs.values()))) if model.batched else 1
    # Answers are not read, so all of them can be written to the same place.
    outputs = {
        spec.name: place(bytes(rows * math.prod(spec.shape[model.batched :]) * spec.datatype.element_size))
        for spec in model.outputs
        if spec.datatype.element_size and VARIABLE not in spec.shape[model.batched :]
    }

    def move(request: InferRequest) -> InferRequest:
        inputs = {name: place(encode_tensor(array)) for name, array in request.inputs.items()}
        return replace(request, outputs=tuple(spec.name for spec in model.outputs), shared=inputs | outputs)

    moved = [[move(request) for request in requests] for requests in lists]
    with _registered(client, region, content):
        yield moved


@contextmanager
def _registered(client: Client, region: str, content: bytearray) -> Iterator[None]:
    memory = SharedMemory(region, create=True, size=len(content))
    try:
        assert memory.buf is not None
        memory.buf[: len(content)] = content
        try:
            client.register_region(region, f"/{region}", len(content))
        except RefusedError as error:
            raise RepotoolError(
                f"The server refused shared memory: {error}",
                "It must run on this machine, and be started with --allow-client-shm=true.",
            ) from error
        try:
            yield
        finally:
            with suppress(RefusedError, UnreachableError):
                client.unregister_region(region)
    finally:
        memory.close()
        memory.unlink()
