"""Loading and running a backend's instance directly, with no scheduler or frontend."""

import queue
import textwrap
from contextlib import contextmanager

import numpy as np
from prometheus_client import CollectorRegistry

from embedded_server.backends.interface import ModelSource, Placement
from embedded_server.backends.registry import find_backend
from embedded_server.messages import Request
from repotool.config import normalized, parse_config

CPU = Placement("model_0", "CPU")
GPU = Placement("model_0", "GPU")


class LoneHost:
    """A stand-in for a server that has no other model. It keeps the responses that are sent to it."""

    def __init__(self):
        self.metrics = CollectorRegistry()
        self.sent = queue.SimpleQueue()

    def send(self, request, response):
        self.sent.put((request, response))

    def is_ready(self, name, version=""):
        return False

    def responses(self):
        """Wait for responses, up to and including a final one."""
        responses = [self.sent.get(timeout=60)[1]]
        while not responses[-1].final:
            responses.append(self.sent.get(timeout=60)[1])
        return responses


def source_of(folder, config):
    (folder / "1").mkdir(parents=True, exist_ok=True)
    return ModelSource(normalized(parse_config(f'name: "{folder.name}" {config}')), folder, 1)


def write_python_model(folder, methods, head=""):
    (folder / "1").mkdir(parents=True, exist_ok=True)
    imports = "import json, os, sys, threading, time\nimport numpy as np\nimport triton_python_backend_utils as pb\n"
    body = textwrap.indent(textwrap.dedent(methods), "    ")
    (folder / "1" / "model.py").write_text(f"{imports}{textwrap.dedent(head)}\nclass TritonPythonModel:\n{body}")


@contextmanager
def loaded(source, placement=CPU, host=None):
    instance = find_backend(source.config).load(source, placement, host or LoneHost())
    try:
        yield instance
    finally:
        instance.close()


def request_for(source, outputs=None, fields=None, **inputs):
    """A request as admission would pass it on, with read-only inputs."""
    inputs = {name: np.array(array) for name, array in inputs.items()}
    for array in inputs.values():
        array.flags.writeable = False
    rows = len(next(iter(inputs.values()))) if source.config.max_batch_size else 1
    names = outputs or [tensor.name for tensor in source.config.output]
    return Request(source.config.name, inputs, respond=None, outputs=names, rows=rows, **(fields or {}))
