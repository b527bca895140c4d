import pytest

from repotool.engine.engine_check import batches_within, check_engine
from repotool.errors import RepotoolError
from repotool.formats.signature import ShapeRange
from repotool.gpus import visible_gpus
from repotool.output.progress import Progress
from repotool.precision import Precision
from repotool.quantize.options import DEFAULT_THRESHOLDS, QuantizeOptions
from repotool.quantize.quantizer import open_reference
from repotool.quantize.samples import collect_samples
from repotool.quantize.source import open_source
from repotool.runtimes.onnx import OnnxRuntime
from tests.support import engine_models as models


@pytest.mark.parametrize(("layers", "passes"), [(4, True), (3, False)])
def test_the_check_with_onnx_runtime_standing_in_for_an_engine(tmp_path, layers, passes):
    case, stand_in = models.chain(tmp_path), models.chain(tmp_path, "stand_in", layers=layers)
    source = open_source(case.model)
    options = QuantizeOptions(Precision.FP32, DEFAULT_THRESHOLDS[Precision.FP32], calibration=case.data)
    samples = collect_samples(source, options, tmp_path, Progress())
    reference = open_reference(source, samples, options, tmp_path, Progress())
    profile = {"x": ShapeRange((1, 64), (8, 64), (8, 64))}
    batches = batches_within(profile, reference.held_out)
    check = check_engine(
        OnnxRuntime(stand_in.model), profile, case.model, reference, batches, options.thresholds, samples
    )
    assert (check["passed"], check["samples"], check["timed_batch_size"]) == (passes, 124, 8)
    assert min(check["engine_ms"], check["source_ms"]) > 0
    with pytest.raises(RepotoolError, match="No held-out sample"):
        batches_within({"x": ShapeRange((1, 32), (8, 32), (8, 32))}, reference.held_out)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [models.encoder, models.residual])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "fp8", "int8", "int4"])
def test_a_real_engine_passes_the_gate(repotool, tmp_path, precision, case):
    pytest.importorskip("tensorrt")
    if visible_gpus()[0].compute_capability < {"fp8": 89, "bf16": 80}.get(precision, 0):
        pytest.skip(f"this GPU has no {precision}")
    if (precision, case) == ("int4", models.residual):
        pytest.skip("convolutions have no INT4")
    flags = [f"--{precision}", "--repo", tmp_path / "models", "--format", "json"]
    outcome = repotool("build-engine", *case(tmp_path).arguments, *flags).json
    assert outcome["engine_ran"]
    assert outcome["engine_check"]["passed"]
