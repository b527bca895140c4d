"""The other things that `analyze` can be asked, and what it refuses."""

import math
from pathlib import Path

import onnx
import pytest

from analyzer.reports.folder import write_folder
from analyzer.result import load_result
from repotool.gpus import visible_gpus
from sample_repos.dense import dense_network
from tests.support.cli import program_or_skip, run_repotool
from tests.support.sleepy_models import write_chain, write_sleepy

RELEASED = Path(__file__).parents[1] / "compatibility" / "released"


@pytest.fixture
def files(tmp_path):
    model = dense_network((16, 32, 16))
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "truncated.onnx").write_bytes(model.SerializeToString()[:2000])
    (tmp_path / "page.onnx").write_text("<html>Not found</html>")
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "width"
    onnx.save(model, tmp_path / "dynamic.onnx")
    write_sleepy(tmp_path / "on_gpu", config="instance_group [ { kind: KIND_GPU } ]")
    write_sleepy(tmp_path / "typo")
    (tmp_path / "typo" / "repotool.toml").write_text("[analyze]\ninstnaces = [1]\n")
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("absent.onnx", "absent.onnx does not exist"),
        ("truncated.onnx", "truncated.onnx"),
        ("page.onnx", "page.onnx"),
        ("dynamic.onnx", "--shape x:128"),
        ("model.onnx --apply", "repotool init"),
        ("model.onnx --target trition", "embedded, triton"),
        ("on_gpu --device cpu --apply", "--force"),
        ("on_gpu --device cpu --rate 100", "--force"),
        ("typo", "instances"),
    ],
)
def test_what_cannot_run_gets_one_message(files, arguments, said):
    run = run_repotool("analyze", *arguments.split(), "--slo-p95", "50ms", cwd=files)
    assert (run.returncode, run.stdout, run.stderr.count("error:")) == (2, "", 1)
    assert said in run.stderr


def test_an_slo_that_nothing_meets_fails_with_the_reason_and_leaves_no_earlier_winner(analyze, files):
    write_folder(load_result(RELEASED / "tensor_analysis" / "result.json"), files / "out")
    assert (files / "out" / "best" / "config.pbtxt").exists()
    analysis = analyze(
        files / "model.onnx", files / "out", "--slo-p95", "5us", "--budget", "20s", "--device", "cpu", status=1
    )
    assert analysis.result["best"] is None
    assert (analysis.result["trials"][0]["origin"], analysis.result["setup"]["device"]) == ("yours", "cpu")
    assert "One request alone takes" in analysis.process.stdout
    assert not (files / "out" / "best" / "config.pbtxt").exists()


def test_an_ensemble_and_its_neighbour_are_tuned_together_for_a_rate(analyze, tmp_path):
    for name, batch_ms in (("light", 1), ("heavy", 20), ("neighbour", 5)):
        write_sleepy(tmp_path / "models", name, batch_ms)
    write_chain(tmp_path / "models", "chain", "light", "heavy")
    (tmp_path / "models" / "repotool.toml").write_text("[analyze]\ninstances = [1]\nmax_batch_sizes = [2, 8]\n")
    traffic = [
        "--model",
        "chain",
        "--model",
        "neighbour",
        "--share",
        "chain=3",
        "--share",
        "neighbour=1",
        "--rate",
        "2000",
    ]
    limits = ["--slo-p50", "300ms", "--slo-p50", "neighbour=200ms", "--budget", "30s"]
    best = analyze(tmp_path / "models", tmp_path / "out", *traffic, *limits).result["best"]
    samples = {name: latencies["samples"] for name, latencies in best["run"]["by_model"].items()}
    assert 2 < samples["chain"] / samples["neighbour"] < 4.5
    assert (best["settings"]["heavy"]["batching"], best["settings"]["heavy"]["max_batch_size"]) == (True, 8)
    assert best["replicas"] == math.ceil(2000 / best["max_rate_rps"]) > 1
    assert {path.parent.name for path in (tmp_path / "out" / "best").glob("*/config.pbtxt")} == {
        *samples,
        *best["settings"],
    }


