"""`perf` on streams. Times are held only from below here; benchmarks/token_timing.py has their accuracy."""

import json
import os
import random
import signal
import socket
import subprocess

import pytest

from perf.clients.events import EventParser
from perf.endpoint import Protocol, Tls, parse_endpoint
from perf.meter import Load, MeterOptions
from perf.slo import parse_objectives
from perf.streams.apis import OpenAiModel
from perf.streams.meter import StreamMeter
from perf.streams.prompts import PromptChoice, build_prompts, parse_lengths
from repotool.data.prompts import read_prompts
from repotool.errors import RepotoolError
from repotool.llm.requests import GenerationRequest, request_values
from tests.support.cli import free_port, program_or_skip, run_repotool
from tests.support.language_models import write_tokenizer
from tests.support.server import running_server, wait_until
from tests.support.timed_streams import timed_openai_server, write_timed_model

FOUR_REQUESTS = Load(duration=0.2, rate=20)


def measure(server, load=FOUR_REQUESTS, limits=None, chat=True, **choice):
    endpoint = parse_endpoint(server.url, Protocol.HTTP, [], Tls())
    choice = PromptChoice(**{"output_tokens": parse_lengths("12", "")} | choice)
    objectives = parse_objectives(limits or {}, ["m"])
    with StreamMeter(endpoint, OpenAiModel("m", chat), choice, objectives, MeterOptions()) as meter:
        return meter.measure(load)


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with running_server(write_timed_model(tmp_path_factory.mktemp("repository"))) as server:
        yield server


def perf(server, protocol, extra, *flags):
    load = ["--rate", 20, "--duration", "0.2s", "--warmup", "0s", "--output-tokens", 12, "--extra", json.dumps(extra)]
    return run_repotool("perf", "timed", "-u", getattr(server, protocol), "-i", protocol, *load, *flags)


@pytest.mark.parametrize("chat", [True, False])
def test_tokens_are_the_servers_count_and_an_empty_chunk_is_no_token(chat):
    with timed_openai_server(ttft=0.1, itl=0.01, chunk=4) as server:
        run = measure(server, chat=chat)
    assert {path for path, _ in server.requests} == {"/v1/chat/completions" if chat else "/v1/completions"}
    assert (run.errors, run.stream.mean_output_tokens, run.stream.mean_prompt_tokens) == (0, 12, 7)
    assert run.stream.ttft.latency_ms["mean"] >= 100
    # Three chunks: two gaps, and the chunk that ends the answer, hold the eight tokens after the first.
    assert run.stream.itl.latency_ms["max"] * 8 <= 3 * run.stream.longest_gap.latency_ms["max"]


def test_without_usage_tokens_come_from_the_tokenizer_or_are_not_counted(tmp_path):
    with timed_openai_server(chunk=4, usage=False) as server:
        counted = measure(server, tokenizer=str(write_tokenizer(tmp_path))).stream
        uncounted = measure(server).stream
        with pytest.raises(RepotoolError, match="--tokenizer"):
            measure(server, limits={"itl-p95": ["1s"]})
    assert (counted.mean_output_tokens, counted.tokens_counted_by) == (12, "the tokenizer")
    assert (uncounted.output_tokens_per_s, uncounted.itl.latency_ms["p50"], uncounted.ttft.samples) == (None, None, 4)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("error", "out of memory"),
        ("aborted", "broke the stream off"),
        ("garbled", "not in the form"),
        ("dropped", "cut"),
        ("half an event", "cut"),
        ("ended early", "cut"),
    ],
)
def test_a_broken_stream_is_a_failure(fault, words):
    with timed_openai_server(fault=fault) as server:
        run = measure(server)
    ((message, count),) = run.error_messages.items()
    assert (run.errors, count, run.stream.ttft.samples) == (2, 2, 2)
    assert words in message


