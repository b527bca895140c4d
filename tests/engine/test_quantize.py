import json
import warnings

import numpy as np
import onnx
import pytest

from repotool.graphs import files as graph_files
from repotool.tensors.compare import cosines
from tests.support import engine_models as models
from tests.support.engine_models import WIDTH, operators, run_onnx

STORED_AS = {"fp8": onnx.TensorProto.FLOAT8E4M3FN, "int8": onnx.TensorProto.INT8, "int4": onnx.TensorProto.INT4}


def mean_cosine(original, other, inputs):
    return cosines(run_onnx(original, inputs), run_onnx(other, inputs)).mean()


def stored_types(path):
    return [tensor.data_type for tensor in onnx.load(path).graph.initializer if len(tensor.dims) > 1]


@pytest.mark.parametrize(
    ("flags", "least"),
    [("--fp8", 0.998), ("--int8", 0.9995), ("--int4", 0.98), ("--fp16", 0.99999), ("--fp8 --fp16", 0.998)],
)
def test_an_old_transformer_stays_accurate_on_samples_it_never_saw(quantize, tmp_path, flags, least):
    case = models.encoder(tmp_path)
    before = case.model.read_bytes()
    result = quantize(*case.arguments, *flags.split())
    onnx.checker.check_model(result["file"], full_check=True)
    assert result["quantized_weight_share"] == 1
    assert result["result_bytes"] < result["source_bytes"]
    assert mean_cosine(case.model, result["file"], models.tokens(length=20, seed=7)) > least
    old, new = onnx.load(case.model).graph, onnx.load(result["file"]).graph
    assert (list(new.input), list(new.output)) == (list(old.input), list(old.output))
    assert case.model.read_bytes() == before
    if stored := STORED_AS.get(result["precision"]):
        assert stored_types(result["file"]).count(stored) == 4
        # Query, key and value share one.
        assert operators(result["file"]).count("QuantizeLinear") == (0 if flags == "--int4" else 2)


@pytest.mark.parametrize("precision", ["--fp8", "--int8"])
@pytest.mark.parametrize("method", ["max", "percentile", "mse"])
def test_strided_grouped_and_dilated_convolutions(quantize, tmp_path, precision, method):
    case = models.convolutional(tmp_path)
    result = quantize(*case.arguments, precision, "--method", method)
    left = ["c0", "c1"] if precision == "--fp8" else []  # The stem, and the depthwise one.
    assert (result["method"], [each["name"] for each in result["float_layers"]]) == (method, left)
    assert operators(result["file"]).count("QuantizeLinear") == 5 - len(left)
    assert mean_cosine(case.model, result["file"], case.samples()) > 0.999


def test_methods_differ_in_how_they_treat_an_outlier(quantize, tmp_path):
    case = models.convolutional(tmp_path)
    images = case.samples()["image"]
    images[:, 0, 5, 5] = 60
    np.savez(case.data, image=images)

    def input_range(*flags):
        path = quantize(*case.arguments, "--int8", "--min-cosine", 0, "--method", *flags)["file"]
        scale = next(each for each in onnx.load(path).graph.initializer if each.name == "c0/input_scale")
        return 127 * onnx.numpy_helper.to_array(scale)

    assert input_range("max") == pytest.approx(60)
    assert input_range("percentile", "--percentile", 99) < 4


def test_int4_says_why_it_leaves_convolutions(quantize, repotool, tmp_path):
    error = repotool("quantize", *models.convolutional(tmp_path).arguments, "--int4", "-o", tmp_path / "o", expect=2)
    assert "no INT4 convolution" in error.stderr
    assert "don't divide into blocks of 64" in error.stderr


@pytest.mark.parametrize("precision", ["--fp16", "--bf16"])
def test_half_precision_keeps_masks_finite_and_norms_in_fp32(quantize, tmp_path, precision):
    result = quantize(*models.encoder(tmp_path).arguments, precision)
    model = onnx.shape_inference.infer_shapes(onnx.load(result["file"]), strict_mode=True)
    assert all(np.isfinite(onnx.numpy_helper.to_array(each).astype(float)).all() for each in model.graph.initializer)
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.value_info}
    by_name = {node.name: types.get(node.output[0]) for node in model.graph.node}
    assert {by_name[name] for name in ("squares", "variance", "padded", "deviation")} == {onnx.TensorProto.FLOAT}
    assert by_name["query"] == getattr(onnx.TensorProto, "FLOAT16" if precision == "--fp16" else "BFLOAT16")
    # Each result is rounded as on a GPU, so the error can't be nil.
    assert result["outputs"]["hidden"]["relative_error"] > (1e-4 if precision == "--fp16" else 1e-3)


