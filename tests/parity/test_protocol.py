"""The same requests, good and bad, to both servers."""

import json

import numpy as np
import pytest

from repotool.tensors.datatypes import DataType
from tests.support.parity import STATUSES, counted, outcome, plain
from tests.support.served_models import Client, row

pytestmark = pytest.mark.integration


def wanted(client, *names, **options):
    return [client.module.InferRequestedOutput(name, **options) for name in names]


def ask(client, model, x, outputs=("y",), **options):
    return outcome(client.infer, model, x, outputs=wanted(client, *outputs), **options)


@pytest.mark.parametrize("datatype", [each for each in DataType if each is not DataType.BF16])
@pytest.mark.parametrize("length", [0, 3])
def test_every_type(pair, protocol, datatype, length):
    array = np.array([b"", b"\xff\0", b"abc"] if datatype is DataType.BYTES else [1, 0, 100], datatype.dtype)[:length]
    seen = pair.clients_agree(protocol, lambda client: outcome(client.infer, "echo", {datatype.value: array}))
    assert seen[f"out_{datatype}"] == (datatype, (length,), array.tolist())


GOOD = {
    "id and version": lambda c: ask(c, "alone", row(1, 2), request_id="r-1", model_version="1"),
    "several rows": lambda c: ask(c, "greedy", np.ones((8, 2), np.int32)),
    "an output twice": lambda c: ask(c, "alone", row(1), ("y", "y")),
    "reshape": lambda c: outcome(c.infer, "reshaped", row(1, 2, 3, 4)),
    "auto-completed": lambda c: outcome(c.infer, "completed", np.ones((4, 2, 3), np.int32)),
    "two optional inputs": lambda c: outcome(c.infer, "echo", {"INT8": np.int8([1]), "FP64": np.float64([0.1])}),
    "classes": lambda c: outcome(
        c.infer, "echo", {"FP32": np.float32([0.5, 2, -1])}, outputs=wanted(c, "out_FP32", class_count=9)
    ),
    "classes of integers": lambda c: outcome(
        c.infer, "alone", np.int32([[1, 7, 3], [9, 8, 2]]), outputs=wanted(c, "y", class_count=2)
    ),
    "compressed": lambda c: ask(
        c,
        "alone",
        row(*range(999)),
        **{"compression_algorithm": "gzip"}
        if c.protocol == "grpc"
        else {"request_compression_algorithm": "gzip", "response_compression_algorithm": "deflate"},
    ),
}
BAD = {
    "unknown model": ("not found", lambda c: ask(c, "absent", row(1))),
    "unknown version": ("not found", lambda c: ask(c, "alone", row(1), model_version="7")),
    "too many rows": ("invalid", lambda c: ask(c, "alone", np.ones((9, 1), np.int32))),
    "wrong rank": ("invalid", lambda c: ask(c, "alone", np.ones((1, 1, 1), np.int32))),
    "wrong size": ("invalid", lambda c: ask(c, "reshaped", row(1, 2, 3), ("out_x",))),
    "wrong type": ("invalid", lambda c: ask(c, "alone", np.ones((1, 1), np.int64))),
    "wrong name": ("invalid", lambda c: ask(c, "alone", {"z": row(1)})),
    "extra input": ("invalid", lambda c: ask(c, "alone", {"x": row(1), "z": row(1)})),
    "no input": ("invalid", lambda c: ask(c, "alone", {})),
    "unknown output": ("invalid", lambda c: ask(c, "alone", row(1), ("z",))),
    "the model raises": ("internal", lambda c: ask(c, "alone", row(1), parameters={"raise": True})),
    "decoupled, without a stream": ("unsupported", lambda c: ask(c, "repeat", row(1))),
    "metadata of an unknown model": ("not found", lambda c: outcome(c.triton.get_model_metadata, "absent")),
    "config of an unknown model": ("not found", lambda c: outcome(c.triton.get_model_config, "absent")),
    "load without model control": ("unavailable", lambda c: outcome(c.triton.load_model, "alone")),
    "unload without model control": ("unavailable", lambda c: outcome(c.triton.unload_model, "alone")),
}
ODD = {
    "no rows": lambda c: ask(c, "alone", np.ones((0, 1), np.int32)),
    "a version that is no number": lambda c: ask(c, "alone", row(1), model_version="new"),
    "version 0": lambda c: ask(c, "alone", row(1), model_version="0"),
    "an output that the model leaves out": lambda c: ask(c, "echo", {"INT8": np.int8([1])}, ("out_FP32",)),
    "a sequence id without a sequence batcher": lambda c: ask(c, "alone", row(1), sequence_id=5),
    "a priority without levels": lambda c: ask(c, "greedy", row(1), priority=9),
    "statistics of an unknown model": lambda c: outcome(c.triton.get_inference_statistics, "absent"),
    "statistics of an unknown version": lambda c: outcome(c.triton.get_inference_statistics, "alone", "7"),
    "readiness": lambda c: [c.triton.is_model_ready(*each) for each in [["alone"], ["absent"], ["alone", "7"]]],
    "health": lambda c: [c.triton.is_server_live(), c.triton.is_server_ready()],
    "index": lambda c: outcome(c.triton.get_model_repository_index),
}