def test_a_server_that_breaks_every_stream_gets_a_run_of_failures():
    with timed_openai_server(fault="dropped", every=1) as server:
        run = measure(server)
    assert (run.errors, run.throughput_rps, run.stream.ttft.latency_ms["p50"]) == (4, 0, None)


def test_a_stream_may_end_with_its_connection():
    with timed_openai_server(chunked=False, fault="dropped") as server:
        run = measure(server)
    assert (run.errors, run.stream.mean_output_tokens) == (2, 12)


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_events_are_the_same_however_they_are_split(size):
    body = b": hi\n\ndata: a\r\ndata: b\r\n\r\nevent: error\ndata: c\n\ndata:d\n\ndata: e"
    parser = EventParser()
    events = [event for start in range(0, len(body), size) for event in parser.feed(body[start : start + size])]
    assert (events, parser.unfinished()) == ([(b"a\nb", False), (b"c", True), (b"d", False)], b"e")


def test_a_strict_server_gets_no_extensions():
    with timed_openai_server(refuses={"ignore_eos"}) as server:
        assert measure(server).errors == 0
    assert "stream_options" in server.requests[-1][1]


def test_made_up_prompts_never_begin_alike_even_when_the_pool_is_used_up():
    with timed_openai_server() as server:
        measure(
            server,
            Load(duration=1, rate=300),
            prompt_tokens=parse_lengths("20", ""),
            output_tokens=parse_lengths("1", ""),
        )
    prompts = [body["messages"][0]["content"] for _, body in server.requests]
    assert len(set(prompts)) == len(prompts) == 301
    assert {len(prompt.split()) for prompt in prompts} == {20}


def test_goodput_counts_the_requests_within_every_limit():
    with timed_openai_server(ttft=0.05) as server:
        missed = measure(server, limits={"ttft-p95": ["10ms"], "itl-p95": ["60s"]})
        met = measure(server, limits={"ttft-p95": ["60s"], "itl-p95": ["60s"]})
    assert (missed.stream.goodput_rps, met.stream.goodput_rps) == (0, met.throughput_rps)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_tritons_streams(triton, protocol):
    result = json.loads(perf(triton, protocol, {"ttft": 0.05, "chunk": 5}, "--format", "json").stdout)
    assert (result["errors"], result["stream"]["mean_output_tokens"]) == (0, 12)
    assert result["ttft_ms"]["p50"] >= 50
    for fault, words in (("error", "out of memory"), ("cut", "cut before its end")):
        process = perf(triton, protocol, {"fault": fault})
        assert process.returncode == 1
        assert "4 failed: " in process.stdout
        assert words in process.stdout


def test_a_limit_that_a_lone_request_misses_ends_the_search(triton):
    flags = ["--slo-ttft-p95", "10ms", "--extra", '{"ttft": 0.05}']
    process = run_repotool("perf", "timed", "-u", triton.http, *flags)
    assert process.returncode == 1
    assert "TTFT p95 \N{LESS-THAN OR EQUAL TO} 10 ms: missed" in process.stdout


def test_an_absent_server_gets_one_message(closed_port):
    process = run_repotool("perf", "m", "-u", f"http://127.0.0.1:{closed_port}/v1")
    assert process.returncode == 2
    assert "No HTTP answer" in process.stderr


def test_lengths():
    chance = random.Random(0)
    assert {parse_lengths("3-5", "").draw(chance) for _ in range(100)} == {3, 4, 5}
    normal = [parse_lengths("100~10", "").draw(chance) for _ in range(2000)]
    assert sum(abs(length - 100) <= 10 for length in normal) / 2000 == pytest.approx(0.7, abs=0.04)
    for text in ("0", "9-3", "many", "2000000"):
        with pytest.raises(RepotoolError, match="--prompt-tokens"):
            parse_lengths(text, "--prompt-tokens")


