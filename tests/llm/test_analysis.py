"""`analyze` and `golden` on language models."""

import json
import shutil
from pathlib import Path

import pytest

from analyzer.llm.limits import sequence_limits, token_limits
from repotool.llm.engine_file import read_engine_file
from tests.support.cli import run_repotool
from tests.support.generating import Direct, streamed_text
from tests.support.language_models import TINY, build_model, write_vllm_model
from tests.support.server import running_server

SAMPLE = Path(__file__).parents[2] / "sample_repos/chat"
SLO = ["--slo-ttft-p95", "2s", "--slo-itl-p95", "1s"]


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


@pytest.mark.integration
def test_an_analysis_lifts_a_limit_that_holds_the_model_back(tmp_path, tiny):
    model, out = write_vllm_model(tmp_path / "r", model=tiny, max_num_seqs=1), tmp_path / "out"
    asked = ["--prompt-tokens=8", "--output-tokens=24", "--max-sequences=32", "--max-batched-tokens=256"]
    process = run_repotool("analyze", model, *SLO, *asked, "--budget=50s", "--out", out, "--apply", "--device=cpu")
    result = json.loads((out / "result.json").read_text())
    assert result["best"]["limits"] == {"max_sequences": 32, "max_batched_tokens": 256}, process.stdout
    assert result["best"]["max_rate_rps"] > 0
    assert result["best"]["gpu_memory_mib"] is None
    assert json.loads((out / "best/model.json").read_text())["max_num_seqs"] == 32
    applied = json.loads((model / "1/model.json").read_text())["max_num_seqs"]
    assert applied == (32 if result["outcome"] == "confirmed" else 1)
    assert "Time to first token" in (out / "report.html").read_text()
    assert "ttft_p95_ms" in run_repotool("report", out, "--format=csv").stdout
    assert "at most 32 sequences" in run_repotool("compare", out, out).stdout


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
