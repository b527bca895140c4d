"""Peak memory and time of the commands on a 2 GB ONNX file, beside `onnx.load`.

    python -m benchmarks.large_onnx [--skip-onnx-load]

The weights are inside the file, which is as large as protobuf allows. It needs 4 GB of free disk.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from onnx import TensorProto, helper

from repotool.formats.onnx import GraphField, ModelField
from repotool.formats.protobuf_wire import encode_field, encode_field_header

LAYERS = 125
WIDTH = 2000  # 125 layers of 2000 x 2000 floats are 2.0 GB.
TARGET_MB = 200


def write_model(path: Path) -> None:
    """One weight at a time, so that the benchmark itself needs little memory."""
    nodes = [helper.make_node("MatMul", [f"t{layer}", f"w{layer}"], [f"t{layer + 1}"]) for layer in range(LAYERS)]
    # The output's width is left vague, which sends the reader down its costlier path, through shape inference.
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])]
        for name, width in (("t0", WIDTH), (f"t{LAYERS}", "vague"))
    ]
    graph = helper.make_graph(nodes, "large", *ends)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    model.ClearField("graph")
    values = os.urandom(4 * WIDTH * WIDTH)

    def initializer(layer: int) -> bytes:
        tensor = TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=[WIDTH, WIDTH], raw_data=values)
        return encode_field(GraphField.INITIALIZER, tensor.SerializeToString())

    size = graph.ByteSize() + sum(len(initializer(layer)) for layer in range(LAYERS))
    with path.open("wb") as file:
        file.write(model.SerializeToString() + encode_field_header(ModelField.GRAPH, size) + graph.SerializeToString())
        file.writelines(map(initializer, range(LAYERS)))


def measure(*arguments: str | Path) -> tuple[float, float]:
    """The peak resident megabytes and the seconds of a Python process."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip-onnx-load", action="store_true", help="the baseline needs about 4 GB of memory")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model, repository = Path(scratch, "large.onnx"), Path(scratch, "repository")
        # A child inherits its parent's peak, so the parent must stay small.
        measure("-c", f"import pathlib, {__spec__.name} as here; here.write_model(pathlib.Path({str(model)!r}))")
        print(f"{model.name}: {model.stat().st_size / 1e9:.2f} GB; the target is under {TARGET_MB} MB")
        commands = {
            "inspect": ("-m", "repotool", "inspect", model),
            "init": ("-m", "repotool", "init", model, "--repo", repository),
            "validate": ("-m", "repotool", "validate", "--strict", repository),
        }
        if not options.skip_onnx_load:
            commands["onnx.load"] = ("-c", "import onnx, sys; onnx.load(sys.argv[1])", model)
        for label, arguments in commands.items():
            megabytes, seconds = measure(*arguments)
            print(f"{label:10} {megabytes:7.0f} MB {seconds:6.2f} s")


if __name__ == "__main__":
    main()
