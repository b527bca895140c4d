"""What TensorRT-RTX makes of the quantizer's Q/DQ. Its inspector needs a driver, but a build logs the same list."""

import re

import pytest

from tests.support import engine_models as models

trt = pytest.importorskip("tensorrt_rtx")


def kernels_of(path):
    """For each: its kind, its ONNX nodes, and the types that it reads."""
    lines = []

    class Logger(trt.ILogger):
        def log(self, severity, message):
            lines.extend(message.split("\n"))

    builder = trt.Builder(logger := Logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(str(path))
    network.get_input(0).shape = [4, *tuple(network.get_input(0).shape)[1:]]
    config = builder.create_builder_config()
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    assert builder.build_serialized_network(network, config)
    found = (re.match(r"Name: .*LayerType: (\w+), Inputs: (.*), Constants: .*Metadata: (.*)", line) for line in lines)
    return [
        (kind, re.findall(r"ONNX Layer: ([^]]+)", nodes), re.findall(r"Datatype: (\w+)", inputs))
        for kind, inputs, nodes in (each.groups() for each in found if each)
    ]


@pytest.mark.parametrize(("flag", "inner", "outer"), [("--fp8", "FP8", "Half"), ("--int8", "Int8", "Int8")])
def test_convolutions_and_the_skip_read_eight_bits(quantize, tmp_path, flag, inner, outer):
    quantize(*models.residual(tmp_path).arguments, flag, "--fp16")
    kernels = kernels_of(tmp_path / "out.onnx")
    convolutions = {nodes[0]: types for kind, nodes, types in kernels if kind == "correlation"}
    assert convolutions == {"stem": [outer], "first": [inner], "second": [inner], "features": [outer]}
    [(nodes, types)] = [(nodes, types) for _, nodes, types in kernels if "sum" in nodes]
    assert inner in types
    assert {"first/input_dequantized/DequantizeLinear", "block"} <= set(nodes)
