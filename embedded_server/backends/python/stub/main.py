"""The life of a model's process."""

import ctypes
import faulthandler
import json
import logging
import os
import select
import signal
import socket
import sys
from pathlib import Path
from typing import Any

from embedded_server.backends.python.channel import Channel, Message
from embedded_server.backends.python.stub.errors import TritonModelException
from embedded_server.backends.python.stub.execution import Executor, describe
from embedded_server.backends.python.stub.importing import import_model_class
from embedded_server.backends.python.stub.link import connect, exit_with_children, link
from embedded_server.backends.python.stub.model_config import ModelConfig

_PR_SET_PDEATHSIG = 1


def main() -> None:
    batch_descriptor, event_descriptor, version_folder, file = sys.argv[1:]
    del sys.argv[1:]  # Models call argparse.
    _follow_the_server()
    batches = _inherited_channel(batch_descriptor)
    connect(_inherited_channel(event_descriptor), version_folder)
    try:
        _live(batches, Path(version_folder), Path(file))
    except ConnectionError:
        exit_with_children()


def _live(batches: Channel, version_folder: Path, file: Path) -> None:
    kind, arguments, _ = batches.receive()
    try:
        model_class = import_model_class(version_folder, file)
        if kind == "complete":
            batches.send(Message("done", _complete_config(model_class, arguments)))
            return
        model = _initialize(model_class, arguments)
    except BaseException as error:
        batches.send(Message("failed", describe(error)))
        return
    config, version = json.loads(arguments["model_config"]), int(arguments["model_version"])
    batches.send(Message("done"))
    _serve(batches, Executor(model, config, arguments["model_instance_name"], version))
    try:
        if hasattr(model, "finalize"):
            model.finalize()
    except BaseException as error:
        link().send("log", (logging.ERROR, f"finalize failed: {describe(error)}"))
    batches.send(Message("done"))


def _complete_config(model_class: Any, config_json: str) -> str:
    config = ModelConfig(config_json)
    if hasattr(model_class, "auto_complete_config"):
        config = model_class.auto_complete_config(config)
    if not isinstance(config, ModelConfig):
        raise TritonModelException("auto_complete_config must return the ModelConfig that it was given.")
    return json.dumps(config.as_dict())


def _initialize(model_class: Any, arguments: dict[str, str]) -> Any:
    model = model_class()
    if hasattr(model, "initialize"):
        model.initialize(dict(arguments))
    return model


def _serve(batches: Channel, executor: Executor) -> None:
    while True:
        if executor.rescheduled:
            executor.run_rescheduled()
            # The server sends one message and waits, so none can be hidden in the channel's buffer.
            if not select.select([batches], [], [], 0)[0]:
                continue
        message = batches.receive()
        if message.kind == "finalize":
            return
        batches.send(executor.answer(message))


def _inherited_channel(descriptor: str) -> Channel:
    connection = socket.socket(fileno=int(descriptor))
    connection.set_inheritable(False)
    return Channel(connection)


def _follow_the_server() -> None:
    """Outlive a signal that asks the server to drain, but never the server itself."""
    faulthandler.enable()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    # multiprocessing ends its forked workers with SIGTERM.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    if sys.platform == "linux":
        # The link notices a closed socket, but only if it can get the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
