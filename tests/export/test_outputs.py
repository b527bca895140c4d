import csv
import shlex
import subprocess

import pytest
import yaml

from analyzer.export.outputs import Output, render, write_all
from repotool.errors import RepotoolError
from tests.support.cli import run_repotool
from tests.support.language_models import write_config_only, write_vllm_model
from tests.support.served_models import write_adder, write_probe

ODD_NAMES = ["=1+1 \"a\" 'b' <i>, $HOME $(id) `id`: #{{ x }}", "n", "1e3"]


def container(deployment):
    return deployment["spec"]["template"]["spec"]["containers"][0]


def test_the_manifests_agree_with_one_another(plan, documents, repository, analysis):
    analysis(repository / "ranker")
    made = plan(repository, rate_rps=1000, namespace="search", storage="pvc://shared/team/models/", memory_mib=700)
    manifests = documents(made, "kubernetes")
    assert {each["metadata"]["namespace"] for each in manifests.values()} == {"search"}
    labels = manifests["Deployment"]["spec"]["template"]["metadata"]["labels"]
    assert labels == manifests["Service"]["spec"]["selector"]
    triton = container(manifests["Deployment"])
    assert triton["resources"] == {"requests": {"cpu": "8", "memory": "700Mi"}}
    assert triton["volumeMounts"][0]["subPath"] == "team/models"
    autoscaler = manifests["HorizontalPodAutoscaler"]["spec"]
    assert (autoscaler["minReplicas"], autoscaler["maxReplicas"]) == (3, 6)
    exposed = documents(made, "adapter")[None]["rules"]["custom"][0]["name"]["as"]
    assert autoscaler["metrics"][0]["pods"]["metric"]["name"] == exposed
    predictor = documents(made, "kserve")["InferenceService"]["spec"]["predictor"]
    assert (predictor["minReplicas"], predictor["model"]["storageUri"]) == (3, "pvc://shared/team/models")


def test_sequences_stay_on_their_replica(plan, documents, repository):
    write_probe(repository, "stateful", "sequence_batching {}")
    manifests = documents(plan(repository, replicas=2), "kubernetes")
    assert "HorizontalPodAutoscaler" not in manifests
    assert manifests["Deployment"]["spec"]["replicas"] == 2
    assert manifests["Service"]["spec"]["sessionAffinity"] == "ClientIP"
    assert container(manifests["Deployment"])["volumeMounts"][0]["mountPath"] == "/dev/shm"


@pytest.mark.parametrize(
    ("storage", "uri"),
    [
        ("s3://minio:9000/b/m", "s3://b/m/"),
        ("gs://b/m", "gs://b/m/"),
        ("as://account/c/m", "https://account.blob.core.windows.net/c/m"),
    ],
)
def test_each_store_is_spelled_as_its_reader_wants(plan, documents, repository, storage, uri):
    made = plan(repository / "ranker", storage=storage)  # The store is only named, never opened.
    arguments = container(documents(made, "kubernetes")["Deployment"])["args"]
    assert arguments[1:4] == [f"--model-repository={storage}", "--model-control-mode=explicit", "--load-model=ranker"]
    assert documents(made, "kserve")["InferenceService"]["spec"]["predictor"]["model"]["storageUri"] == uri


@pytest.mark.parametrize("name", ODD_NAMES)
def test_names_stay_text(plan, documents, repository, name):
    write_adder(repository, name, 1)
    made = plan(repository / name)
    shell = f"docker() {{ printf '%s\\n' \"$@\"; }}\n{render(made, Output.DOCKER)}"
    words = subprocess.run(["sh", "-c", shell], capture_output=True, text=True, check=True).stdout.splitlines()
    [fields] = csv.reader([words[words.index("--mount") + 1]])
    assert fields[1:3] == [f"source={repository / name}", f"target=/models/{name}"]
    assert container(documents(made, "kubernetes")["Deployment"])["volumeMounts"][0]["subPath"] == name
    assert f"subPath: {name}\n" not in render(made, Output.KUBERNETES)
    from_store = documents(plan(repository / name, storage="s3://b/m"), "kubernetes")["Deployment"]
    assert f"--load-model={name.replace('$', '$$')}" in container(from_store)["args"]