def overflowing(folder):
    generator = np.random.default_rng(0)
    weights = {f"w{index}": models.matrix(generator, WIDTH, WIDTH) for index in range(3)}
    weights["w1"] *= 1e5
    weights["w2"] /= 1e3
    graph = f"""(float[batch, {WIDTH}] x) => (float[batch, {WIDTH}] embedding) {{
        first = MatMul(x, w0) huge = MatMul(first, w1) kept = Relu(huge) embedding = MatMul(kept, w2) }}"""
    return models.write_case(folder, "overflowing", graph, weights, models.features())


def test_layers_that_overflow_fp16_stay_in_fp32(quantize, tmp_path):
    result = quantize(*overflowing(tmp_path).arguments, "--fp16")
    reasons = {layer["name"]: layer["reason"] for layer in result["float_layers"]}
    assert reasons == dict.fromkeys(["huge", "embedding"], "needs the range of FP32")


def test_the_gate_sees_an_overflow_that_a_cpu_would_hide(quantize, tmp_path, monkeypatch):
    monkeypatch.setattr("repotool.quantize.variants.find_overflows", lambda *_: set())
    result = quantize(*overflowing(tmp_path).arguments, "--fp16", "--min-quantized", 1, expect=1)
    assert "NaN or infinite" in result["faults"][0]


def test_a_model_that_is_already_fp16_keeps_its_types(quantize, tmp_path):
    weight = models.matrix(np.random.default_rng(0), WIDTH, WIDTH).astype(np.float16)
    graph = f"(float16[n, {WIDTH}] x) => (float16[n, {WIDTH}] embedding) {{ y = MatMul(x, w) embedding = Relu(y) }}"
    samples = {"x": models.features()["x"].astype(np.float16)}
    case = models.write_case(tmp_path, "half", graph, {"w": weight}, samples)
    result = quantize(*case.arguments, "--int8")
    assert result["base_precision"] == "fp16"
    assert run_onnx(result["file"], samples).dtype == np.float16
    assert mean_cosine(case.model, result["file"], samples) > 0.999


def test_a_fixed_batch_takes_rows_in_groups(quantize, tmp_path):
    result = quantize(*models.chain(tmp_path, batch=4).arguments, "--int8")
    assert sum(result["samples"].values()) == 50


def test_samples_may_differ_in_length(quantize, tmp_path):
    case, rows = models.encoder(tmp_path), models.tokens()
    lengths = rows["attention_mask"].sum(axis=1)
    lines = (json.dumps({name: rows[name][at, :size].tolist() for name in rows}) for at, size in enumerate(lengths))
    (tmp_path / "ragged.jsonl").write_text("\n".join(lines))
    result = quantize(case.model, "--calibration", tmp_path / "ragged.jsonl", "--fp8")
    assert sum(result["samples"].values()) == 96


def test_layers_that_cannot_be_quantized_count_against_the_share(quantize, tmp_path):
    generator = np.random.default_rng(0)
    weights = {name: models.matrix(generator, WIDTH, WIDTH) for name in ("w0", "w1")} | {"flag": np.array(True)}
    graph = f"""(float[n, {WIDTH}] x) => (float[n, {WIDTH}] embedding) {{
        turned = Transpose(w0) y = MatMul(x, turned)
        embedding = If(flag) <then_branch = a () => (float[n, {WIDTH}] p) {{ p = MatMul(y, w1) }},
                              else_branch = b () => (float[n, {WIDTH}] q) {{ q = Identity(y) }}> }}"""
    case = models.write_case(tmp_path, "branching", graph, weights, models.features())
    result = quantize(*case.arguments, "--int8", "--fp16")
    assert result["quantized_weight_share"] == 0.5
    assert result["float_layers"][0]["reason"] == "inside a branch or a loop"
    assert mean_cosine(case.model, result["file"], case.samples()) > 0.999


