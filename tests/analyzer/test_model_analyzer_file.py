"""`analyze -f`, given files that were written for Model Analyzer."""

import json
from pathlib import Path

import pytest

from analyzer.commands.analyze_job import Job
from analyzer.commands.model_analyzer.jobs import read_jobs
from analyzer.tuning.space import Narrowing
from repotool.errors import RepotoolError
from tests.support.cli import run_repotool
from tests.support.sleepy_models import write_chain, write_sleepy


@pytest.fixture
def read(tmp_path):
    def run(text, **typed):
        (tmp_path / "search.yaml").write_text(f"model_repository: models\n{text}")
        return read_jobs(tmp_path / "search.yaml", Job(**typed))

    return run


@pytest.mark.parametrize("models", ["a, b", "[a, b]", "{a: , b: {cpu_only: false}}", "[a, {b: {}}]"])
def test_models_are_analysed_in_turn_or_together_in_every_form(read, models):
    jobs, notes = read(f"profile_models: {models}", out=Path("out"))
    assert ([(job.models, str(job.out)) for job in jobs], notes) == ([(["a"], "out/a"), (["b"], "out/b")], [])
    (job,), _ = read(f"profile_models: {models}\nrun_config_profile_models_concurrently_enable: true\nrequest_rate: 30")
    assert (job.models, job.rate) == (["a", "b"], 60)


def test_a_models_own_block_and_then_a_flag_take_the_place_of_the_files(read):
    text = """
constraints: {perf_latency_p95: {max: 20}, perf_throughput: {min: 90}}
request_rate: 10
perf_analyzer_flags: {shape: "x:3", input-data: zero}
profile_models:
  a:
  b: {constraints: {perf_latency_p99: {max: 7.5}}, perf_analyzer_flags: {input-data: [p.json, q.json]}}
"""
    (a, b), _ = read(text)
    assert a.settings == {"slo_p95": ["a=20.000000ms"], "shapes": ["x:3"], "input_data": ["a=zero"]}
    assert b.settings == {"slo_p99": ["b=7.500000ms"], "shapes": ["x:3"], "input_data": ["b=p.json", "b=q.json"]}
    assert (a.least_throughput, b.least_throughput, b.rate) == (90, None, 10)
    (a,), _ = read(text, models=["a"], source="other", rate=5.0, settings={"slo_p95": ["1s"]})
    assert (a.source, a.rate, a.settings["slo_p95"]) == ("other", 5, ["1s"])


def test_each_batch_size_and_rate_is_an_analysis(read):
    jobs, _ = read("profile_models: a\nbatch_sizes: 1, 4\nrequest_rate: {start: 10, stop: 30, step: 20}")
    assert [(job.rows, job.rate, str(job.subfolder)) for job in jobs] == [
        (rows, rate, f"batch-{rows}/rate-{rate}") for rows in (1, 4) for rate in (10, 30)
    ]


