import pytest

from analyzer.export.sizing import ReplicaDevice
from analyzer.question import Question
from analyzer.result import Outcome
from perf.slo import Metric, Objective
from repotool.errors import RepotoolError
from repotool.files import file_sha256
from repotool.formats.sidecar import PlanRuntime, Sidecar, sidecar_path
from repotool.formats.signature import ModelTensor
from repotool.tensors.datatypes import DataType
from tests.support.served_models import write_adder, write_ensemble, write_probe

TENSORS = 'input { name: "x" data_type: TYPE_FP32 dims: 4 } output { name: "y" data_type: TYPE_FP32 dims: 4 }'


def edit(folder, old, new):
    config = folder / "config.pbtxt"
    config.write_text(config.read_text().replace(old, new))


def write_model(repository, name, config, file, content):
    (repository / name / "1").mkdir(parents=True)
    (repository / name / "config.pbtxt").write_text(config)
    (repository / name / "1" / file).write_text(content)
    return repository / name / "1" / file


def write_plan(repository, version, runtime=PlanRuntime.TENSORRT, name="engine"):
    file = write_model(repository, name, f'backend: "tensorrt" {TENSORS}', "model.plan", "ftrt" + "0" * 64)
    tensors = [(ModelTensor(each, DataType.FP32, (4,)),) for each in "xy"]
    if version:
        sidecar = Sidecar(file_sha256(file), runtime, version, None, (89,), "fp32", *tensors, (), (), "")
        sidecar_path(file).write_text(sidecar.to_json())


def write_vllm(repository):
    config = 'backend: "vllm" instance_group { kind: KIND_MODEL }'
    write_model(repository, "chat", config, "model.json", '{"model": "org/name", "tensor_parallel_size": 2}')


@pytest.mark.parametrize(("rate", "replicas"), [(1, 1), (400, 1), (401, 2), (3000, 8)])
def test_replicas_carry_the_rate(plan, repository, analysis, rate, replicas):
    analysis(repository / "ranker")
    size = plan(repository, rate_rps=rate).size
    assert (size.replicas, size.cores, size.gpus) == (replicas, 8, 0)
    assert size.max_replicas > replicas


def test_a_rate_needs_an_analysis(plan, repository):
    with pytest.raises(RepotoolError, match="No analysis was found"):
        plan(repository, rate_rps=100)
    assert plan(repository, replicas=3).size.replicas == 3


@pytest.mark.parametrize("changes", [{"outcome": Outcome.UNCONFIRMED}, {"outcome": Outcome.NOT_MET, "best": None}])
def test_an_unconfirmed_analysis_sizes_nothing_even_by_force(plan, repository, analysis, changes):
    analysis(repository / "ranker", **changes)
    with pytest.raises(RepotoolError, match="sizes nothing"):
        plan(repository, rate_rps=1000, force=True)
    unsized = plan(repository, force=True)
    assert (unsized.size.capacity_rps, unsized.size.cores, len(unsized.objectives)) == (None, 2, 1)


def test_a_cpu_result_sizes_a_gpu_only_by_force(plan, repository, analysis):
    analysis(repository / "ranker")
    edit(repository / "ranker", "KIND_CPU", "KIND_GPU")
    with pytest.raises(RepotoolError, match="measured on a CPU"):
        plan(repository, rate_rps=1000)
    assert plan(repository).size.capacity_rps is None
    forced = plan(repository, rate_rps=1000, force=True)
    assert (forced.size.replicas, forced.size.gpus) == (3, 1)
    assert any("Used under --force" in note for note in forced.notes)


def test_a_gpu_result_asks_for_as_many_gpus_as_it_used(plan, repository, analysis):
    edit(repository / "ranker", "kind: KIND_CPU", "")
    analysis(repository / "ranker", device="gpu", gpus=["L4", "L4"])
    size = plan(repository, rate_rps=1000).size
    assert (size.gpus, size.cores, size.gpu_memory_mib) == (2, 3, 3000)
    with pytest.raises(RepotoolError, match="measured on 2 GPUs"):
        plan(repository, rate_rps=1000, gpus=1)
    with pytest.raises(RepotoolError, match="measured on a GPU"):
        plan(repository, rate_rps=1000, device=ReplicaDevice.CPU)


def test_a_rate_holds_only_for_the_config_and_slo_that_were_measured(plan, repository, analysis):
    analysis(repository / "ranker")
    with pytest.raises(RepotoolError, match="did not measure"):
        plan(repository, rate_rps=1000, slo={"p95": ["20ms"]})
    edit(repository / "ranker", "count: 1", "count: 2")
    with pytest.raises(RepotoolError, match="not the one that the analysis confirmed"):
        plan(repository, rate_rps=1000)


def test_an_slo_on_tokens_is_not_taken_for_one_on_requests(plan, repository, analysis):
    analysis(repository / "ranker", question=Question({"ranker": 1.0}, [Objective("ranker", "p95", 20, Metric.TTFT)]))
    made = plan(repository)
    assert made.objectives == []
    assert any("no alert on TTFT p95" in note for note in made.notes)


def test_analyses_of_other_models_are_not_used(plan, repository, analysis):
    write_adder(repository, "other", 2)
    path = analysis(repository / "other")
    with pytest.raises(RepotoolError, match="analysis of 'other'"):
        plan(repository / "ranker", analysis=path)
    assert plan(repository / "ranker").size.capacity_rps is None
    analysis(repository / "ranker")
    with pytest.raises(RepotoolError, match="2 analyses"):
        plan(repository, rate_rps=100)


