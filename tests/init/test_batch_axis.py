import numpy as np
import pytest
from onnx import TensorProto

from repotool.authoring.drafting import draft_model
from repotool.authoring.hints import Hints
from repotool.config import parse_config
from repotool.errors import RepotoolError
from tests.support.model_files import INT64, node, value, write_dense, write_onnx

WEIGHTS = {
    "flat": np.array([-1, 4]),
    "one_row": np.array([1, 4]),
    "input_gates": np.zeros((1, 8, 4), np.float32),
    "hidden_gates": np.zeros((1, 8, 2), np.float32),
    "five_rows": np.array([5, 4]),
    "square": np.zeros((4, 4), np.float32),
}
X = [value("x", ["n", 4])]
# Each has a variable first axis on every tensor, so Triton would load it with batching and mix up the callers.
NOT_BATCHES = {
    "time first, by name": ([node("Relu", ["x"], ["y"])], [value("x", ["seq_len", 4])], ["seq_len", 4], "seq_len"),
    "batch second": ([node("Relu", ["x"], ["y"])], [value("x", ["t", "batch"])], ["t", "batch"], "not its first"),
    "time first, by the graph": (
        [node("LSTM", ["x", "input_gates", "hidden_gates"], ["y"], hidden_size=2)],
        [value("x", ["a", 1, 4])],
        ["a", 1, 1, 2],
        "LSTM",
    ),
    "softmax over the rows": ([node("Softmax", ["x"], ["y"], axis=0)], X, ["n", 4], "Softmax"),
    "centred on the mean row": (
        [node("ReduceMean", ["x"], ["mean"], axes=[0]), node("Sub", ["x", "mean"], ["y"])],
        X,
        ["n", 4],
        "ReduceMean",
    ),
    "every row against every row": (
        [node("Transpose", ["x"], ["t"]), node("MatMul", ["x", "t"], ["y"])],
        X,
        ["a", "b"],
        "one row for each row",
    ),
    "a length built in": (
        [node("Reshape", ["x", "five_rows"], ["t"]), node("MatMul", ["x", "square"], ["y"])],
        X,
        ["n", 4],
        "built into it",
    ),
    "flattened tokens": ([node("Reshape", ["x", "flat"], ["y"])], [value("x", ["n", "m", 4])], ["k", 4], "one row"),
    "detections": (
        [
            node("ReduceMax", ["x"], ["score"], axes=[1], keepdims=0),
            node("Cast", ["score"], ["keep"], to=TensorProto.BOOL),
            node("Compress", ["x", "keep"], ["y"], axis=0),
        ],
        X,
        ["boxes", 4],
        "depends on the data",
    ),
    "nodes and edges": (
        [node("Gather", ["x", "e"], ["y"])],
        [value("x", ["nodes", 4]), value("e", ["edges"], INT64)],
        ["edges", 4],
        "first ax",
    ),
    "rows looked up by number": (
        [node("Gather", ["x", "e"], ["y"])],
        [value("x", [None, 4]), value("e", [None], INT64)],
        [None, 4],
        "Gather",
    ),
}


def drafted(path, **hints):
    draft = draft_model(path, hints=Hints(**hints))
    return parse_config(draft.config_text), " ".join(draft.notes)


@pytest.mark.parametrize("name", ["batch", "N", "unk__12", "rows", "?", None, -1])
def test_a_batch_axis_under_any_name(tmp_path, name):
    config, notes = drafted(write_dense(tmp_path / "m.onnx", batch=name))
    assert config.max_batch_size > 1 and config.HasField("dynamic_batching") and not notes
    assert (config.input[0].dims, config.output[0].dims) == ([4], [3])


@pytest.mark.parametrize("names", [("unk__1", "unk__2", "unk__3"), ("left", "right", "Addy_dim_0")])
def test_one_axis_under_several_names(tmp_path, names):
    a, b, y = (value(tensor, [axis, 4]) for tensor, axis in zip("aby", names, strict=True))
    config, _ = drafted(write_onnx(tmp_path / "m.onnx", [node("Add", ["a", "b"], ["y"])], [a, b], [y]))
    assert config.max_batch_size > 1


@pytest.mark.parametrize("case", NOT_BATCHES)
def test_a_variable_first_axis_that_is_no_batch(tmp_path, case):
    nodes, inputs, shape, words = NOT_BATCHES[case]
    path = write_onnx(tmp_path / "m.onnx", nodes, inputs, [value("y", shape)], WEIGHTS)
    config, notes = drafted(path)
    assert config.max_batch_size == 0 and not config.HasField("dynamic_batching")
    assert config.input[0].dims[0] == -1 and words in notes
    overruled, notes = drafted(path, max_batch_size=4)
    assert overruled.max_batch_size == 4 and "as you asked" in notes


def test_a_batch_of_one_built_into_the_graph(tmp_path):
    path = write_onnx(
        tmp_path / "m.onnx", [node("Reshape", ["x", "one_row"], ["y"])], X, [value("y", ["n", 4])], WEIGHTS
    )
    assert drafted(path)[0].max_batch_size == 0


def test_a_fixed_first_axis_gets_no_batching_and_advice(tmp_path):
    image = [3, 224, 224]
    path = write_onnx(tmp_path / "m.onnx", [node("Relu", ["x"], ["y"])], [value("x", image)], [value("y", image)])
    config, notes = drafted(path)
    assert (config.max_batch_size, config.input[0].dims) == (0, image)
    assert "export it again" in notes and "dynamic_shapes" in notes
    with pytest.raises(RepotoolError, match=r"can't take --max-batch-size 8.*\[3, 224, 224\]"):
        drafted(path, max_batch_size=8)


def test_an_output_whose_only_axis_is_the_batch_is_reshaped(files):
    best = drafted(files / "by_tracing.onnx")[0].output[1]
    assert best.dims == [1] and best.HasField("reshape") and best.reshape.shape == []


def test_a_scalar_input_turns_batching_off(tmp_path):
    path = write_onnx(
        tmp_path / "m.onnx", [node("Mul", ["x", "k"], ["y"])], [*X, value("k", [])], [value("y", ["n", 4])]
    )
    config, notes = drafted(path)
    assert [tensor.dims for tensor in config.input] == [[-1, 4], [1]] and not config.input[1].HasField("reshape")
    assert "'k' is a scalar" in notes


def test_a_bound_in_the_file_limits_the_batch(files):
    assert drafted(files / "network.xml")[0].max_batch_size == 8
    with pytest.raises(RepotoolError, match="at most 8"):
        drafted(files / "network.xml", max_batch_size=9)