def test_external_weights_are_read_and_a_large_result_gets_its_own(quantize, tmp_path, monkeypatch):
    case = models.encoder(tmp_path)
    expected = run_onnx(case.model, case.samples())
    onnx.save(onnx.load(case.model), case.model, save_as_external_data=True, location="weights", size_threshold=0)
    monkeypatch.setattr(graph_files, "LARGEST_SINGLE_FILE", 1000)
    result = quantize(*case.arguments, "--fp8")
    assert (tmp_path / "out.onnx.data").stat().st_size > 4 * WIDTH * WIDTH
    assert cosines(expected, run_onnx(result["file"], case.samples())).mean() > 0.998
    onnx.checker.check_model(result["file"], full_check=True)


@pytest.mark.parametrize("dynamo", [False, True])
def test_both_of_pytorchs_exporters(quantize, tmp_path, dynamo):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = torch.nn.MultiheadAttention(WIDTH, 4, batch_first=True)
            self.widen, self.narrow = torch.nn.Linear(WIDTH, 256), torch.nn.Linear(256, WIDTH)
            self.norm = torch.nn.LayerNorm(WIDTH)

        def forward(self, x):
            x = x + self.attention(x, x, x, need_weights=False)[0]
            return self.norm(x + self.narrow(torch.nn.functional.gelu(self.widen(x))))

    block = Block().eval()
    case = models.Case(tmp_path / "block.onnx", tmp_path / "block.npz")
    samples = {"x": np.random.default_rng(0).normal(size=(48, 6, WIDTH)).astype(np.float32)}
    np.savez(case.data, **samples)
    axes = {"dynamic_shapes": ({0: "batch"},)} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    with warnings.catch_warnings(action="ignore"):
        example = (torch.zeros(2, 6, WIDTH),)
        torch.onnx.export(block, example, case.model, input_names=["x"], dynamo=dynamo, verbose=False, **axes)
    for flags in (["--fp8"], ["--int8", "--fp16"]):
        result = quantize(*case.arguments, *flags)
        assert (result["layers"], result["quantized_weight_share"]) == (4, 1)
        assert mean_cosine(case.model, result["file"], samples) > 0.999


def test_the_output_is_the_same_each_time_and_never_replaces_something_else(repotool, tmp_path):
    case, output = models.chain(tmp_path), tmp_path / "out.onnx"
    assert "100.0% of the layers' weights" in repotool("quantize", *case.arguments, "--fp8", "-o", output).stdout
    first = output.read_bytes()
    repotool("quantize", *case.arguments, "--fp8", "-o", output)
    assert "--force" in repotool("quantize", *case.arguments, "--int8", "-o", output, expect=2).stderr
    assert output.read_bytes() == first
    refusal = repotool("quantize", *case.arguments, "--fp8", "-o", case.model, "--force", expect=2)
    assert "never changed" in refusal.stderr
    again = repotool("quantize", output, "--calibration", case.data, "--fp8", "-o", tmp_path / "twice", expect=2)
    assert "quantized already" in again.stderr


def test_fp8_centres_only_channels_that_are_far_from_zero(quantize, tmp_path):
    """Centring the others would move their many small values to where FP8 is coarse."""
    generator = np.random.default_rng(0)
    weights = {f"w{index}": models.matrix(generator, WIDTH, WIDTH) for index in range(4)} | {"b": np.ones(WIDTH) / 9}
    weights["w0"][0] /= 1000
    graph = f"""(float[n, {WIDTH}] x) => (float[n, {WIDTH}] embedding) {{
        a = MatMul(x, w0) kept = Relu(a) c = Gemm(kept, w1, b) d = MatMul(c, w2) embedding = MatMul(d, w3) }}"""
    samples = models.features()
    samples["x"][:, 0] += 500
    case = models.write_case(tmp_path, "offset", graph, weights, samples)
    result = quantize(*case.arguments, "--fp8")
    shifts = [each for each in onnx.load(result["file"]).graph.initializer if each.name.endswith("_shift")]
    assert [np.flatnonzero(onnx.numpy_helper.to_array(each)).tolist() for each in shifts] == [[0]]
    assert result["float_layers"] == []
    assert mean_cosine(case.model, result["file"], samples) > 0.995