@pytest.mark.parametrize(("queue_ms", "target_us"), [(10.0, 7000), (1.0, 3000)])
def test_the_autoscaler_aims_below_the_limit_and_above_the_delay(plan, repository, analysis, queue_ms, target_us):
    analysis(repository / "ranker", queue_ms=queue_ms)
    assert plan(repository).size.queue_target_us == target_us


def test_gpus_follow_the_configs(plan, repository):
    assert plan(repository).size.gpus == 0
    edit(repository / "ranker", "kind: KIND_CPU", "")
    assert (plan(repository).size.gpus, plan(repository, device=ReplicaDevice.CPU).size.gpus) == (1, 0)
    edit(repository / "ranker", "count: 1", "kind: KIND_GPU gpus: [0, 2]")
    assert plan(repository).size.gpus == 3
    with pytest.raises(RepotoolError, match="needs 3 GPUs"):
        plan(repository, device=ReplicaDevice.CPU)


def test_a_model_that_would_not_load_is_not_exported(plan, repository):
    edit(repository / "ranker", '"y"', '"z"')
    with pytest.raises(RepotoolError, match="would refuse to load 'ranker'"):
        plan(repository)


def test_a_plan_pins_the_release_that_has_its_tensorrt(plan, repository):
    write_plan(repository, "10.3.0.26")
    assert plan(repository).image == "nvcr.io/nvidia/tritonserver:24.08-py3"
    with pytest.raises(RepotoolError, match=r"built by TensorRT 10\.3"):
        plan(repository, release="25.01")
    write_plan(repository, "10.8.0.43", name="newer")
    with pytest.raises(RepotoolError, match="fits the other models"):
        plan(repository)


@pytest.mark.parametrize(
    ("version", "runtime", "cause"),
    [
        (None, None, "no sidecar"),
        ("99.1.0.0", PlanRuntime.TENSORRT, "knows no release"),
        ("1.7", PlanRuntime.RTX, "RTX"),
    ],
)
def test_a_plans_release_is_never_guessed(plan, repository, version, runtime, cause):
    write_plan(repository, version, runtime)
    with pytest.raises(RepotoolError, match=cause):
        plan(repository)


def test_the_release_may_come_from_the_settings(plan, repository):
    (repository / "repotool.toml").write_text('[validate]\ntriton_release = "25.01"')
    assert plan(repository).image.endswith(":25.01-py3")


def test_tensorflow_gets_the_last_release_that_has_it(plan, repository):
    write_model(repository, "old", f'platform: "tensorflow_graphdef" {TENSORS}', "model.graphdef", "graph")
    assert plan(repository).image.endswith(":25.02-py3")


def test_vllm_has_an_image_of_its_own(plan, repository):
    write_vllm(repository)
    alone = plan(repository, models=["chat"])
    assert (alone.image.endswith("-vllm-python-py3"), alone.size.gpus) == (True, 2)
    with pytest.raises(RepotoolError, match=r"vllm \(for 'chat'\) and onnxruntime"):
        plan(repository)
    assert plan(repository, image="registry:5000/both:3").image == "registry:5000/both:3"


@pytest.mark.parametrize("image", ["mine", "mine:latest", "registry:5000/mine", "--privileged:1"])
def test_an_image_must_be_pinned(plan, repository, image):
    with pytest.raises(RepotoolError, match="--image"):
        plan(repository, image=image)


def test_what_a_container_would_lack_is_noted(plan, repository, tmp_path):
    write_probe(repository, "probe")
    script = repository / "probe/1/model.py"
    script.write_text(f"import helper, json\nfrom PIL.Image import open\n{script.read_text()}")
    (tmp_path / "helper.py").touch()
    (repository / "probe/1/helper.py").symlink_to(tmp_path / "helper.py")
    notes = " ".join(plan(repository).notes)
    assert "need pillow==" in notes
    assert "helper.py is a link" in notes


def test_part_of_a_repository_brings_the_models_that_it_calls(plan, repository):
    write_adder(repository, "other", 2)
    write_ensemble(repository, "chain", [("ranker", "x", "y")])
    assert plan(repository).only == []
    assert plan(repository / "chain").only == plan(repository, models=["chain"]).only == ["chain", "ranker"]


def test_a_model_yaml_alone_makes_no_tensorrt_llm_model(plan, repository):
    folder = repository / "words"
    (folder / "1").mkdir(parents=True)
    tensor = 'input { name: "text_input" data_type: TYPE_STRING dims: 1 }'
    (folder / "config.pbtxt").write_text(f'backend: "python" {tensor} instance_group {{ kind: KIND_CPU }}')
    (folder / "1/model.yaml").write_text("model: org/name\ntriton_config: {max_batch_size: 0, decoupled: true}\n")
    script = "SETTINGS = 'model.yaml'\nclass TritonPythonModel:\n    def execute(self, requests): ...\n"
    (folder / "1/model.py").write_text(script)
    plain = plan(folder)
    assert plain.size.gpus == 0
    assert plain.size.memory_mib < 4096
    (folder / "1/model.py").write_text(f"import tensorrt_llm\n{script}")
    engine = plan(folder)
    assert engine.size.gpus == 1
    assert engine.image.endswith("-trtllm-python-py3")
