"""Padding inside a graph must never change an answer."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perf.workload import joined
from repotool.graphs.files import load_graph
from repotool.graphs.packing import packed
from repotool.graphs.ragged import find_padding, ragged_batch, with_padded_inputs, with_ragged_inputs
from repotool.runtimes.base import ModelRunError
from repotool.runtimes.onnx import OnnxRuntime
from tests.support.cli import run_repotool
from tests.support.encoders import sentences, tokens, write_encoder
from tests.support.served_models import Client
from tests.support.server import running_server

OUTPUTS = ("hidden", "embedding", "logits")


@pytest.fixture(scope="module", params=[OUTPUTS, ("logits",)], ids=["every token", "first token"])
def runtimes(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    graph = load_graph(write_encoder(folder / "model.onnx", request.param), folder)
    ragged = with_ragged_inputs(graph, find_padding(graph))
    again = with_ragged_inputs(packed(with_padded_inputs(ragged)), find_padding(graph))
    return graph.open(), ragged.open(), again.open()


@settings(max_examples=25)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=5), st.integers(0, 1000))
def test_requests_of_any_rows_and_lengths_get_their_own_answers(runtimes, rows, seed):
    original, *padding = runtimes
    texts = [sentences(count, seed + number) for number, count in enumerate(rows)]
    requests = [joined(list(map(tokens, own))) for own in texts]
    batch = ragged_batch(requests)
    alone = [original.run(tokens(text)) for own in texts for text in own]
    for runtime in padding:
        for name, actual in runtime.run(batch).items():
            actual = actual[batch["attention_mask"] == 1] if name == "hidden" else actual
            wanted = np.concatenate([each[name].ravel() for each in alone])
            np.testing.assert_allclose(actual.ravel(), wanted, atol=2e-4)


@pytest.mark.parametrize("mask_length", [1, 9])
def test_a_malformed_request_spoils_no_other(runtimes, mask_length):
    original, *padding = runtimes
    malformed = {"input_ids": np.array([[5, 6, 7]]), "attention_mask": np.ones((1, mask_length), np.int64)}
    [valid] = map(tokens, sentences(1))
    for runtime in padding:
        answer = runtime.run(ragged_batch([malformed, valid]))["logits"][1:]
        np.testing.assert_allclose(answer, original.run(valid)["logits"], atol=2e-4)


def test_packing_spares_the_padding_and_all_but_the_first_token(tmp_path):
    graph = packed(load_graph(write_encoder(tmp_path / "model.onnx", ["logits"]), tmp_path))
    products = {node.input[1]: node.output[0] for node in graph.body.node if node.op_type == "MatMul"}
    texts = sentences(3)
    seen = graph.exposing(products.values()).open().run(joined(list(map(tokens, texts))))
    assert seen[products["wi0"]].shape[:2] == (1, len(" ".join(texts).split()))
    assert seen[products["wi1"]].shape[:2] == (3, 1)


def test_a_ragged_encoder_batches_mixed_lengths_and_keeps_its_shapes(tmp_path):
    file, models = write_encoder(tmp_path / "encoder.onnx", OUTPUTS), tmp_path / "models"
    assert run_repotool("init", file, "--repo", models, "--ragged").returncode == 0
    assert run_repotool("validate", models, "--strict").stdout.endswith("no faults.\n")
    config = models / "encoder/config.pbtxt"
    written = config.read_text()
    config.unlink()
    assert run_repotool("init", models).returncode == 0
    assert config.read_text() == written
    config.write_text(
        written.replace("dynamic_batching { }", "dynamic_batching { max_queue_delay_microseconds: 300000 }")
    )
    requests = [tokens(text) for text in sentences(8)]
    with running_server(models, "--device=cpu") as server:
        client = Client(server, "http")
        client.triton = client.module.InferenceServerClient(server.http, concurrency=8)
        calls = [client.triton.async_infer("encoder", client.inputs(each)) for each in requests]
        answers = [call.get_result() for call in calls]
        assert server.statistics("encoder")["execution_count"] <= 2
    for request, answer in zip(requests, answers, strict=True):
        for name, wanted in OnnxRuntime(file).run(request).items():
            np.testing.assert_allclose(answer.as_numpy(name), wanted, atol=2e-4, strict=True)


def write_fixed(path, body="y = Mul(x, x)"):
    onnx.save(
        onnx.parser.parse_model(
            f'<ir_version: 8, opset_import: ["": 11]> g (float[4, 3] x) => (float[4, 3] y) {{ {body} }}'
        ),
        path,
    )
    return path


def test_a_fixed_batch_is_filled(tmp_path):
    file, models = write_fixed(tmp_path / "fixed.onnx"), tmp_path / "models"
    assert "--pad-batch" in run_repotool("init", file, "--repo", tmp_path / "plain").stdout
    assert run_repotool("init", file, "--repo", models, "--pad-batch").returncode == 0
    assert "max_batch_size: 4\n" in (models / "fixed/config.pbtxt").read_text()
    assert run_repotool("validate", models, "--strict").returncode == 0
    runtime, x = OnnxRuntime(models / "fixed/1/model.onnx"), np.arange(15, dtype=np.float32).reshape(5, 3)
    for rows in range(1, 5):
        np.testing.assert_array_equal(runtime.run({"x": x[:rows]})["y"], x[:rows] ** 2, strict=True)
    with pytest.raises(ModelRunError):
        runtime.run({"x": x})


@pytest.mark.parametrize(
    ("write", "flags", "cause"),
    [
        (lambda path: write_encoder(path, masks=False), ["--ragged"], "padding changes its output 'embedding'"),
        (write_fixed, ["--ragged"], "no text encoder"),
        (write_encoder, ["--pad-batch"], "one fixed size above 1"),
        (write_fixed, ["--pad-batch", "--max-batch-size=5"], "takes 4 rows"),
        (lambda path: write_fixed(path, "m = ReduceMean<axes = [0]>(x) y = Sub(x, m)"), ["--pad-batch"], "other rows"),
    ],
)
def test_padding_that_would_change_answers_is_refused(tmp_path, write, flags, cause):
    process = run_repotool("init", write(tmp_path / "model.onnx"), "--repo", tmp_path / "models", *flags)
    assert process.returncode == 2
    assert cause in process.stderr
    assert not (tmp_path / "models").exists()