@pytest.mark.integration
def test_variants_are_compared_by_throughput_where_there_is_no_slo(analyze, tmp_path):
    write_sleepy(tmp_path / "models", "slow", 160)
    write_sleepy(tmp_path / "models", "fast", 5)
    write_sleepy(tmp_path / "models", "broken", on_load='raise MemoryError("no room")')
    flags = "--model slow --variant broken --variant fast --instances 1 --max-batch-sizes 4 --queue-delays 0"
    slow = analyze(tmp_path / "models", tmp_path / "out", *flags.split(), "--preferred-sizes", "none").result
    broken, fast = slow["variants"]
    assert slow["best"]["max_rate_rps"] <= 1.5 * 4 / 0.160 < fast["best"]["max_rate_rps"]
    assert (broken["best"], "no room" in broken["findings"][0]) == (None, True)
    assert "<h2>Variants</h2>" in (tmp_path / "out" / "report.html").read_text()


def test_one_config_is_not_called_the_best_and_cpu_work_is_not_called_gpu_work(analyze, tmp_path):
    flags = "--rate 60 --instances 1 --max-batch-sizes 8 --queue-delays 0 --preferred-sizes none"
    model = write_sleepy(tmp_path / "models", config="dynamic_batching { }\ninstance_group [ { kind: KIND_CPU } ]")
    analysis = analyze(model, tmp_path / "out", *flags.split(), stand_in_gpu=True)
    assert "Nothing was tuned" in analysis.process.stdout and "Best config" not in analysis.process.stdout
    assert (analysis.result["setup"]["device"], analysis.result["best"]["gpu_memory_mib"]) == ("cpu", None)


@pytest.mark.integration
def test_requests_that_never_share_a_batch_are_named_as_the_bottleneck(analyze, tmp_path):
    model = write_sleepy(tmp_path / "models", config="dynamic_batching { }\ninstance_group [ { kind: KIND_CPU } ]")
    (model / "config.pbtxt").write_text((model / "config.pbtxt").read_text().replace("[ 4 ]", "[ -1 ]"))
    flags = "--slo-p95 300ms --shape x:1-200 --instances 1 --budget 60s"
    assert "seldom share a batch" in analyze(model, tmp_path / "out", *flags.split()).process.stdout


@pytest.mark.integration
def test_an_exhaustive_search_measures_the_whole_grid(analyze, tmp_path):
    grid = "--instances 1,2 --max-batch-sizes 4 --queue-delays 0 --preferred-sizes none --search exhaustive"
    result = analyze(write_sleepy(tmp_path / "models"), tmp_path / "out", *grid.split()).result
    measured = [trial["settings"]["sleepy"] for trial in result["trials"]]
    assert sorted((each["instances"], each["batching"]) for each in measured) == [(1, 0), (1, 1), (2, 1)]
    assert result["best"]["settings"]["sleepy"]["instances"] == 2


@pytest.mark.integration
def test_a_local_triton_is_tuned_over_grpc(analyze, tmp_path):
    program_or_skip("tritonserver")
    model = write_sleepy(tmp_path / "models")
    flags = ["--target", "triton", "--protocol", "grpc", "--slo-p95", "300ms", "--instances", "1", "--budget", "30s"]
    result = analyze(model, tmp_path / "out", *flags).result
    assert result["setup"]["server"].startswith("triton")
    assert result["best"]["max_rate_rps"] > 2 / 0.020
    assert not list(model.rglob("__pycache__"))


@pytest.mark.gpu
def test_a_real_card_gives_memory_in_every_trial(analyze, tmp_path):
    torch = pytest.importorskip("torch")
    torch.jit.trace(torch.nn.Linear(4, 4), torch.ones(1, 4)).save(tmp_path / "linear.pt")
    result = analyze(
        tmp_path / "linear.pt", tmp_path / "out", "--slo-p95", "50ms", "--shape", "input:4", "--budget", "90s"
    ).result
    assert all(0 < trial["gpu_memory_mib"] < visible_gpus()[0].memory_bytes >> 20 for trial in result["trials"])
