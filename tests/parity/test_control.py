"""Loading, swapping and unloading, in each control mode."""

import json
import shutil
import subprocess

import pytest

from tests.support.cli import REPOTOOL, free_port, program_or_skip
from tests.support.parity import STATUSES, outcome, running_pair
from tests.support.served_models import Client, row, write_ensemble, write_probe
from tests.support.server import wait_until

pytestmark = pytest.mark.integration
BROKEN = """
class TritonPythonModel:
    def initialize(self, args): raise ValueError("broken")
    def execute(self, requests): pass
"""


def write_repository(repository):
    write_probe(repository, "member")
    write_ensemble(repository, "chain", [("member", "x", "y")])


def add_version(server, model, version, code=None):
    folder = server.repository / model
    staging = shutil.copytree(folder / "1", server.repository.with_suffix(".staging"))
    if code:
        (staging / "model.py").write_text(code)
    staging.rename(folder / str(version))


def serving(client, model, version=""):
    """The version that answers, or the status."""
    seen = outcome(client.infer, model, row(1), model_version=version)
    return seen if isinstance(seen, str) else f"version {seen['from'][1]}"


def states(server, prefix):
    """The index, once nothing is in between two states."""

    def settled():
        index = [each for each in server.json("/v2/repository/index", b"") if each["name"].startswith(prefix)]
        listed = sorted((each["name"], each.get("version", ""), each.get("state", "")) for each in index)
        return not any(state.endswith("LOADING") for *_, state in listed) and [listed]

    return wait_until(settled)[0]


@pytest.fixture(scope="module")
def explicit(tmp_path_factory):
    with running_pair(tmp_path_factory.mktemp("explicit"), write_repository, "--model-control-mode=explicit") as pair:
        yield pair


def test_an_ensemble_brings_its_members_and_may_take_them_away(explicit, protocol):
    def scenario(server):
        client = Client(server, protocol)
        seen = [serving(client, "chain"), outcome(client.triton.load_model, "chain"), serving(client, "member")]
        client.triton.unload_model("chain", unload_dependents=True)
        wait_until(lambda: not client.triton.is_model_ready("member"))
        return [*seen, states(server, ("chain", "member")), serving(client, "chain")]

    assert explicit.agree(scenario)[:3] == [STATUSES["not found"][protocol], None, "version 1"]


def test_models_that_cannot_be_loaded(explicit, protocol):
    def scenario(client):
        load, unload = client.triton.load_model, client.triton.unload_model
        return [outcome(load, "absent"), outcome(load, "member", config="{"), outcome(unload, "absent")]

    assert explicit.clients_agree(protocol, scenario)[2] is None


@pytest.mark.parametrize(
    ("setting", "status"),
    [
        ('name: "other"', 500),
        ("dynamic_batching { preferred_batch_size: 16 }", 500),
        ("dynamic_batching { priority_levels: 2 }", 500),
        ("version_policy { specific { versions: 7 } }", 400),
        ("instance_group { kind: KIND_CPU gpus: 0 }", 400),
        ("instance_group { gpus: 15 }", 400),
    ],
)
def test_a_refusal_while_polling_has_another_status_than_one_while_loading(explicit, setting, status, tmp_path):
    def scenario(server):
        write_probe(server.repository, tmp_path.name, setting)
        return server.call(f"/v2/repository/models/{tmp_path.name}/load", b"")[0]

    assert explicit.agree(scenario) == status


def test_a_new_version_replaces_the_old_and_a_bad_one_does_not(explicit, protocol):
    model = f"swapped_{protocol}"

    def scenario(server):
        client = Client(server, protocol)

        def load():
            return outcome(client.triton.load_model, model), serving(client, model), states(server, model)

        write_probe(server.repository, model)
        seen = [load()]
        for version, code in ((2, None), (3, BROKEN)):
            add_version(server, model, version, code)
            seen.append(load())
        (server.repository / model / "config.pbtxt").write_text("max_batch_size: {")
        return [*seen, load()], client.triton.is_server_ready()

    loads, is_ready = explicit.agree(scenario)
    assert [version for _, version, _ in loads] == ["version 1", *["version 2"] * 3]
    assert not is_ready


@pytest.mark.parametrize("policy", [{"all": {}}, {"specific": {"versions": [1, 9]}}])
def test_a_config_sent_with_the_load_chooses_the_versions(explicit, policy):
    model = f"policy_{next(iter(policy))}"

    def scenario(server):
        client = Client(server, "http")
        write_probe(server.repository, model)
        add_version(server, model, 2)
        tensor = {"data_type": "TYPE_INT32", "dims": [-1]}
        config = {"backend": "python", "max_batch_size": 8, "version_policy": policy}
        config |= {"input": [{"name": "x", **tensor}], "output": [{"name": "y", **tensor}]}
        client.triton.load_model(model, config=json.dumps(config))
        return [serving(client, model, version) for version in ("1", "2", "")], states(server, model)

    assert explicit.agree(scenario)[0][0] == "version 1"


def test_polling_follows_the_repository(tmp_path):
    def scenario(server):
        client = Client(server, "grpc")
        seen = [serving(client, "chain"), outcome(client.triton.load_model, "member")]
        add_version(server, "member", 2)
        wait_until(lambda: serving(client, "member") == "version 2" and not client.triton.is_model_ready("member", "1"))
        seen += [serving(client, "chain"), serving(client, "member", "1")]
        add_version(server, "member", 3, BROKEN)
        wait_until(lambda: not client.triton.is_server_ready())
        seen.append(serving(client, "member"))
        shutil.rmtree(server.repository / "chain")
        wait_until(lambda: not client.triton.is_model_ready("chain"))
        return [*seen, serving(client, "chain")]

    with running_pair(tmp_path, write_repository, "--model-control-mode=poll", "--repository-poll-secs=1") as pair:
        assert pair.agree(scenario) == [
            "version 1",
            "UNAVAILABLE",
            "version 1",
            "UNAVAILABLE",
            "version 2",
            "NOT_FOUND",
        ]


def write_broken_repository(repository):
    write_repository(repository)
    write_probe(repository, "other")
    (repository / "member" / "1" / "model.py").write_text(BROKEN)


def test_a_model_that_fails_at_the_start_stops_the_server(tmp_path):
    write_broken_repository(tmp_path)
    for command in ([program_or_skip("tritonserver")], [*REPOTOOL, "serve"]):
        flags = [f"--model-repository={tmp_path}", *(f"--{n}-port={free_port()}" for n in ("http", "grpc", "metrics"))]
        process = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=120)
        assert process.returncode > 0
        assert "ValueError: broken" in process.stdout + process.stderr


def test_the_other_models_may_be_served_all_the_same(tmp_path):
    def scenario(client):
        return [client.triton.is_server_ready(), *(serving(client, model) for model in ("other", "member", "chain"))]

    with running_pair(tmp_path, write_broken_repository, "--exit-on-error=false") as pair:
        assert pair.clients_agree("grpc", scenario) == [False, "version 1", "NOT_FOUND", "NOT_FOUND"]