@pytest.mark.parametrize(
    ("text", "search", "bounds"),
    [
        ("", "exhaustive", Narrowing((1, 2, 3, 4, 5), (), (1, 2, 4, 8, 16, 32, 64, 128))),
        ("run_config_search_mode: quick", "guided", Narrowing()),
        (
            "run_config_search_mode: optuna\nrun_config_search_min_model_batch_size: 24",
            "guided",
            Narrowing(max_batch_sizes=(24, 48, 96)),
        ),
        ("run_config_search_disable: true", "exhaustive", Narrowing()),
    ],
)
def test_the_mode_and_the_bounds_say_what_is_tried(read, text, search, bounds):
    (job,), notes = read(f"profile_models: a\n{text}")
    assert (job.search, job.bounds, notes) == (search, bounds, [])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("triton_docker_shm_size: 1G", "triton_docker_shm_size has no effect"),
        ("triton_launch_mode: docker", "docker is not offered"),
        ("profile_models: {a: {triton_server_flags: {log_verbose: 1}}}", "a: triton_server_flags has no effect"),
        ("profile_models: b", "line 2: profile_models has no effect: it is given again"),
        ("perf_analyzer_flags: {percentile: 95}", "percentile has no effect"),
        ("concurrency: [2, 8]", "highest concurrency, 8"),
        ("concurrency: 4\nlatency_budget: 9", "concurrency has no effect"),
        ("run_config_search_disable: true\nrun_config_search_max_instance_count: 2", "instance_count has no effect"),
    ],
)
def test_what_has_no_effect_gets_a_note(read, text, said):
    assert any(said in note for note in read(f"profile_models: a\n{text}")[1])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("profile_model: a", "unknown key 'profile_model'"),
        ("profile_models: {a: {paramters: {}}}", "unknown key 'paramters'"),
        ("profile_models: {a: {model_config_parameters: {max_batch: 4}}}", "'max_batch', which is no field"),
        ("perf_analyzer_flags: {shapes: x}", "unknown key 'shapes'"),
        ("perf_analyzer_flags: {shared-memory: system}", "shared-memory is not supported"),
        ("constraints: {perf_latency_avg: {max: 5}}", "perf_latency_avg: max is not supported"),
        ("objectives: [perf_latency_p99]", "without a load"),
        ("batch_sizes: [1.5]", "batch_sizes is 1.5"),
        ("request_rate: {start: 5}", "stop is None"),
        ("run_config_search_mode: fast", "is 'fast'"),
        ("plots: [", "not valid YAML"),
    ],
)
def test_what_is_unknown_or_unsupported_is_refused(read, text, said):
    with pytest.raises(RepotoolError, match=f"search.yaml: .*{said}"):
        read(f"profile_models: a\n{text}")


def swept(tmp_path, text, status):
    (tmp_path / "search.yaml").write_text(f"model_repository: models\n{text}")
    run = run_repotool("analyze", "-f", "search.yaml", "--out", "out", cwd=tmp_path, timeout=600)
    assert run.returncode == status, run.stdout + run.stderr
    return run, json.loads((tmp_path / "out" / "result.json").read_text())


def test_an_analysis_that_cannot_run_does_not_stop_the_next(tmp_path):
    write_sleepy(tmp_path / "models")
    (tmp_path / "search.yaml").write_text("model_repository: models\nprofile_models: absent, missing")
    run = run_repotool("analyze", "-f", "search.yaml", cwd=tmp_path)
    assert (run.returncode, run.stderr.count("error:")) == (2, 2)
    assert "Analysis 2 of 2: missing" in run.stderr


@pytest.mark.integration
def test_just_the_listed_configs_are_measured_and_a_minimum_can_fail(tmp_path):
    write_sleepy(tmp_path / "models")
    text = """
min_throughput: 5000
concurrency: 6
profile_models:
  sleepy: {model_config_parameters: {max_batch_size: 4, instance_group: [{kind: KIND_CPU, count: [1, 2]}]}}
"""
    run, result = swept(tmp_path, text, status=1)
    settings = [point["settings"]["sleepy"] for point in result["sweep"]["points"]]
    assert sorted((each["instances"], each["max_batch_size"], each["batching"]) for each in settings) == [
        (1, 4, False),
        (2, 4, False),
    ]
    assert (result["best"]["settings"]["sleepy"]["instances"], result["best"]["run"]["concurrency"]) == (2, 6)
    assert "under the file's minimum of 5000" in run.stdout


@pytest.mark.integration
def test_an_ensembles_members_take_their_own_values_within_a_limit(tmp_path):
    for name, batch_ms in (("light", 1), ("heavy", 20)):
        write_sleepy(tmp_path / "models", name, batch_ms)
    write_chain(tmp_path / "models", "chain", "light", "heavy")
    text = """
profile_models: chain
latency_budget: 500
request_rate: 100
ensemble_composing_models:
  heavy: {model_config_parameters: {dynamic_batching: {max_queue_delay_microseconds: [0, 900]}}}
"""
    points = [point["settings"] for point in swept(tmp_path, text, status=0)[1]["sweep"]["points"]]
    assert sorted((each["heavy"]["delay_us"], each["heavy"]["batching"]) for each in points) == [(0, True), (900, True)]
    assert not any(each["light"]["batching"] for each in points)