@pytest.mark.parametrize("case", GOOD)
def test_a_good_request(pair, protocol, case):
    assert len(pair.clients_agree(protocol, GOOD[case])) > 1


@pytest.mark.parametrize("case", BAD)
def test_a_bad_request_and_what_it_adds_to_the_statistics(pair, protocol, case):
    status, call = BAD[case]
    seen, _ = pair.agree(lambda server: counted(server, "alone", lambda: call(Client(server, protocol))))
    assert seen == STATUSES[status][protocol]


@pytest.mark.parametrize("case", ODD)
def test_an_odd_request(pair, protocol, case):
    assert pair.clients_agree(protocol, ODD[case])


@pytest.mark.parametrize("model", ["alone", "patient", "ranked", "echo", "completed", "reshaped", "direct", "fountain"])
def test_metadata_and_config(pair, protocol, model):
    assert pair.clients_agree(protocol, lambda client: outcome(client.triton.get_model_metadata, model))["inputs"]
    on_triton, on_embedded = pair.observe(
        lambda server: outcome(Client(server, protocol).triton.get_model_config, model)
    )
    assert only_keys_of(on_triton, on_embedded) == on_triton  # Our schema may be newer than this Triton's.


def only_keys_of(pattern, value):
    if isinstance(pattern, dict) and isinstance(value, dict):
        return {key: only_keys_of(pattern[key], each) for key, each in value.items() if key in pattern}
    if isinstance(pattern, list) and isinstance(value, list) and len(pattern) == len(value):
        return list(map(only_keys_of, pattern, value))
    return value


def tensor(data, name="INT32", shape=None, **more):
    return {"inputs": [{"name": name, "datatype": name, "shape": shape or [len(data)], "data": data, **more}]}


