"""The vLLM backend on the continuous batching of `transformers`, through a real server."""

import json
import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import tritonclient.grpc as grpc

from repotool.errors import RepotoolError
from tests.support.generating import Direct, stream, streamed_text
from tests.support.language_models import write_vllm_model
from tests.support.server import running_server

PROMPTS = [
    "the old man",
    "how can you say that?",
    "caf\N{LATIN SMALL LETTER E WITH ACUTE} \N{SNOWMAN}",
    "red sun " * 90,
]
# Far more than a test waits for.
ENDLESS = {"max_tokens": 4000, "ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    write_vllm_model(repository, model=tiny, max_num_batched_tokens=128, gpu_memory_utilization=0.5)
    write_vllm_model(repository, "narrow", model=tiny, max_num_seqs=1)
    write_vllm_model(repository, "lost", model=tiny.parent / "absent")
    with running_server(repository, "--device=cpu", "--exit-on-error=false") as server:
        yield server


@pytest.fixture(scope="module")
def direct(tiny):
    return Direct(tiny)


def generate(server, prompt="the old man", **fields):
    status, body = server.call("/v2/models/chat/generate", {"text_input": prompt, **fields})
    return status, json.loads(body)


def test_a_model_on_a_gpu_that_torch_cannot_use_is_refused(tiny):
    if pytest.importorskip("torch").cuda.is_available():
        pytest.skip("PyTorch can use a GPU here")
    from embedded_server.backends.vllm.transformers_model import load_model

    with pytest.raises(RepotoolError, match="placed on GPU 0"):
        load_model({"model": str(tiny)}, gpu=0)


def test_the_log_names_the_engine_and_what_it_ignores(server):
    assert "continuous batching of transformers" in server.log()
    assert "no effect: gpu_memory_utilization" in server.log()


def test_a_model_that_cannot_load_says_why(server):
    (entry,) = [each for each in server.json("/v2/repository/index", {}) if each["name"] == "lost"]
    assert "absent" in entry["reason"]


def test_greedy_text_is_that_of_transformers_alone_and_in_a_batch(server, direct):
    expected = [direct.greedy(prompt, 40) for prompt in PROMPTS]
    assert len(set(expected)) == len(PROMPTS)

    def ask(prompt):
        return streamed_text(server, "chat", prompt, max_tokens=40, temperature=0)

    assert list(map(ask, PROMPTS)) == expected
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, PROMPTS * 2)) == expected * 2


def test_a_late_request_is_answered_while_another_generates(server):
    with closing(stream(server, "chat", "the old man", {"return_finish_reason": True}, **ENDLESS)) as first:
        next(first)
        before = server.statistics("chat")["inference_count"]
        late = list(stream(server, "chat", "how", {"return_finish_reason": True}, max_tokens=3, ignore_eos=True))
        assert [event["finish_reason"] for event in late] == ["None", "None", "length"]
        assert server.statistics("chat")["inference_count"] == before + 1
        assert next(first)["finish_reason"] == "None"


def test_a_cancelled_request_gives_up_its_place(server):
    def tensor(name, value, datatype):
        return grpc.InferInput(name, [1], datatype).set_data_from_numpy(
            np.array([value], object if datatype == "BYTES" else bool)
        )

    events = queue.Queue()
    with grpc.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: events.put(error or result))
        sampling = tensor("sampling_parameters", json.dumps(ENDLESS), "BYTES")
        inputs = [tensor("text_input", "the", "BYTES"), tensor("stream", True, "BOOL"), sampling]
        for _ in range(200):  # With one place, these would take many minutes.
            client.async_stream_infer("narrow", inputs)
        assert events.get(timeout=60).as_numpy("text_output").shape == (1,)
        client.stop_stream(cancel_requests=True)
    assert len(list(stream(server, "narrow", "the", max_tokens=2, ignore_eos=True))) == 2