@pytest.mark.parametrize(
    ("name", "text", "limit"),
    [
        ("p.txt", "\N{BYTE ORDER MARK}a, b\r\n\r\n", None),
        ("p.jsonl", '{"text": "a, b", "output_length": 9}\n', 9),
        ("p.json", '[{"conversations": [{"from": "human", "value": "a, b"}]}]', None),
        ("p.json", '{"data": [{"text_input": ["a, b"], "max_tokens": [9]}]}', 9),
        ("p.csv", 'sep=;\nOur prompts\n\nPrompt;max_tokens\n"a, b";9.0;\n', 9),
    ],
)
def test_files_of_prompts(tmp_path, name, text, limit):
    (tmp_path / name).write_bytes(text.encode())
    assert list(read_prompts(tmp_path / name)) == [("a, b", limit, {})]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("p.txt", "\n", "no prompts"),
        ("p.jsonl", '"a"\n{"other": 1}', "line 2"),
        ("p.csv", "prompt\na,b", "line 2: the row has 2 cells"),
    ],
)
def test_bad_files_of_prompts(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(RepotoolError, match=words):
        list(read_prompts(tmp_path / name))


def test_each_tensorrtllm_layout_is_asked_in_its_own_names():
    ask = GenerationRequest("hi", 8, streamed=True, exact=True)
    ensemble = request_values({"text_input", "max_tokens", "min_tokens", "stream", "top_k"}, ask)
    assert ensemble == {"text_input": "hi", "max_tokens": 8, "min_tokens": 8, "stream": True, "top_k": 1}
    llm_api = request_values({"text_input", "streaming", "sampling_param_max_tokens"}, ask)
    assert llm_api == {"text_input": "hi", "streaming": True, "sampling_param_max_tokens": 8}


@pytest.mark.integration
def test_the_server_of_transformers():
    for module in ("fastapi", "uvicorn", "openai", "accelerate"):
        pytest.importorskip(module)
    name, port = "HuggingFaceTB/SmolLM2-135M-Instruct", free_port()
    command = [program_or_skip("transformers"), "serve", name, "--host=127.0.0.1", f"--port={port}", "--dtype=float32"]
    with subprocess.Popen(command, start_new_session=True) as server:
        try:
            wait_until(lambda: server.poll() is not None or is_listening(port), 300)
            load = ["--duration", "2s", "--prompt-tokens", 8, "--output-tokens", 8, "--format", "json"]
            process = run_repotool("perf", name, "--url", f"http://127.0.0.1:{port}/v1", *load)
        finally:
            os.killpg(server.pid, signal.SIGKILL)  # Its engine is a process of its own.
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    assert (result["errors"], result["stream"]["tokens_counted_by"]) == (0, "the server")
    assert 1 < result["stream"]["mean_output_tokens"] <= 8
    assert 0 < result["ttft_ms"]["p50"] < result["latency_ms"]["p50"]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


SAMPLING = {"max_tokens": 3, "temperature": 0.5}
CHAT = {"model": "other", "stream": False, **SAMPLING}


@pytest.mark.parametrize(
    "entry",
    [
        {"text_input": ["a"], "sampling_parameters": [json.dumps(SAMPLING)]},
        {"text_input": {"content": ["a"], "shape": [1]}, "sampling_parameters": {"content": [json.dumps(SAMPLING)]}},
        {"payload": [{"messages": [{"role": "user", "content": "a"}], **CHAT}]},
        {"payload": [{"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}], **CHAT}]},
        {"payload": [{"prompt": ["a"], **CHAT}]},
    ],
)
def test_perf_analyzers_files_give_the_requests_that_they_describe(tmp_path, entry):
    (tmp_path / "in.json").write_text(json.dumps({"data": [entry]}))
    [request] = build_prompts(PromptChoice(tmp_path / "in.json"), None).requests
    assert (request.prompt, request.max_tokens, request.extra) == ("a", 3, {"temperature": 0.5})


def test_an_image_in_a_message_is_not_dropped(tmp_path):
    parts = [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "data:"}}]
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": parts}]}))
    with pytest.raises(RepotoolError, match="not text"):
        list(read_prompts(tmp_path / "in.jsonl"))
