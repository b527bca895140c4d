"""Writes type stubs for tritonclient's `ModelConfig`, which ships without any. `make lint` runs it before mypy."""

import subprocess
import sys
from pathlib import Path

from google.protobuf.compiler.plugin_pb2 import CodeGeneratorRequest, CodeGeneratorResponse

from repotool.config.schema import model_config_pb2

if __name__ == "__main__":
    schema = model_config_pb2.DESCRIPTOR
    request = CodeGeneratorRequest(file_to_generate=[schema.name], parameter="quiet")
    request.proto_file.add().ParseFromString(schema.serialized_pb)
    plugin = [sys.executable, "-m", "mypy_protobuf.main"]
    answer = subprocess.run(plugin, input=request.SerializeToString(), stdout=subprocess.PIPE, check=True).stdout
    for stub in CodeGeneratorResponse.FromString(answer).file:
        path = Path(sys.argv[1], stub.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(stub.content)
