"""What export writes, before each ecosystem's own checker, and before Triton."""

import json
import re
import subprocess

import numpy as np
import pytest
import tritonclient.http
import yaml

from analyzer.export.outputs import write_all
from tests.support.cli import program_or_skip
from tests.support.served_models import write_adder, write_ensemble, write_probe
from tests.support.server import running_server

pytestmark = pytest.mark.integration
ODD = "=a.b \"c\" 'd' <<i>>, $HOME $(id): #{{ x }}"
POD_FIELDS = ("containers", "volumes", "tolerations", "affinity")


def check(program, *arguments):
    process = subprocess.run([program_or_skip(program), *map(str, arguments)], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture(params=["cpu", "gpu-in-a-store", "odd-name"])
def out(request, plan, repository, analysis, tmp_path):
    options = {}
    if request.param == "gpu-in-a-store":
        config = repository / "ranker/config.pbtxt"
        config.write_text(config.read_text().replace("KIND_CPU", "KIND_GPU"))
        write_probe(repository, "probe", "sequence_batching {}")
        write_ensemble(repository, "chain", [("ranker", "x", "y")])
        analysis(repository / "ranker", device="gpu", gpus=["L4"])
        options = {"rate_rps": 1000, "max_replicas": 5, "storage": "s3://bucket/models", "namespace": "search"}
    elif request.param == "odd-name":
        write_adder(repository, ODD, 1)
        analysis(repository / ODD)
        options = {"models": [ODD]}
    write_all(plan(repository, **options), tmp_path / "out", force=False)
    return tmp_path / "out"


def test_compose_reads_its_file(out, repository):
    config = json.loads(check("docker-compose", "--file", out / "compose.yaml", "config", "--format", "json"))
    [volume] = config["services"]["triton"]["volumes"]
    # Compose prints a file that it could read again, so a dollar sign is doubled there too.
    assert volume["source"].replace("$$", "$") in (str(repository), str(repository / ODD))


def test_the_shell_line_is_sound(out):
    assert check("shellcheck", "--shell=sh", "--severity=warning", out / "docker-run.sh") == ""


def test_the_manifests_fit_kubernetes_schemas(out):
    """KServe's own kinds have no schema here, but what they hold of a pod does."""
    runtime, service = (each["spec"] for each in yaml.safe_load_all((out / "kserve.yaml").read_text()))
    pod = {key: value for key, value in (runtime | service["predictor"]).items() if key in POD_FIELDS}
    pod["containers"][0]["resources"] = service["predictor"]["model"]["resources"]
    (out / "pod.yaml").write_text(
        json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": pod})
    )
    report = check("kubernetes-validate", "--strict", out / "kubernetes.yaml", out / "pod.yaml")
    assert report.count("INFO") == 5, report


def test_promtool_reads_the_alerts(out):
    assert "SUCCESS" in check("promtool", "check", "rules", out / "alerts.yaml")
    _, rule = yaml.safe_load_all((out / "monitoring.yaml").read_text())
    assert rule["spec"] == yaml.safe_load((out / "alerts.yaml").read_text())


@pytest.mark.parametrize("healthy", [True, False])
def test_each_alert_fires_when_it_should_and_only_then(plan, documents, repository, analysis, tmp_path, healthy):
    write_adder(repository, ODD, 1)
    analysis(repository / ODD)
    made = plan(repository / ODD, name="ranker")
    write_all(made, tmp_path, force=False)
    rate, wait_us, p95_us, failing = (300, 5000, 45_000, 1) if healthy else (390, 20_000, 55_000, 10)
    labels = f'job="ranker",instance="a",pod="a",model={json.dumps(ODD)}'
    series = {
        'up{job="ranker"}': f"{int(healthy)}+0x30",
        f'nv_inference_request_summary_us{{{labels},quantile="0.95"}}': f"{p95_us}+0x30",
        f"nv_inference_request_success{{{labels}}}": f"0+{60 * rate}x30",
        f'nv_inference_request_failure{{{labels},reason="BACKEND"}}': f"0+{60 * failing}x30",
        f"nv_inference_queue_duration_us{{{labels}}}": f"0+{60 * rate * wait_us}x30",
    }
    names = [rule["alert"] for rule in documents(made, "alerts")[None]["groups"][0]["rules"]]
    assert len(names) == 5
    firing = [] if healthy else [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in names]
    query = documents(made, "adapter")[None]["rules"]["custom"][0]["metricsQuery"]
    query = query.replace("<<.LabelMatchers>>", 'pod="a"').replace("<<.GroupBy>>", "pod").replace("[1m]", "[5m]")
    expected = {
        'count by (alertname) (ALERTS{alertstate="firing"})': firing,
        f"round({query})": [{"labels": '{pod="a"}', "value": wait_us}],
    }
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": e, "eval_time": "25m", "exp_samples": found} for e, found in expected.items()],
    }
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": ["alerts.yaml"], "tests": [test]}))
    assert "SUCCESS" in check("promtool", "test", "rules", tmp_path / "test.yaml")


def test_triton_takes_the_flags_and_serves_what_the_probes_and_alerts_ask_for(plan, documents, tmp_path):
    write_probe(tmp_path / "python", "probe")
    made = plan(tmp_path / "python", slo={"p95": ["50ms"]})
    [triton] = documents(made, "kubernetes")["Deployment"]["spec"]["template"]["spec"]["containers"]
    with running_server(tmp_path / "python", *triton["args"][2:], command=[program_or_skip("tritonserver")]) as server:
        with tritonclient.http.InferenceServerClient(server.http) as client:
            tensor = tritonclient.http.InferInput("x", [1, 1], "INT32")
            client.infer("probe", [tensor.set_data_from_numpy(np.zeros((1, 1), np.int32))])
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.call(triton[probe]["httpGet"]["path"])[0] == 200
        assert server.metric("nv_inference_request_summary_us", model="probe", quantile="0.95") > 0
        metrics = server.call("/metrics", address=server.metrics)[1].decode()
    rules = documents(made, "alerts")[None]["groups"][0]["rules"]
    used = {name for rule in rules for name in re.findall(r"nv_\w+\{", rule["expr"])}
    assert len(used) == 4
    assert all(name in metrics for name in used)