def test_without_a_stream_the_prompt_comes_back_unless_excluded(server, direct):
    answer = direct.greedy("the old man", 16)
    assert generate(server, parameters={"temperature": 0})[1]["text_output"] == "the old man" + answer
    flags = ("exclude_input_in_output", "return_num_input_tokens", "return_num_output_tokens", "return_finish_reason")
    _, body = generate(server, parameters={"temperature": 0}, **dict.fromkeys(flags, True))
    assert (body["text_output"], body["num_output_tokens"], body["finish_reason"]) == (answer, 16, "length")
    assert body["num_input_tokens"] == len(direct.tokenizer.encode("the old man"))


def test_a_stop_string_ends_the_text_and_never_shows(server, direct):
    whole = direct.greedy("the old man", 40)
    stop = next(whole[at : at + 5] for at in range(8, len(whole)) if whole[at : at + 5].isascii())
    asked = {"max_tokens": 40, "temperature": 0, "stop": stop}
    assert streamed_text(server, "chat", "the old man", **asked) == whole.partition(stop)[0]
    with_stop = streamed_text(server, "chat", "the old man", include_stop_str_in_output=True, **asked)
    assert with_stop == whole.partition(stop)[0] + stop


def test_the_end_token_ends_an_answer_but_not_before_min_tokens(server):
    def tokens(**parameters):
        return len(list(stream(server, "chat", "the", logit_bias={"0": 100}, max_tokens=9, **parameters)))

    assert (tokens(), tokens(min_tokens=5), tokens(ignore_eos=True)) == (1, 6, 9)


def test_a_seed_fixes_sampling_whatever_else_is_in_the_batch(server, direct):
    def ask(seed, **parameters):
        return streamed_text(server, "chat", "the old man", seed=seed, max_tokens=20, **parameters)

    alone = [ask(1), ask(2)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, [1, 2, 1, 2])) == alone * 2
    greedy = direct.greedy("the old man", 20)
    assert len({*alone, greedy}) == 3
    assert ask(1, top_k=1) == ask(1, top_p=1e-6) == ask(1, min_p=1) == greedy


def test_a_repetition_penalty_is_that_of_transformers(server, direct):
    expected = direct.greedy("the old man", 60, repetition_penalty=1.8)
    assert expected != direct.greedy("the old man", 60)
    assert (
        streamed_text(server, "chat", "the old man", max_tokens=60, temperature=0, repetition_penalty=1.8) == expected
    )


def test_several_answers_and_their_logprobs(server):
    sampling = json.dumps({"n": 2, "seed": 3, "logprobs": 2, "max_tokens": 5, "ignore_eos": True})
    _, body = generate(server, sampling_parameters=sampling, return_logprobs=True, return_cumulative_logprob=True)
    assert len(set(body["text_output"])) == 2
    positions = json.loads(body["logprobs"][1])
    chosen = [next(iter(position.values()))["logprob"] for position in positions]
    assert (len(chosen), sum(chosen)) == (5, pytest.approx(body["cumulative_logprob"][1], abs=1e-4))
    assert all({1, 2} <= {entry["rank"] for entry in position.values()} for position in positions)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"sampling_parameters": "{"}, "valid JSON object"),
        ({"parameters": {"max_token": 3}}, "Did you mean 'max_tokens'"),
        ({"parameters": {"temperature": -1}}, "temperature is -1"),
        ({"sampling_parameters": '{"stop_token_ids": [999]}'}, "no token 999"),
        ({"stream": True, "exclude_input_in_output": False}, "not allowed"),
        ({"prompt": ""}, "empty"),
        ({"prompt": "the " * 5000}, "max_model_len"),
        ({"image": "aGk="}, "no images"),
    ],
)
def test_a_bad_request_is_refused_and_the_engine_goes_on(server, fields, words):
    status, body = generate(server, **fields)
    assert status == 400
    assert words in body["error"]
    assert generate(server, sampling_parameters='{"temperature": 1e-4, "logit_bias": {"5": 1e38}}')[0] == 200
