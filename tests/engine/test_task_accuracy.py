"""Agreement, rank agreement, neighbours and accuracy, on outputs whose right figures are known."""

import json

import numpy as np
import pytest

from repotool.precision import Precision
from repotool.quantize.measures import Verdict
from repotool.quantize.options import DEFAULT_THRESHOLDS
from repotool.quantize.samples import StoredSample
from repotool.quantize.task_accuracy import TaskOutputs
from tests.support.cli import run_repotool
from tests.support.encoders import LABELS, sentences, tokens, write_encoder, write_pipeline


def measure(expected, actual, is_classifier=True, labels=None, queries=None):
    blank = [None] * len(expected)
    facts = zip(blank if labels is None else map(str, labels), queries or blank, strict=True)
    outputs = TaskOutputs("y", is_classifier)
    outputs.add(np.float32(expected), np.float32(actual), [StoredSample({}, *each) for each in facts], None)
    return outputs.result(DEFAULT_THRESHOLDS[Precision.INT8])


def classes(count, changed):
    expected = np.tile([1, 0], (count, 1))
    return expected, np.concatenate([1 - expected[:changed], expected[changed:]])


@pytest.mark.parametrize(
    ("count", "changed", "verdict"),
    [(19, 0, "inconclusive"), (40, 0, "passed"), (100, 7, "inconclusive"), (1000, 70, "passed"), (100, 20, "failed")],
)
def test_the_interval_decides(count, changed, verdict):
    result = measure(*classes(count, changed))
    assert (result.agreement.value, result.verdict) == (pytest.approx(1 - changed / count), verdict)


def test_the_interval_is_wilsons():
    assert measure(*classes(100, 10)).agreement.interval == pytest.approx((0.8256, 0.9448), abs=1e-4)


def test_a_loss_of_accuracy_fails_where_agreement_alone_would_pass():
    result = measure(*classes(1000, 60), labels=[0] * 1000)
    assert (result.accuracy.original, result.accuracy.value) == (1, pytest.approx(-0.06))
    assert result.verdict is Verdict.FAILED
    assert measure(*classes(1000, 60), labels=[1] * 1000).verdict is Verdict.PASSED


def test_the_interval_of_a_change_holds_the_truth():
    chance, held = np.random.default_rng(0), 0
    for _ in range(600):
        before, after = np.eye(2)[chance.choice([[0, 0], [1, 1], [0, 1], [1, 0]], 100, p=[0.8, 0.1, 0.07, 0.03]).T]
        low, high = measure(before, after, labels=[0] * 100).accuracy.interval
        held += low <= -0.04 <= high
    assert held / 600 > 0.93


def test_unlabelled_samples_are_passed_over():
    assert measure(*classes(50, 0), labels=[0, -1] * 25).accuracy.samples == 25


def test_a_model_that_gives_its_class_is_measured_too():
    outputs, samples = TaskOutputs("y", is_classifier=False), [StoredSample({})] * 40
    outputs.add(np.arange(40), np.arange(40) % 30, samples, None)
    assert outputs.result(DEFAULT_THRESHOLDS[Precision.INT8]).agreement.value == 0.75


@pytest.mark.parametrize("labels", [["spam"] * 50, [1, 2] * 25])
def test_labels_that_name_no_class_are_said_to_be_unused(labels):
    result = measure(*classes(50, 0), labels=labels)
    assert result.accuracy is None
    assert "not used" in result.note


def test_ranks_count_within_a_query():
    queries = [bytes([number // 4]) for number in range(200)]
    within, of_query = np.tile([0, 1, 2, 3], 50), np.repeat(np.arange(50) * 10, 4)
    expected = (of_query + within)[:, None]
    assert measure(expected, (within - of_query)[:, None], queries=queries).agreement.value == 1
    turned = measure(expected, (of_query - within)[:, None], labels=within == 3, queries=queries)
    assert (turned.agreement.name, turned.agreement.value, turned.accuracy.value) == ("rank agreement", 0, -1)


def test_neighbours_see_what_a_cosine_hides():
    chance = np.random.default_rng(0)
    expected, other = 100 + chance.normal(size=(2, 200, 16))
    assert measure(expected, expected[:, ::-1], is_classifier=False).agreement.value == 1
    result = measure(expected, other, is_classifier=False)
    assert (result.agreement.name, result.verdict) == ("neighbour overlap", Verdict.FAILED)


def test_quantize_takes_raw_text_through_the_pipeline(tmp_path):
    write_pipeline(tmp_path / "models", tmp_path, "logits")
    model, data, out = tmp_path / "models/text_model/1/model.onnx", tmp_path / "texts.csv", tmp_path / "fp8.onnx"

    def quantize(count):
        data.write_text("text,label\n" + "".join(f"{text},{LABELS[len(text) % 3]}\n" for text in sentences(count)))
        return run_repotool("quantize", model, "--int8", "--calibration", data, "-o", out, "--format=json")

    few = quantize(48)
    assert (few.returncode, out.exists()) == (3, False)
    assert "20 held-out samples are too few" in json.loads(few.stdout)["inconclusive"]
    task = json.loads(quantize(400).stdout)["task"]
    assert (task["verdict"], task["agreement"]["samples"], task["accuracy"]["samples"]) == ("passed", 160, 160)
    added = run_repotool("init", out, "--repo", tmp_path / "models", "--name", "text_model", "--new-version")
    assert added.returncode == 0, added.stderr


def test_few_tensors_still_pass_but_are_called_inconclusive(tmp_path):
    lines = (json.dumps({name: array[0].tolist() for name, array in tokens(text).items()}) for text in sentences(30))
    (tmp_path / "ids.jsonl").write_text("\n".join(lines))
    model = write_encoder(tmp_path / "model.onnx")
    process = run_repotool("quantize", model, "--int8", "--calibration", "ids.jsonl", cwd=tmp_path)
    assert process.returncode == 0
    assert "INCONCLUSIVE: 12 held-out samples are too few" in process.stdout
    assert "The gate passed" not in process.stdout
