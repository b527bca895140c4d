"""`analyze` and `golden` on language models."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from analyzer.apply import apply_best
from analyzer.llm.engine import find_engine
from analyzer.llm.limits import LimitChoices, sequence_limits, token_limits
from analyzer.llm.sweep import LimitSweep
from analyzer.result import ConfigChange, unified_diff
from analyzer.tuning.budget import Budget
from perf.generator.messages import Records, RunPlan
from perf.measurement import StreamFigures
from perf.slo import Verdict, parse_objectives, verdict
from perf.streams.prompts import Prompts
from perf.summary import summarize
from repotool.errors import RepotoolError
from repotool.llm.engine_file import read_engine_file
from repotool.llm.requests import GenerationRequest
from repotool.validate import load_model
from tests.support.cli import run_repotool
from tests.support.generating import Direct, streamed_text
from tests.support.language_models import TINY, build_model, write_vllm_model
from tests.support.server import running_server

SAMPLE = Path(__file__).parents[2] / "sample_repos/chat"
SLO = ["--slo-ttft-p95", "3s", "--slo-itl-p95", "1s"]


def test_limits_worth_a_restart():
    assert sequence_limits(own=2, in_flight=10) == [8, 32]
    assert sequence_limits(own=None, in_flight=10) == [16]
    assert token_limits(own=None, prompt_tokens=500, fewest=1) == [256, 4096]
    assert token_limits(own=4096, prompt_tokens=500, fewest=4096) == []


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
    best = SimpleNamespace(configs={"chat": change})
    assert apply_best(best, [model]) == [file.path]
    assert json.loads(file.path.read_text()) == {"model": "org/name", "max_num_seqs": 8}
    file.path.write_text('{"model": "org/other"}')
    with pytest.raises(RepotoolError, match="edited"):
        apply_best(best, [model])


class QueueStandIn:
    """Stands in for a meter, with the figures of a queue that carries `capacities[max_sequences]` requests/s."""

    objectives = parse_objectives({"ttft-p95": ["500ms"]}, ["chat"])
    prompts = Prompts([GenerationRequest("one two three", 8)], True, "")

    def __init__(self, capacities, limits):
        self.capacities, self.limits = capacities, limits

    def restart(self, limits):
        if limits.max_sequences not in self.capacities:
            raise RepotoolError("out of memory")
        self.limits = limits

    def measure(self, load):
        capacity = self.capacities[self.limits.max_sequences]
        in_a_wave = 100 + 1e3 * (load.concurrency - 1) / capacity
        milliseconds = 100 / max(0.01, 1 - load.rate / capacity) if load.rate else in_a_wave
        count = max(1, round((load.rate or 0) * load.duration))
        due = np.linspace(0, load.duration, count, endpoint=False)
        nothing = np.zeros(count, int)
        records = Records(due, nothing, due + milliseconds / 1e3, nothing > 0, nothing, Counter(), False, 0)
        plan = RunPlan(load.duration, [1], 0, 1, due if load.rate else None, load.concurrency)
        run = summarize(records, plan, 0, ["chat"], 1)
        return replace(run, stream=StreamFigures(run, run, run, None, None, None, None, None))


@pytest.mark.parametrize(("capacities", "winner"), [({2: 5, 8: 20, 32: 21}, 8), ({2: 20, 8: 21, 32: 5}, 2)])
def test_other_limits_win_only_by_a_clear_gain(tmp_path, capacities, winner):
    engine = find_engine([load_model(write_vllm_model(tmp_path, model="org/name", max_num_seqs=2))])
    meter, choices = QueueStandIn(capacities, engine.own), LimitChoices([8, 16, 32], [512])
    sweep = LimitSweep(meter, engine, meter.restart, choices, Budget(6000), 0, None, print, print)
    trial, run = sweep.run()
    assert trial.limits.max_sequences == meter.limits.max_sequences == winner
    assert [each.failure for each in sweep.trials] == [None, None, "out of memory", None]
    assert verdict(run, meter.objectives) is Verdict.MET
    assert 13 < run.offered_rps < 16  # The limit is reached at 16.


@pytest.mark.integration
def test_an_analysis_restarts_the_engine_and_writes_the_usual_folder(tmp_path, tiny):
    model, out = write_vllm_model(tmp_path / "r", model=tiny, max_num_seqs=1), tmp_path / "out"
    asked = ["--prompt-tokens=8", "--output-tokens=8", "--max-sequences=32", "--max-batched-tokens=256"]
    process = run_repotool("analyze", model, *SLO, *asked, "--budget=40s", "--out", out, "--apply", "--device=cpu")
    result = json.loads((out / "result.json").read_text())
    assert [trial["limits"]["max_sequences"] for trial in result["trials"]] == [1, 32], process.stdout
    assert (out / "server.log").read_text().count("runs on the continuous batching") >= 2
    assert (result["best"]["max_rate_rps"] > 0, result["best"]["gpu_memory_mib"]) == (True, None)
    best = result["best"]["limits"]["max_sequences"]
    assert json.loads((out / "best/model.json").read_text())["max_num_seqs"] == best
    applied = json.loads((model / "1/model.json").read_text())["max_num_seqs"]
    assert applied == (best if result["outcome"] == "confirmed" else 1)
    assert "Time to first token" in (out / "report.html").read_text()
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
