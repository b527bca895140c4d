"""`analyze` and `golden` on language models."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from optuna.storages import InMemoryStorage

from analyzer.apply import apply_best
from analyzer.candidate import EngineLimits, Setting
from analyzer.question import Question
from analyzer.result import ConfigChange, unified_diff
from analyzer.tuning.budget import Budget
from analyzer.tuning.context import SearchOptions
from analyzer.tuning.engine import EngineSpace, LimitChoices, find_engine
from analyzer.tuning.search import run_search
from analyzer.tuning.study import Study
from analyzer.tuning.trials import Observer, Trials
from repotool.errors import RepotoolError
from repotool.llm.engine_file import read_engine_file
from repotool.validate import load_model
from tests.support.cli import run_repotool
from tests.support.generating import Direct, streamed_text
from tests.support.language_models import TINY, build_model, write_vllm_model
from tests.support.server import running_server
from tests.support.simulated_server import OBJECTIVES, SimulatedServer

SAMPLE = Path(__file__).parents[2] / "sample_repos/chat"
SLO = ["--slo-ttft-p95", "3s", "--slo-itl-p95", "1s"]


def test_new_limits_leave_the_rest_of_the_file_as_it_is(tmp_path):
    path = tmp_path / "model.yaml"
    path.write_text("# Ours.\nmax_batch_size: 4  # Why.\ntriton_config:\n  max_batch_size: 0\n")
    assert read_engine_file(path).with_counts({"max_batch_size": 16, "max_num_tokens": 512}) == (
        "# Ours.\nmax_batch_size: 16  # Why.\ntriton_config:\n  max_batch_size: 0\nmax_num_tokens: 512\n"
    )


@pytest.mark.parametrize(("flags", "words"), [([], "--slo-ttft-p95"), ([*SLO, "--instances", "2"], "by itself")])
def test_questions_without_an_answer_are_refused(tmp_path, flags, words):
    write_vllm_model(tmp_path / "r", model="org/name")
    process = run_repotool("analyze", tmp_path / "r", "--out", tmp_path / "out", *flags)
    assert process.returncode == 2
    assert words in process.stderr


def test_applying_writes_the_engines_file_unless_it_was_edited_meanwhile(tmp_path):
    model = load_model(write_vllm_model(tmp_path, model="org/name", max_num_seqs=2))
    file = find_engine([model]).file
    text = file.with_counts({"max_num_seqs": 8})
    change = ConfigChange(model.text, unified_diff(file.text, text, "chat/1/model.json"), {"1/model.json": text})
    best = SimpleNamespace(configs={"chat": change}, settings={})
    assert apply_best(best, [model]) == [file.path]
    assert json.loads(file.path.read_text()) == {"model": "org/name", "max_num_seqs": 8}
    file.path.write_text('{"model": "org/other"}')
    with pytest.raises(RepotoolError, match="edited"):
        apply_best(best, [model])


class SimulatedEngine(SimulatedServer):
    """Runs `max_sequences` requests in a step, and can't start with more than `most`."""

    most = 32

    def serve(self, candidate):
        self.now += 5
        if candidate.limits.max_sequences > self.most:
            raise RepotoolError("out of memory")
        self.setting = Setting(1, None, candidate.limits.max_sequences, True)


def search_limits(server, choices, cap=None):
    space, budget = EngineSpace(EngineLimits(2, 512), choices), Budget(600, 0, clock=lambda: server.now)
    trials = Trials(server, space, Study(InMemoryStorage(), "test"), budget, Observer(), cap)
    return run_search(Question({"m": 1.0}, OBJECTIVES, None, cap), SearchOptions(), trials, None)


@pytest.mark.parametrize(("per_sequence", "winner"), [(0.5, 32), (20, 2)])
def test_other_limits_win_only_by_a_gain_and_a_failed_restart_loses_nothing(per_sequence, winner):
    server = SimulatedEngine(lambda n: 0, lambda n: 20 - per_sequence + per_sequence * n)
    outcome = search_limits(server, LimitChoices([2, 8, 32, 64], [512]))
    assert (outcome.winner.candidate.limits.max_sequences, outcome.winner.confirmed) == (winner, True)
    assert [trial.limits.max_sequences for trial in outcome.search.trials if trial.failure] == [64]
    assert 0.75 < outcome.winner.run.rate / server.limit(Setting(1, None, winner, True)) < 1


def test_a_limit_that_requests_reach_is_raised_without_being_asked():
    outcome = search_limits(SimulatedEngine(lambda n: 0, lambda n: 20 + n / 2), LimitChoices())
    assert outcome.winner.candidate.limits.max_sequences == 32


def test_an_engine_whose_memory_is_unknown_does_not_pass_a_cap():
    assert search_limits(SimulatedEngine(lambda n: 0, lambda n: 20), LimitChoices(), cap=1000).winner is None


@pytest.mark.integration
def test_an_analysis_restarts_the_engine_and_writes_the_usual_folder(tmp_path, tiny):
    model, out = write_vllm_model(tmp_path / "r", model=tiny, max_num_seqs=1), tmp_path / "out"
    asked = ["--prompt-tokens=8", "--output-tokens=8", "--max-sequences=32", "--max-batched-tokens=256"]
    process = run_repotool("analyze", model, *SLO, *asked, "--budget=150s", "--out", out, "--apply", "--device=cpu")
    result = json.loads((out / "result.json").read_text())
    assert [trial["limits"]["max_sequences"] for trial in result["trials"]] == [1, 32], process.stdout
    assert (out / "server.log").read_text().count("runs on the continuous batching") >= 2
    assert (result["best"]["max_rate_rps"] > 0, result["best"]["gpu_memory_mib"]) == (True, None)
    best = result["best"]["limits"]["max_sequences"]
    assert json.loads((out / "best/model.json").read_text())["max_num_seqs"] == best
    applied = json.loads((model / "1/model.json").read_text())["max_num_seqs"]
    assert applied == best == 32
    assert "First token p95" in (out / "report.html").read_text()
    assert "ttft_p95_ms" in run_repotool("report", out, "--format=csv").stdout
    assert f"at most {best} sequences" in run_repotool("compare", out, out).stdout


@pytest.mark.integration
def test_goldens_hold_greedy_text_and_notice_other_weights(tmp_path, tiny):
    weights = shutil.copytree(tiny, tmp_path / "weights")
    model = write_vllm_model(tmp_path / "r", model=weights)
    assert run_repotool("golden", "record", model).returncode == 0
    assert json.loads((model / "golden.json").read_text())["compare"] == {"text_output": {"text": True}}
    assert run_repotool("golden", "check", model, "--protocol=grpc").returncode == 0
    build_model(**TINY, initializer_range=0.1).save_pretrained(weights)
    assert run_repotool("golden", "check", model).returncode == 1


@pytest.mark.integration
def test_the_sample():
    prompt, direct = "The capital of France is", Direct("HuggingFaceTB/SmolLM2-135M-Instruct")
    with running_server(SAMPLE, "--device=cpu") as server:
        assert streamed_text(server, "smollm2", prompt, max_tokens=24, temperature=0) == direct.greedy(prompt, 24)
        assert run_repotool("golden", "check", SAMPLE, "--target", server.http).returncode == 0
