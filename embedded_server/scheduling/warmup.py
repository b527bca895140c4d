"""`model_warmup`: the batches that each instance runs before it takes traffic."""

import threading
from pathlib import Path

from embedded_server.backends.interface import Instance, ModelSource
from embedded_server.backends.layout import read_datatype
from embedded_server.messages import Request, Response
from embedded_server.scheduling.constants import random_bits, read_tensor_file, zeros
from embedded_server.scheduling.dispatch import execute
from repotool.config import model_config_pb2
from repotool.errors import RepotoolError
from repotool.tensors.spec import Shape
from repotool.tensors.wire import Array


def warm_up(instance: Instance, source: ModelSource) -> None:
    """Call on the instance's own thread. Raises RepotoolError if a sample fails, which in Triton too fails the load."""
    config = source.config
    for sample in config.model_warmup:
        batch = (1,) if config.max_batch_size else ()
        inputs = {name: _tensor(setting, batch, source.folder) for name, setting in sample.inputs.items()}
        for _ in range(max(1, sample.count) if sample.batch_size else 0):
            if failures := _run(instance, source, inputs, sample.batch_size):
                raise RepotoolError(
                    f"Warm-up sample '{sample.name}' of model '{config.name}' failed: {failures[0]}",
                    "Give it inputs that the model accepts; for ids, zero_data is safer than random_data.",
                )


def _tensor(setting: model_config_pb2.ModelWarmup.Input, batch: Shape, folder: Path) -> Array:
    shape, datatype = (*batch, *setting.dims), read_datatype(setting.data_type)
    if setting.input_data_file:
        return read_tensor_file(folder / "warmup" / setting.input_data_file, datatype, shape)
    return random_bits(shape, datatype) if setting.random_data else zeros(shape, datatype)


def _run(instance: Instance, source: ModelSource, inputs: dict[str, Array], size: int) -> list[str]:
    """Run `size` requests of one row as a batch, as Triton does, and return their errors."""
    failures = []
    finished = threading.Semaphore(0)

    def respond(response: Response) -> None:
        if response.error:
            failures.append(str(response.error))
        if response.final:
            finished.release()

    config = source.config
    outputs = tuple(tensor.name for tensor in config.output)
    requests = [Request(config.name, dict(inputs), respond, str(source.version), outputs=outputs) for _ in range(size)]
    for response in execute(instance, requests).responses:
        if response is not None:
            respond(response)
    for _ in requests:
        finished.acquire()  # A decoupled model may answer later.
    return failures
