"""The engine for machines with vLLM and a GPU."""

import base64
import importlib
import io
import json
import os
import typing
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from embedded_server.backends.interface import ModelSource, Placement
from embedded_server.backends.vllm.engine import Candidates, Completion, EngineOutput, EngineRequest
from repotool.backends.vllm import ADAPTERS_FILE, ENGINE, wants_adapters
from repotool.config.schema import parameter
from repotool.gpus import visible_gpus
from repotool.llm.engine_file import read_engine_file


class VllmEngine:
    def __init__(self, arguments: dict[str, Any], source: ModelSource, placement: Placement) -> None:
        self._adapters = (
            read_engine_file(source.version_folder / ADAPTERS_FILE).values if wants_adapters(arguments) else {}
        )
        # vLLM's workers are processes of their own. They must not be forked from a server with threads.
        with _environment({"VLLM_WORKER_MULTIPROC_METHOD": "spawn", **_devices(source, placement)}):
            self._vllm = importlib.import_module("vllm")
            self._engine = self._vllm.AsyncLLMEngine.from_engine_args(self._vllm.AsyncEngineArgs(**arguments))
        self.description = f"vLLM {self._vllm.__version__}"

    async def generate(self, prompt: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        parameters = dict(prompt.parameters)
        adapter = self._adapter(parameters.pop("lora_name", None))
        sampling, rendered = self._sampling(parameters), await self._render(prompt)
        # vLLM aborts a request whose generator is closed.
        async with aclosing(self._engine.generate(rendered, sampling, uuid.uuid4().hex, lora_request=adapter)) as steps:
            async for step in steps:
                yield EngineOutput(
                    len(step.prompt_token_ids), [_completion(each) for each in step.outputs], step.finished
                )

    def close(self) -> None:
        self._engine.shutdown()

    def _sampling(self, parameters: dict[str, Any]) -> Any:
        """Triton's clients send numbers as text too, and the backend converts them."""
        kinds = self._vllm.SamplingParams.__annotations__
        for name, value in parameters.items():
            kind = next(iter(typing.get_args(kinds.get(name))), kinds.get(name))
            if kind in (int, float) and value is not None:
                parameters[name] = kind(value)
        if (structure := parameters.get("structured_outputs")) is not None:
            fields = json.loads(structure) if isinstance(structure, str) else structure
            parameters["structured_outputs"] = self._vllm.sampling_params.StructuredOutputsParams(**fields)
        try:
            return self._vllm.SamplingParams(**parameters)
        except TypeError as error:
            raise ValueError(f"Invalid sampling_parameters: {error}") from error

    async def _render(self, prompt: EngineRequest) -> Any:
        content: dict[str, Any] = {"prompt": prompt.text}
        if prompt.images:
            pillow = importlib.import_module("PIL.Image")
            images = [pillow.open(io.BytesIO(base64.b64decode(each))).convert("RGB") for each in prompt.images]
            content["multi_modal_data"] = {"image": images}
        # Newer releases want prompts rendered first; older ones have no renderer.
        render = getattr(getattr(self._engine, "renderer", None), "render_cmpl_async", None)
        return (await render([content]))[0] if render else content

    def _adapter(self, name: str | None) -> Any:
        if name is None:
            return None
        if name not in self._adapters:
            raise ValueError(f"There is no LoRA adapter {name!r}; {ADAPTERS_FILE} has {list(self._adapters)}.")
        request = importlib.import_module("vllm.lora.request").LoRARequest
        return request(name, list(self._adapters).index(name) + 1, self._adapters[name])


def _completion(output: Any) -> Completion:
    logprobs = None if output.logprobs is None else [_candidates(position) for position in output.logprobs]
    return Completion(output.text, len(output.token_ids), output.finish_reason, output.cumulative_logprob, logprobs)


def _candidates(position: Any) -> Candidates:
    fields = ("logprob", "rank", "decoded_token")
    return {token: {name: getattr(entry, name) for name in fields} for token, entry in position.items()}


def _devices(source: ModelSource, placement: Placement) -> dict[str, str]:
    if placement.kind == "GPU":
        return {"CUDA_VISIBLE_DEVICES": visible_gpus()[placement.gpu].selector}
    listed = parameter(source.config, ENGINE.gpus_parameter)
    return {"CUDA_VISIBLE_DEVICES": listed.replace(" ", "")} if listed else {}


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
