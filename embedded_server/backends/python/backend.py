"""The Python backend."""

import json

from embedded_server.backends.interface import Host, ModelSource, Placement
from embedded_server.backends.python.environment import find_interpreter
from embedded_server.backends.python.instance import PythonInstance
from embedded_server.backends.python.process import ModelProcess, StubCommand
from embedded_server.backends.settings import model_file
from repotool.config import ModelConfig, config_from_json, config_to_json
from repotool.formats.python import read_python_model


class PythonBackend:
    def complete_config(self, source: ModelSource) -> ModelConfig:
        program = _program(source, source.config.name)
        if not read_python_model(program.file).auto_completes:
            return source.config  # Saves importing the model, and often PyTorch, a second time.
        process = ModelProcess(program, None, lambda _: None)
        try:
            return config_from_json(process.call("complete", json.dumps(config_to_json(source.config))))
        finally:
            process.stop(0)
            process.finish()
            process.batches.close()

    def load(self, source: ModelSource, placement: Placement, host: Host) -> PythonInstance:
        arguments = {
            "model_config": json.dumps(config_to_json(source.config)),
            "model_instance_kind": placement.kind,
            "model_instance_name": placement.name,
            "model_instance_device_id": str(placement.gpu),
            "model_repository": str(source.folder.absolute()),
            "model_version": str(source.version),
            "model_name": source.config.name,
        }
        return PythonInstance(_program(source, placement.name), arguments, source, host)


def _program(source: ModelSource, name: str) -> StubCommand:
    file = model_file(source, "model.py").absolute()
    return StubCommand(name, find_interpreter(source), source.version_folder.absolute(), file)