def test_only_unedited_files_are_replaced(plan, repository, tmp_path):
    out = tmp_path / "out"
    write_all(plan(repository), out, force=False)
    (out / "compose.yaml").write_bytes((out / "compose.yaml").read_bytes().replace(b"\n", b"\r\n"))
    write_all(plan(repository, replicas=7), out, force=False)
    assert "minReplicas: 7" in (out / "kubernetes.yaml").read_text()
    (out / "alerts.yaml").write_text((out / "alerts.yaml").read_text() + "# Mine.\n")
    with pytest.raises(RepotoolError, match=r"alerts\.yaml"):
        write_all(plan(repository, replicas=8), out, force=False)
    assert "minReplicas: 7" in (out / "kubernetes.yaml").read_text()
    write_all(plan(repository), out, force=True)
    assert "Mine" not in (out / "alerts.yaml").read_text()


def test_the_command_never_writes_a_folder_into_the_repository(repository, tmp_path):
    process = run_repotool("export", ".", cwd=repository)
    assert process.returncode == 0, process.stderr
    assert (tmp_path / "repotool-deploy/kubernetes.yaml").is_file()
    process = run_repotool("export", repository, "--out", repository / "deploy")
    assert (process.returncode, "for a model" in process.stderr) == (2, True)
    assert [path.name for path in repository.iterdir()] == ["ranker"]


def test_one_output_goes_alone_to_stdout(repository, tmp_path):
    process = run_repotool("export", repository, "--format", "docker", "--triton-release", "25.01")
    assert "nvcr.io/nvidia/tritonserver:25.01-py3" in shlex.split(process.stdout, comments=True)
    assert "note:" in process.stderr
    assert not (tmp_path / "repotool-deploy").exists()


def alert_names(documents, made):
    return [rule["alert"] for rule in documents(made, "alerts")[None]["groups"][0]["rules"]]


def test_a_language_model_gets_nothing_that_would_be_blind(plan, documents, tmp_path):
    made = plan(write_vllm_model(tmp_path / "llm", model="org/name"), slo={"p95": ["2s"]}, max_replicas=3)
    assert alert_names(documents, made) == ["TritonDown"]
    assert set(documents(made, "kubernetes")) == {"Deployment", "Service", "PodDisruptionBudget"}
    assert any("no alert on latency, queue time or failures" in note for note in made.notes)


def test_a_stock_knative_takes_a_gpu_service_and_waits_for_it(plan, documents, tmp_path):
    runtime, service = documents(plan(write_vllm_model(tmp_path / "llm", model="org/name")), "kserve").values()
    assert not {"tolerations", "affinity", "nodeSelector"} & {*runtime["spec"], *service["spec"]["predictor"]}
    probe = runtime["spec"]["containers"][0]["startupProbe"]
    deadline = service["metadata"]["annotations"]["serving.knative.dev/progress-deadline"]
    assert int(deadline.removesuffix("s")) > probe["periodSeconds"] * probe["failureThreshold"]


def test_weights_outside_the_repository_are_mounted(plan, documents, tmp_path):
    weights, blobs = write_config_only(tmp_path / "snapshot"), tmp_path / "blobs"
    blobs.mkdir()
    (weights / "config.json").rename(blobs / "0a")
    (weights / "config.json").symlink_to("../blobs/0a")
    made = plan(write_vllm_model(tmp_path / "llm", model=weights))
    volumes = documents(made, "compose")[None]["services"]["triton"]["volumes"]
    assert [(each["source"], each["target"]) for each in volumes[1:]] == [(str(path),) * 2 for path in (blobs, weights)]
    assert any(str(weights) in note and "cluster" in note for note in made.notes)


def test_the_dockerfile_installs_what_python_models_need(plan, repository, tmp_path):
    assert tmp_path / "out/Dockerfile" not in write_all(plan(repository), tmp_path / "out", force=False)
    for name, imports in (("listed", "import absent"), ("probe", "import yaml, json\nfrom sklearn import svm")):
        write_probe(repository, name)
        script = repository / name / "1/model.py"
        script.write_text(f"{imports}\n{script.read_text()}")
    (repository / "listed/requirements.txt").write_text(
        "# Mine.\r\nnumpy<2\r\nregex>=1; os_name != '$(id)'  # Why.\r\n"
    )
    made = plan(repository)
    write_all(made, tmp_path / "out", force=False)
    base, run = (tmp_path / "out/Dockerfile").read_text().split("\nFROM ")[1].split("\nRUN ")
    shell = 'python3() { if [ "$3" = list ]; then echo numpy==1.26.4; else cat "$6" "$8"; fi; }\n'
    printed = subprocess.check_output(["sh", "-c", shell + run.replace("/tmp/", "./")], text=True)
    names = [line.partition("==")[0] for line in printed.splitlines()]
    assert (base, names) == (made.image, ["regex>=1; os_name != '$(id)'", "scikit-learn", "pyyaml", "numpy"])
    assert f"pyyaml=={yaml.__version__}\n" in printed
