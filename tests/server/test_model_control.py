"""Loading, swapping and unloading, on request and by polling."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.backends import write_python_model
from tests.support.served_models import Client, Gate, row, write_adder, write_ensemble, write_probe
from tests.support.server import running_server, wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("explicit")
    write_adder(repository, "first", 1)
    write_adder(repository, "spare", 2)
    with running_server(repository, "--model-control-mode=explicit", "--load-model=first", "--device=cpu") as running:
        yield running
        assert "Traceback" not in running.log()


def states(server, name):
    entries = [entry for entry in server.json("/v2/repository/index", {}) if entry["name"] == name]
    return {entry.get("version"): entry.get("reason", entry.get("state")) for entry in entries}


def with_config(server, model, **changes):
    return json.dumps({**server.json(f"/v2/models/{model}/config"), **changes})


@pytest.mark.parametrize(
    ("setting", "status"), [('name: "other"', 500), ("version_policy { specific { versions: 7 } }", 400)]
)
def test_a_refusal_while_polling_has_another_status_than_one_while_loading(server, setting, status):
    write_adder(server.repository, f"refused{status}", 1, setting)
    assert server.call(f"/v2/repository/models/refused{status}/load", b"")[0] == status
    server.call(f"/v2/repository/models/refused{status}/unload", b"")


def test_only_what_is_asked_for_is_loaded(server, client):
    assert client.triton.is_model_ready("first") and not client.triton.is_model_ready("spare")
    client.triton.load_model("spare")
    assert client.infer("spare", row(1)).as_numpy("y") == 3
    client.triton.unload_model("spare")
    assert states(server, "spare") == {"1": "unloaded"} and client.triton.is_server_ready()
    with pytest.raises(InferenceServerException, match="has no available versions"):
        client.infer("spare", row(1))


def test_an_override_lasts_until_the_next_load_and_leaves_the_file_alone(server, client):
    on_disk = (server.repository / "first/config.pbtxt").read_text()
    gpu_group = [{"kind": "KIND_GPU", "count": 2}]
    client.triton.load_model("first", config=with_config(server, "first", max_batch_size=16, instance_group=gpu_group))
    config = server.json("/v2/models/first/config")
    assert (config["max_batch_size"], config["instance_group"][0]["kind"]) == (16, "KIND_CPU")
    client.triton.load_model("first")
    assert server.json("/v2/models/first/config")["max_batch_size"] == 8
    assert (server.repository / "first/config.pbtxt").read_text() == on_disk


def test_a_new_batcher_takes_over_the_same_instance(server, grpc):
    batching = {"max_queue_delay_microseconds": 200_000}
    grpc.triton.load_model("first", config=with_config(server, "first", dynamic_batching=batching))
    assert grpc.infer("first", row(1)).as_numpy("y") == 2
    assert server.statistics("first")["inference_stats"]["queue"]["ns"] >= 200_000_000
    grpc.triton.load_model("first")


def test_more_instances_join_those_running_and_unloading_ends_their_processes(server, grpc):
    write_probe(server.repository, "grown")
    grpc.triton.load_model("grown")
    original = grpc.infer("grown", row(1)).as_numpy("run")[0, 2]
    grpc.triton.load_model("grown", config=with_config(server, "grown", instance_group=[{"count": 2}]))
    processes = set()
    wait_until(lambda: processes.add(int(grpc.infer("grown", row(1)).as_numpy("run")[0, 2])) or len(processes) == 2)
    assert original in processes
    grpc.triton.unload_model("grown")
    wait_until(lambda: not any(map(psutil.pid_exists, processes)))


def test_unloading_answers_the_requests_already_taken(server, grpc, tmp_path):
    write_probe(server.repository, "leaving")
    grpc.triton.load_model("leaving")
    gate = Gate(tmp_path)
    calls = [grpc.start("leaving", row(n), parameters=gate.parameters) for n in range(3)]
    gate.wait_until_reached()
    wait_until(lambda: server.metric("nv_inference_pending_request_count", model="leaving") == 2)
    with ThreadPoolExecutor() as pool:
        pool.submit(server.json, "/v2/repository/models/leaving/unload", {})
        wait_until(lambda: not grpc.triton.is_model_ready("leaving"))
        gate.open()
    assert [call.outcome().as_numpy("y") for call in calls] == [0, 1, 2]


def test_a_bad_version_or_config_leaves_the_old_one_serving(server, grpc):
    write_adder(server.repository, "fragile", 1)
    grpc.triton.load_model("fragile")
    folder = server.repository / "fragile"
    (folder / "2").mkdir()
    (folder / "2/model.onnx").write_text("not a model")
    assert server.call("/v2/repository/models/fragile/load", {})[0] == 400
    assert "model.onnx" in states(server, "fragile")["2"] and not grpc.triton.is_server_ready()
    shutil.rmtree(folder / "2")
    grpc.triton.load_model("fragile")
    assert grpc.triton.is_server_ready()
    (folder / "config.pbtxt").write_text("max_batch_size: {")
    status, body = server.call("/v2/repository/models/fragile/load", {})
    assert status == 500 and b"config.pbtxt:1" in body
    assert grpc.triton.is_server_ready() and grpc.infer("fragile", row(1)).as_numpy("y") == 2


def test_warm_up_runs_before_traffic_and_can_fail_the_load(server, grpc):
    sample = 'model_warmup { name: "w" batch_size: 2 count: 3 inputs { key: "x" value { %s } } }'
    sample %= "data_type: TYPE_INT32 dims: 4 zero_data: true"
    write_probe(server.repository, "warm", sample)
    grpc.triton.load_model("warm")
    assert server.statistics("warm")["execution_count"] == 0
    assert grpc.infer("warm", row(1)).as_numpy("run")[0, 0] == 4
    write_python_model(server.repository / "warm", "def execute(self, requests): raise ValueError('cold')")
    with pytest.raises(InferenceServerException, match=r"(?s)Warm-up sample 'w'.*cold"):
        grpc.triton.load_model("warm")
    assert grpc.infer("warm", row(1)).as_numpy("run")[0, 0] == 5
    grpc.triton.unload_model("warm")


def test_the_version_policy_chooses_versions(server, grpc):
    for version in (1, 2, 10):
        write_adder(server.repository, "many", version, "version_policy { latest { num_versions: 2 } }", version)
    grpc.triton.load_model("many")
    assert states(server, "many") == {"2": "READY", "10": "READY"}
    assert [grpc.infer("many", row(0), model_version=version).as_numpy("y") for version in ("", "2")] == [10, 2]


def test_an_ensemble_brings_its_members_and_follows_them(server, grpc):
    write_adder(server.repository, "member", 10)
    write_ensemble(server.repository, "whole", [("member", "x", "a"), ("first", "a", "y")])
    grpc.triton.load_model("whole")
    assert grpc.infer("whole", row(0)).as_numpy("y") == 11
    grpc.triton.unload_model("first")
    assert not grpc.triton.is_model_ready("whole")
    grpc.triton.load_model("first")
    assert grpc.infer("whole", row(0)).as_numpy("y") == 11
    grpc.triton.unload_model("whole", unload_dependents=True)
    assert [grpc.triton.is_model_ready(name) for name in ("whole", "member", "first")] == [False, False, True]


def test_ensembles_that_name_each_other_fail_to_load(server, grpc):
    write_ensemble(server.repository, "hen", [("egg", "x", "y")])
    write_ensemble(server.repository, "egg", [("hen", "x", "y")])
    with pytest.raises(InferenceServerException, match="'egg', which is not loaded"):
        grpc.triton.load_model("hen")
    grpc.triton.unload_model("hen", unload_dependents=True)
    assert grpc.triton.is_server_ready()


def test_a_model_can_be_uploaded(server, client):
    files = {"file:1/model.onnx": (server.repository / "spare/1/model.onnx").read_bytes()}
    client.triton.load_model("uploaded", config=with_config(server, "first", name="uploaded"), files=files)
    assert client.infer("uploaded", row(1)).as_numpy("y") == 3
    assert not (server.repository / "uploaded").exists()
    client.triton.unload_model("uploaded")


def test_names_cannot_leave_the_repository(server, grpc, tmp_path):
    write_adder(tmp_path, "outside", 1)
    for name in (str(tmp_path / "outside"), f"../{tmp_path.name}/outside", "..", "."):
        with pytest.raises(InferenceServerException, match="no folder of that name"):
            grpc.triton.load_model(name)
    for name, path in [("a", f"file:{tmp_path}/written"), ("a", "file:../written"), (str(tmp_path), "file:written")]:
        with pytest.raises(InferenceServerException, match=r"inside the model's folder|can't be the name"):
            grpc.triton.load_model(name, config="{}", files={path: b"x"})
    assert not (tmp_path / "written").exists()
    for file in (str(tmp_path / "outside/1/model.onnx"), f"../../../{tmp_path.name}/outside/1/model.onnx"):
        with pytest.raises(InferenceServerException, match="outside the repository"):
            grpc.triton.load_model("first", config=with_config(server, "first", default_model_filename=file))


def test_swaps_under_load_lose_and_mix_up_nothing(server, grpc):
    write_adder(server.repository, "swapped", 1)
    write_ensemble(server.repository, "around", [("swapped", "x", "y")])
    grpc.triton.load_model("around")
    done = threading.Event()

    def ask(worker):
        client, value, versions = Client(server, ("http", "grpc")[worker % 2]), worker * 10**6, set()
        while not done.is_set():
            value += 1
            echoed, version = client.infer(("swapped", "around")[worker // 2], row(value, 0)).as_numpy("y")[0]
            assert echoed == value + version
            versions.add(version)
        return versions

    with ThreadPoolExecutor() as pool:
        workers = [pool.submit(ask, worker) for worker in range(4)]
        try:
            for version in range(2, 22):
                write_adder(server.repository, "swapped", version, None, version)
                grpc.triton.load_model("swapped")
        finally:
            done.set()
    assert len(set.union(*[worker.result() for worker in workers])) > 2
    assert states(server, "swapped") == {"20": "unloaded", "21": "READY"}
    assert server.call("/v2/models/swapped/versions/20/generate", {"x": 1})[0] == 503


def test_polling_follows_the_repository(tmp_path):
    repository = tmp_path / "repository"
    write_adder(repository, "old", 1)
    with running_server(repository, "--model-control-mode=poll", "--repository-poll-secs=0.05") as server:
        client = Client(server, "http")
        assert server.call("/v2/repository/models/old/unload", {})[0] == 503
        write_adder(repository, "old", 2, None, version=2)
        wait_until(lambda: client.infer("old", row(0)).as_numpy("y") == 2)
        (repository / "old/3").mkdir()
        wait_until(lambda: not client.triton.is_server_ready())
        assert client.infer("old", row(0)).as_numpy("y") == 2
        write_adder(tmp_path, "new", 5)
        (tmp_path / "new").rename(repository / "new")
        (repository / "old").rename(tmp_path / "old")
        wait_until(lambda: client.triton.is_model_ready("new") and not client.triton.is_model_ready("old"))
        assert client.triton.is_server_ready()
