import numpy as np
import pytest

from repotool.errors import RepotoolError
from repotool.output.progress import Progress
from repotool.precision import Precision
from repotool.quantize.options import DEFAULT_THRESHOLDS, QuantizeOptions, Thresholds
from repotool.quantize.output_errors import OutputErrors
from repotool.quantize.samples import collect_samples
from repotool.quantize.source import open_source
from tests.support import engine_models as models


def test_a_ruined_model_is_refused_and_nothing_is_written(quantize, tmp_path):
    result = quantize(*models.chain(tmp_path, fragile=range(4)).arguments, "--fp8", expect=1)
    assert (result["passed"], result["file"]) == (False, None)
    assert "cosine" in result["faults"][0]
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize("precision", ["--fp8", "--int8", "--int4"])
def test_only_the_sensitive_layers_are_left_in_float(quantize, tmp_path, precision):
    case = models.chain(tmp_path, layers=9, fragile=[2, 6])
    result = quantize(*case.arguments, precision)
    left = {layer["name"]: layer["reason"] for layer in result["float_layers"]}
    assert left == {"layer2": "sensitive", "layer6": "sensitive"}
    assert result["quantized_weight_share"] == pytest.approx(7 / 9)


def test_a_high_cosine_does_not_excuse_changed_answers(quantize, tmp_path):
    case = models.fickle_classifier(tmp_path)
    result = quantize(*case.arguments, "--fp8", expect=1)
    assert result["outputs"]["logits"]["cosine"] > 0.99999
    assert "top-1 agreement" in result["faults"][0]
    assert quantize(*case.arguments, "--fp8", "--min-top1", 0)["passed"]


def test_an_integer_output_must_keep_its_values(quantize, tmp_path):
    generator = np.random.default_rng(0)
    weights = {"w": 1 + models.matrix(generator, models.WIDTH, 10) / 50}
    graph = "(float[n, 64] x) => (int64[n] label) { y = MatMul(x, w) label = ArgMax<axis = 1, keepdims = 0>(y) }"
    case = models.write_case(tmp_path, "labels", graph, weights, models.features())
    result = quantize(*case.arguments, "--fp8", expect=1)
    assert result["outputs"]["label"]["cosine"] is None
    assert "changes" in result["faults"][0]


def test_an_embedding_is_no_classifier_unless_named_as_one(quantize, tmp_path):
    case = models.chain(tmp_path)
    assert quantize(*case.arguments, "--int8")["outputs"]["embedding"]["decided_answers"] is None
    assert quantize(*case.arguments, "--int8", "--classifier", "embedding")["outputs"]["embedding"]["decided_answers"]


def test_the_largest_error_can_be_gated_and_layers_excluded(quantize, tmp_path):
    case = models.chain(tmp_path)
    assert "off by" in quantize(*case.arguments, "--fp8", "--max-error", 0.001, expect=1)["faults"][0]
    left = quantize(*case.arguments, "--fp8", "--exclude", "*[03]")["float_layers"]
    assert [(layer["name"], layer["reason"]) for layer in left] == [("layer0", "excluded"), ("layer3", "excluded")]


def test_no_sample_is_in_two_sets_even_if_the_file_repeats_it(tmp_path):
    case = models.chain(tmp_path)
    np.savez(case.data, x=np.tile(models.features(90)["x"], (3, 1)))
    options = QuantizeOptions(Precision.FP8, DEFAULT_THRESHOLDS[Precision.FP8], calibration=case.data, max_samples=60)
    sets = collect_samples(open_source(case.model), options, tmp_path, Progress()).deal(counts_answers=True)
    rows = [[row.tobytes() for batch in part for row in batch.load()["x"]] for part in vars(sets).values()]
    assert list(map(len, rows)) == [18, 18, 24]
    assert len({row for part in rows for row in part}) == 60


def test_data_is_required_and_synthetic_data_is_marked(quantize, repotool, tmp_path):
    case = models.encoder(tmp_path)
    assert "--calibration samples.npz" in repotool("quantize", case.model, "--fp8", expect=2).stderr
    assert quantize(case.model, "--fp8", "--synthetic", "--shape", "input_ids:8")["synthetic_data"]
    assert not quantize(*case.arguments, "--fp8")["synthetic_data"]
    assert "SYNTHETIC" in repotool("quantize", case.model, "--fp16", "-o", tmp_path / "half.onnx").stdout


