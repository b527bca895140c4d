"""Runs step.py on each request."""

import json
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils
from step import Step


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"]).get("parameters", {})
        self.step = Step(Path(__file__).parent, {key: value["string_value"] for key, value in parameters.items()})

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.respond(request) for request in requests]

    def respond(self, request: Any) -> Any:
        try:
            outputs = self.step.run({tensor.name(): tensor.as_numpy() for tensor in request.inputs()})
        except ValueError as error:  # Returned and not raised, so that it fails only this request.
            return pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error), pb_utils.TritonError.INVALID_ARG))
        wanted = request.requested_output_names()
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, outputs[name]) for name in wanted])
