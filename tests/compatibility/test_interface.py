"""Today's version offers all that the release did. `record.py` wrote down what that was."""

import json

import grpc
import pytest

from tests.compatibility import surface
from tests.compatibility.outputs import OUTPUTS
from tests.compatibility.surface import RELEASED, json_keys
from tests.support.served_models import write_adder
from tests.support.server import running_server

INTERFACE = json.loads((RELEASED / "interface/interface.json").read_text())
KEYS = json.loads((RELEASED / "outputs/keys.json").read_text())
REQUEST = {"inputs": [{"name": "x", "datatype": "INT32", "shape": [1, 1], "data": [1]}]}
# Each path, the body if it is a POST, and the status.
ROUTES = [
    *((f"/v2{path}", None, 200) for path in ("", "/health/live", "/health/ready", "/models/stats")),
    *(
        (f"/v2/models/adder{version}{path}", body, 200)
        for version in ("", "/versions/1")
        for path, body in {
            **dict.fromkeys(["", "/ready", "/config", "/stats"]),
            "/generate": {"x": 1},
            "/generate_stream": {"x": 1},
            "/infer": REQUEST,
        }.items()
    ),
    *((f"/v2/repository/{path}", {}, 200) for path in ("index", "models/other/load", "models/other/unload")),
    *((f"/v2/{kind}sharedmemory/status", None, 200) for kind in ("system", "cuda")),
    *((f"/v2/{kind}sharedmemory{of}/unregister", {}, 200) for kind in ("system", "cuda") for of in ("", "/region/r")),
    ("/v2/systemsharedmemory/region/r/register", {}, 400),
]
METHODS = """
    ServerLive ServerReady ServerMetadata ModelReady ModelMetadata ModelConfig ModelStatistics ModelInfer
    ModelStreamInfer RepositoryIndex RepositoryModelLoad RepositoryModelUnload SystemSharedMemoryStatus
    SystemSharedMemoryRegister SystemSharedMemoryUnregister CudaSharedMemoryStatus CudaSharedMemoryUnregister
"""


@pytest.fixture(scope="module")
def commands():
    return surface.commands()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    for name in ("adder", "other"):
        write_adder(repository, name, 1)
    flags = ["--model-control-mode=explicit", "--load-model=adder", "--allow-client-shm=true"]
    with running_server(repository, *flags) as server:
        yield server


@pytest.mark.parametrize("name", INTERFACE["commands"])
def test_a_command_takes_its_released_arguments_and_flags(commands, name):
    released, today = INTERFACE["commands"][name], commands[name]
    assert len(today["arguments"]) >= len(released["arguments"])
    for position, argument in enumerate(today["arguments"]):
        before = released["arguments"][position : position + 1]
        assert not argument["required"] or (before and before[0]["required"])
    names, released_names = ([each["name"] for each in command["arguments"]] for command in (today, released))
    assert all(names.index(each) == released_names.index(each) for each in set(names) & set(released_names))
    assert released["flags"].keys() - today["flags"].keys() == set()
    for flag, now in today["flags"].items():
        before = released["flags"].get(flag)
        assert not now.get("required") or (before and before.get("required")), flag
        if before is None:
            continue
        assert now.get("takes_value") == before.get("takes_value"), flag
        assert now.get("repeats") or not before.get("repeats"), flag
        if "choices" in now:
            assert set(before.get("choices", ["any text"])) <= set(now["choices"]), flag
            assert now.get("any_case") or not before.get("any_case"), flag


def test_every_released_rule_has_its_code():
    assert INTERFACE["rules"].keys() - surface.rules().keys() == set()


@pytest.mark.parametrize("name", KEYS)
def test_json_output_has_its_released_keys(tmp_path, name):
    if name == "build_engine":
        pytest.importorskip("tensorrt_rtx")
    assert set(KEYS[name]) - json_keys(OUTPUTS[name](tmp_path)) == set()


def test_the_released_http_routes_answer(server):
    assert [(path, body, server.call(path, body)[0]) for path, body, _ in ROUTES] == ROUTES
    assert server.call("/metrics", address=server.metrics)[0] == 200


def test_the_released_grpc_methods_exist(server):
    def exists(path):
        try:
            list(channel.unary_stream(path)(b"", timeout=30))
        except grpc.RpcError as error:
            return error.code() is not grpc.StatusCode.UNIMPLEMENTED
        return True

    paths = ["/grpc.health.v1.Health/Check", *(f"/inference.GRPCInferenceService/{each}" for each in METHODS.split())]
    with grpc.insecure_channel(server.grpc) as channel:
        assert [path for path in [*paths, "/no.Such/Method"] if not exists(path)] == ["/no.Such/Method"]
