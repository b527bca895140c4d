"""The exported rules, on what Triton's metrics say while something is going wrong."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from analyzer.export.outputs import write_all
from tests.support.cli import program_or_skip
from tests.support.gated_models import write_python
from tests.support.served_models import write_ensemble
from tests.support.server import running_server

pytestmark = pytest.mark.integration
TENSORS = 'input { name: "x" data_type: TYPE_INT32 dims: -1 } output { name: "y" data_type: TYPE_INT32 dims: -1 }'
# x is the milliseconds to take, or -1 to return an error, or -2 to raise one.
MODEL = """
def answer(self, request):
    x = request.inputs()[0].as_numpy()
    if x.item() == -2:
        raise ValueError("asked to")
    if x.item() == -1:
        return pb.InferenceResponse(error=pb.TritonError("asked to"))
    time.sleep(x.item() / 1000)
    return pb.InferenceResponse([pb.Tensor("y", x)])

def stream(self, request):
    request.get_response_sender().send(self.answer(request), pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

def execute(self, requests):
    if not DECOUPLED:
        return [self.answer(request) for request in requests]
    for request in requests:
        threading.Thread(target=self.stream, args=[request]).start()
"""
DECOUPLED = "model_transaction_policy { decoupled: true }"
SLOW, FAILING, QUEUE = "TritonLatencyP95AboveSlo", "TritonRequestsFailing", "TritonQueueTimeHigh"


def write_model(repository, settings=""):
    write_python(
        repository, "m", f"max_batch_size: 8 {TENSORS} {settings}", MODEL, f"DECOUPLED = {settings == DECOUPLED}"
    )
    return repository


def send(server, model, x, clients=1):
    """Twelve requests, and how many of them were answered with an error."""
    with ThreadPoolExecutor(clients) as pool:
        answers = pool.map(lambda _: server.call(f"/v2/models/{model}/generate_stream", {"x": x}), range(12))
        return sum(b'"error"' in body for _, body in answers)


def scrape(server):
    time.sleep(0.2)  # Triton answers first, and counts after.
    lines = server.call("/metrics", address=server.metrics)[1].decode().splitlines()
    return {line.rpartition(" ")[0]: float(line.split()[-1]) for line in lines if line.startswith("nv_inference")}


def assert_firing(expected, made, before, after, folder):
    """Every minute of half an hour goes as the time between the two scrapes did."""
    write_all(made, folder, force=False)
    target = f'job="{made.name}",instance="a"'
    series = {f"up{{{target}}}": f"{int(bool(after))}+0x30"}
    for name, value in after.items():
        values = f"{value}+0x30" if "quantile=" in name else f"0+{value - before.get(name, 0)}x30"
        series[name.replace("{", f"{{{target},", 1)] = values
    firing = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in expected]
    query = 'group by (alertname) (ALERTS{alertstate="firing"})'
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items() if "nan" not in values],
        "promql_expr_test": [{"expr": query, "eval_time": "25m", "exp_samples": firing}],
    }
    (folder / "test.yaml").write_text(json.dumps({"rule_files": ["alerts.yaml"], "tests": [test]}))
    process = subprocess.run([program_or_skip("promtool"), "test", "rules", folder / "test.yaml"], capture_output=True)
    assert process.returncode == 0, (process.stdout + process.stderr).decode()


def triton(made):
    flags = [flag for flag in made.flags if "cache" not in flag]  # A cache is a library that a build may lack.
    return running_server(made.source, *flags, command=[program_or_skip("tritonserver")])


def test_each_alert_fires_during_its_fault(plan, tmp_path):
    made = plan(write_model(tmp_path / "r"), slo={"p95": ["1s"]})
    near_capacity = replace(made, size=replace(made.size, capacity_rps=12 / 60), measured_models=["m"])
    phases = [(made, 0, 1, []), (near_capacity, 0, 1, ["TritonNearCapacity"]), (made, -2, 1, [FAILING])]
    with triton(made) as server:
        for rules, x, clients, expected in [*phases, (made, 250, 12, [SLOW, QUEUE])]:
            before = scrape(server)
            send(server, "m", x, clients)
            assert_firing(expected, rules, before, scrape(server), tmp_path)
    with pytest.raises(ConnectionError):
        scrape(server)
    assert_firing(["TritonDown"], made, {}, {}, tmp_path)


@pytest.mark.parametrize("settings", ["", DECOUPLED])
def test_an_ensemble_shows_what_its_python_member_hides(plan, tmp_path, settings):
    repository = write_model(tmp_path / "r", settings)
    assert any(("failures" if settings else "as a success") in note for note in plan(repository).notes)
    write_ensemble(repository, "chain", [("m", "x", "y")])
    made = plan(repository, slo={"p95": ["20ms"]})
    with triton(made) as server:
        assert send(server, "m", -1) == 12
        assert_firing([], made, {}, before := scrape(server), tmp_path)
        send(server, "chain", 40)
        assert send(server, "chain", -1) == 12
        assert_firing([SLOW, FAILING], made, before, scrape(server), tmp_path)


def test_serve_counts_errors_as_triton_does(plan, tmp_path):
    made = plan(write_model(tmp_path / "r"))
    for running in (triton(made), running_server(made.source)):
        with running as server:
            assert send(server, "m", -1) + send(server, "m", -2) == 24
            scrape(server)
            assert [server.metric(f"nv_inference_request_{name}") for name in ("success", "failure")] == [12, 12]


@pytest.mark.parametrize("settings", [DECOUPLED, "response_cache { enable: true }"])
def test_no_alert_rests_on_a_percentile_that_is_untrue_or_absent(plan, tmp_path, settings):
    made = plan(write_model(tmp_path / "r", settings), slo={"p95": ["100ms"]})
    assert made.objectives == []
    assert any("no alert on" in note for note in made.notes)
    with triton(made) as server:
        send(server, "m", 3000 if settings == DECOUPLED else 0, clients=12)
        scrape(server)
        assert server.metric("nv_inference_request_success") == 12
        p95_us = server.metric("nv_inference_request_summary_us", quantile="0.95")
        assert p95_us < 3e6 if settings == DECOUPLED else p95_us == 0