ECHO = "/v2/models/echo/infer"
RAW = {
    "JSON": (ECHO, tensor([1, -2])),
    "JSON floats": (ECHO, tensor([0.5, 2], "FP32")),
    "JSON strings": (ECHO, tensor(["é", ""], "BYTES")),
    "JSON booleans": (ECHO, tensor([True, False], "BOOL")),
    "JSON of the largest integer": (ECHO, tensor([2**64 - 1], "UINT64")),
    "nested JSON": (ECHO, tensor([[1], [2]])),
    "FP16 in JSON": (ECHO, tensor([1], "FP16")),
    "too few elements": (ECHO, tensor([1], shape=[2])),
    "too many elements": (ECHO, tensor([1, 2], shape=[1])),
    "text for a number": (ECHO, tensor(["1"])),
    "a fraction for an integer": (ECHO, tensor([1.5])),
    "a negative size": (ECHO, tensor([1], shape=[-1])),
    "an unknown type": (ECHO, tensor([1], datatype="INT3")),
    "no inputs key": (ECHO, {}),
    "malformed JSON": (ECHO, b"{"),
    "an id that is no string": (ECHO, {**tensor([1]), "id": 5}),
    "a header longer than the body": (ECHO, b"{}", {"Inference-Header-Content-Length": "99"}),
    "binary data that is missing": (
        ECHO,
        {"inputs": [{"name": "INT8", "datatype": "INT8", "shape": [4], "parameters": {"binary_data_size": 4}}]},
    ),
    "GET of infer": (ECHO,),
    "POST of health": ("/v2/health/live", b""),
    "an unknown route": ("/v3",),
    "an unknown route of a model": ("/v2/models/echo/other",),
    "not ready": ("/v2/models/absent/ready",),
    "generate": ("/v2/models/echo/generate", {"BYTES": "a", "FP32": [1.5, 2]}),
    "generate with a batch axis": ("/v2/models/reshaped/generate", {"x": [1, 2, 3, 4]}),
    "generate with a wrong size": ("/v2/models/reshaped/generate", {"x": [1, 2, 3]}),
    "generate without the input": ("/v2/models/reshaped/generate", {"other": 1}),
    "generate on an unknown model": ("/v2/models/absent/generate", {"x": 1}),
    "generate, one decoupled response": ("/v2/models/repeat/generate", {"x": 1}),
    "generate_stream": ("/v2/models/repeat/generate_stream", {"x": [1, 2, 3]}),
    "generate_stream, a late error": ("/v2/models/repeat/generate_stream", {"x": [1, -1]}),
}


@pytest.mark.parametrize("case", RAW)
def test_plain_http(pair, case):
    def scenario(server):
        status, body = server.call(*RAW[case])
        events = [json.loads(each.removeprefix(b"data: ")) for each in body.split(b"\n\n") if each and status == 200]
        return status, ["error" if "error" in event else event for event in events]

    assert pair.agree(scenario)[0] >= 200


@pytest.mark.parametrize("model", ["repeat", "fountain"])
@pytest.mark.parametrize("values", [(1,), (1, 2, 3)])
def test_a_decoupled_stream(pair, model, values):
    def scenario(client):
        with client.stream() as receive:
            inputs = client.inputs({"x": row(*values)})
            client.triton.async_stream_infer(model, inputs, request_id="r", enable_empty_final_response=True)
            results = [receive()]
            while not results[-1].get_response().parameters["triton_final_response"].bool_param:
                results.append(receive())
        return [seen for seen in map(plain, results) if "y" in seen]

    assert [seen["y"][2] for seen in pair.clients_agree("grpc", scenario)] == [[[value]] for value in values]


def test_an_error_leaves_a_stream_open(pair):
    def scenario(client):
        seen = []
        with client.stream() as receive:
            for model in ("absent", "alone", "reshaped"):
                client.triton.async_stream_infer(model, client.inputs({"x": row(1, 2, 3, 4)[:, : 4 if seen else 1]}))
                seen.append(plain(receive()))
        return seen[0], seen[2]

    assert pair.clients_agree("grpc", scenario)[0] == "error in the stream"


def test_metrics_count_alike(pair):
    names = ["nv_inference_request_success", "nv_inference_count", "nv_inference_exec_count"]

    def scenario(server):
        def read():
            failures = server.metric("nv_inference_request_failure", model="greedy", version="1", reason="BACKEND")
            return np.array([*(server.metric(name, model="greedy", version="1") for name in names), failures])

        before, client = read(), Client(server, "http")
        requests = [(np.ones((3, 1), np.int32), {}), (row(1), {"raise": True}), (np.int8([1]), {})]
        counted(server, "greedy", lambda: [ask(client, "greedy", x, parameters=each) for x, each in requests])
        return (read() - before).tolist()

    assert pair.agree(scenario) == [1, 3, 2, 1]