def with_nan(x):
    x[17, 3] = np.nan
    return {"x": x}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: {"xs": x}, "no data for input 'x'; found 'xs'"),
        (lambda x: {"x": x[:, :60]}, "has shape [60], but the model takes [64]"),
        (lambda x: {"x": x.astype(np.uint8)}, "has type uint8, but the model takes float32"),
        (lambda x: {"x": x.astype(str)}, "but its type is FP32"),
        (with_nan, "sample 17: input 'x' holds NaN, at [3]"),
        (lambda x: {"x": x[:5]}, "too few samples: 5. At least 16"),
        (lambda x: {"x": x[:2].repeat(50, axis=0)}, "too few samples: 2 (100 with repeats)"),
    ],
)
def test_bad_calibration_data_gets_a_clear_message(repotool, tmp_path, spoil, message):
    case = models.chain(tmp_path)
    np.savez(case.data, **spoil(case.samples()["x"]))
    error = repotool("quantize", *case.arguments, "--fp8", "-o", tmp_path / "out.onnx", expect=2).stderr
    assert message in error
    assert str(case.data) in error


def test_ids_from_another_tokenizer_are_named(repotool, tmp_path):
    case = models.encoder(tmp_path)
    samples = case.samples()
    samples["input_ids"][3, 0] = 30000
    np.savez(case.data, **samples)
    error = repotool("quantize", *case.arguments, "--fp8", "-o", tmp_path / "out.onnx", expect=2).stderr
    assert "sample 3: input 'input_ids' holds 30000, but indexes a table of 100 rows" in error


def test_inputs_that_disagree_in_length_are_named(repotool, tmp_path):
    case = models.encoder(tmp_path)
    np.savez(case.data, input_ids=models.tokens()["input_ids"], attention_mask=np.ones((96, 7), int))
    error = repotool("quantize", *case.arguments, "--fp8", "-o", tmp_path / "out.onnx", expect=2).stderr
    assert f"can't run a sample of {case.data} (input_ids [1, 12], attention_mask [1, 7])" in error


def test_masked_scores_neither_hide_errors_nor_win():
    output = OutputErrors("logits", is_classifier=True)
    output.add(np.array([[-1.0, -2, -np.inf, -3e38]]), np.array([[-2.0, -1, -np.inf, -1e4]]), 1, None)
    result = output.result()
    assert (result.cosine, result.largest_error, result.top1.changed) == (pytest.approx(0.8), 1, 1)


def test_a_lost_infinity_is_a_fault():
    output = OutputErrors("y", is_classifier=False)
    output.add(np.array([[np.inf, 1]]), np.array([[5.0, 1]]), 1, None)
    assert output.result().faults(DEFAULT_THRESHOLDS[Precision.FP8])


def test_huge_negative_results_are_no_masks():
    output = OutputErrors("energy", is_classifier=False)
    output.add(np.array([[-1.788e10, -2.31e10]]), np.array([[-1.788e5, -2.31e5]]), 1, None)
    assert "relative error" in output.result().faults(DEFAULT_THRESHOLDS[Precision.FP16])[0]


@pytest.mark.parametrize("values", [np.zeros((1, 0)), np.full((1, 4), -1e9)])
def test_an_output_with_nothing_to_compare_is_no_pass(values):
    output = OutputErrors("y", is_classifier=False)
    output.add(values, values, 1, None)
    assert "was not compared" in output.result().faults(DEFAULT_THRESHOLDS[Precision.FP16])[0]


@pytest.mark.parametrize("limits", [(np.nan, 0.9), (0.9, np.nan), (0.9, 0.9, np.nan), (0.9, 0.9, np.inf), (0, 0)])
def test_thresholds_that_nothing_can_fail_are_refused(limits):
    with pytest.raises(RepotoolError, match="--m"):
        Thresholds(*limits)
