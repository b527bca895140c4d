"""The vLLM engine's own code, against a stand-in with the names and shapes of vLLM's API. vLLM itself is not run."""

import asyncio
import json
import os
import queue
import sys
import threading
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import pytest

from embedded_server.backends.interface import ModelSource, Placement
from embedded_server.backends.native import NativeBackend
from embedded_server.backends.vllm import backend
from embedded_server.errors import ErrorStatus
from embedded_server.messages import Request, discard
from repotool.config import parse_config
from tests.support.language_models import write_vllm_model


@dataclass
class SamplingParams:
    max_tokens: int | None = 16


class EngineStandIn:
    def __init__(self, arguments):
        self.arguments, self.devices = arguments, os.environ.get("CUDA_VISIBLE_DEVICES")
        self.ended, self.is_shut_down = queue.Queue(), False

    async def generate(self, prompt, sampling, request_id, *, lora_request):
        try:
            for count in range(1, sampling.max_tokens + 1):
                await asyncio.sleep(0)
                is_last = count == sampling.max_tokens
                fields = {"finish_reason": "length" if is_last else None, "cumulative_logprob": None, "logprobs": None}
                output = SimpleNamespace(text=prompt["prompt"][:count], token_ids=range(count), **fields)
                yield SimpleNamespace(prompt_token_ids=[1, 2], outputs=[output], finished=is_last)
        finally:
            self.ended.put(count)

    def shutdown(self):
        self.is_shut_down = True


@pytest.fixture
def served(tmp_path, monkeypatch):
    engines, responses = [], queue.Queue()

    def start(arguments):
        engines.append(EngineStandIn(arguments))
        return engines[0]

    api = {"SamplingParams": SamplingParams, "AsyncEngineArgs": dict, "__version__": "stand-in"}
    module = SimpleNamespace(
        __spec__=ModuleSpec("vllm", None), AsyncLLMEngine=SimpleNamespace(from_engine_args=start), **api
    )
    monkeypatch.setitem(sys.modules, "vllm", module)
    monkeypatch.setattr(backend, "visible_gpus", lambda: ["a stand-in"])
    config = parse_config('parameters { key: "GPU_DEVICE_IDS" value { string_value: "2, 3" } }')
    source = ModelSource(config, write_vllm_model(tmp_path, model="org/name"), 1)
    host = SimpleNamespace(send=lambda request, response: responses.put(response))
    instance = backend.VllmBackend().load(source, Placement("chat_0", "MODEL"), host)

    def ask(**parameters):
        texts = {"text_input": b"abc", "sampling_parameters": json.dumps(parameters).encode()}
        inputs = {name: np.array([text], object) for name, text in texts.items()} | {"stream": np.array([True])}
        instance.execute([request := Request("chat", inputs, discard)])
        return request

    yield ask, responses, engines[0]
    instance.close()
    assert engines[0].is_shut_down


def test_arguments_and_gpus_reach_the_engine_and_its_text_streams_as_pieces(served):
    ask, responses, engine = served
    assert (engine.arguments, engine.devices) == ({"model": "org/name"}, "2,3")
    assert os.environ.get("CUDA_VISIBLE_DEVICES") != "2,3"
    ask(max_tokens="3")
    pieces = [responses.get(timeout=60) for _ in range(3)]
    assert [(each.outputs["text_output"][0], each.final) for each in pieces] == [
        (b"a", False),
        (b"b", False),
        (b"c", True),
    ]
    ask(no_such_parameter=1)
    assert responses.get(timeout=60).error.status is ErrorStatus.INVALID_ARG


def test_cancelling_closes_the_engines_generator(served):
    ask, responses, engine = served
    request = ask(max_tokens=10**9)
    responses.get(timeout=60)
    request.cancel()
    assert engine.ended.get(timeout=60) < 10**9
    while not (response := responses.get(timeout=60)).final:
        pass
    assert response.error.status is ErrorStatus.CANCELLED


def test_a_model_that_loads_meanwhile_never_sees_the_engines_gpus(tmp_path, monkeypatch, request):
    seen = []
    other = NativeBackend(lambda *_: seen.append(os.environ.get("CUDA_VISIBLE_DEVICES")))
    arguments = [ModelSource(parse_config(""), tmp_path, 1), Placement("other_0", "GPU", 1), None]
    loading = threading.Thread(target=other.load, args=arguments)

    def start(engine, arguments, finish=EngineStandIn.__init__):
        loading.start()
        loading.join(0.3)
        finish(engine, arguments)

    monkeypatch.setattr(EngineStandIn, "__init__", start)
    request.getfixturevalue("served")
    loading.join()
    assert seen == [os.environ.get("CUDA_VISIBLE_DEVICES")]
