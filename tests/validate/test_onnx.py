"""ONNX models, against what Triton's native backend does with them. Each fix is the one that the advice gives."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

from embedded_server.backends.interface import ModelSource
from repotool.backends.hash_order import in_hash_order
from repotool.validate import load_model
from tests.support.backends import loaded, request_for
from tests.support.model_files import node, value
from tests.support.repositories import Case, faults, findings, write_tree
from tests.validate.advice import add, put, swap
from tests.validate.file_cases import ON_GPU, ONNX, accelerator, graph, onnx_model
from tests.validate.llm_cases import parameters
from tests.validate.test_fixes import fix

WHOLE = 'backend: "onnxruntime"\n'
NEG = node("Neg", ["x"], ["y"])
WEIGHTS = {"w": np.ones((4, 3), np.float32)}
PRODUCT = node("MatMul", ["x", "w"], ["y"])
RAGGED = "allow_ragged_batch: true"
SCATTER = 'batch_output { target_name: "y" kind: BATCH_SCATTER_WITH_INPUT_SHAPE source_input: "x" }'
SHRINKAGE = "memory.enable_memory_arena_shrinkage"


def tensor(side, name, dims, more="", datatype="FP32"):
    return f'{side} {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} {more} }}\n'


def ends(x=(4,), y=(4,), x_more="", y_more=""):
    return tensor("input", "x", list(x), x_more) + tensor("output", "y", list(y), y_more)


def integers(**values):
    return {name: np.array(each, np.int64) for name, each in values.items()}


def stateful(dims="[1]", initial="[1]", datatype="FP32", width=1):
    state = f'input_name: "a" output_name: "b" data_type: TYPE_{datatype} dims: {dims}'
    first = f'name: "zero" data_type: TYPE_{datatype} dims: {initial} zero_data: true'
    config = f"{ONNX}{ends([1], [1])}sequence_batching {{ state {{ {state} initial_state {{ {first} }} }} }}\n"
    sides = {"inputs": [value("a", ["n", width])], "outputs": [value("b", ["n", width])]}
    return onnx_model(config, graph(NEG, node("Neg", ["a"], ["b"]), x=["n", 1], y=["n", 1], **sides))


def counted(targets='"count"', datatype="FP32", shapes=(("count", ["k"]),)):
    entry = f'batch_input {{ target_name: {targets} data_type: TYPE_{datatype} source_input: "x" }}\n'
    write = graph(NEG, x=["n"], y=["n"], inputs=[value(*each) for each in shapes])
    return onnx_model(ONNX + ends([-1], [-1], RAGGED) + SCATTER + entry, write)


VAGUE_GRAPHS = {
    "an operator of ONNX Runtime's own": graph(
        node("Gelu", ["x"], ["y"], domain="com.microsoft"), y=["n", "k"], domains=["com.microsoft"]
    ),
    "a computed shape": graph(
        node("Shape", ["x"], ["shape"]),
        node("Gather", ["shape", "zero"], ["rows"]),
        node("Concat", ["rows", "rest"], ["to"], axis=0),
        node("Reshape", ["x", "to"], ["y"]),
        y=["n", "a", "b"],
        weights=integers(zero=[0], rest=[2, 2]),
    ),
    "an input's name for another size": graph(PRODUCT, x=["n", "s"], y=["n", "s"], weights=WEIGHTS),
    "a wrong size": graph(PRODUCT, y=["n", 5], weights=WEIGHTS),
    "no rank": graph(PRODUCT, y=None, weights=WEIGHTS),
    "weights that are not loaded": graph(PRODUCT, y=["n", "k"], weights={"w": np.ones((4, 900), np.float32)}),
}


@pytest.mark.parametrize("name", VAGUE_GRAPHS)
def test_dims_are_held_to_what_the_session_reports(name, tmp_path):
    write_tree(tmp_path, onnx_model(None, VAGUE_GRAPHS[name]))
    (output,) = onnxruntime.InferenceSession(tmp_path / "m/1/model.onnx").get_outputs()
    dims = [size if isinstance(size, int) else -1 for size in output.shape[1:]]
    assert load_model(tmp_path / "m").config.output[0].dims == dims
    for written, codes in ((dims, []), ([5 if size == -1 else -1 for size in dims], ["shape-mismatch"])):
        write_tree(tmp_path, {"m/config.pbtxt": ONNX + ends(y=written)})
        assert [each.code for each in faults(tmp_path)] == codes


def folded(*last):
    shaping = [node("Concat", ["rows", "rest"], ["to"], axis=0), node("Reshape", ["x", "to"], ["t"])]
    weights = integers(rows=[-1], rest=[2, 2]) | {"half": np.float32(0.5)}
    return graph(*shaping, *last, y=["n", "a", "b"], weights=weights)


def test_without_optimization_nothing_is_folded(tmp_path):
    config = ONNX + ends(y=[-1, -1]) + "optimization { graph { level: 2 } }"
    assert faults(write_tree(tmp_path, onnx_model(config, folded(node("Neg", ["t"], ["y"]))))) == []


@pytest.mark.parametrize("operator", ["GreaterOrEqual", "LessOrEqual"])
@pytest.mark.parametrize("dims", [[2, 2], [-1, -1]])
def test_a_size_that_an_older_runtime_may_lose_is_only_a_note(operator, dims, tmp_path):
    write = folded(node(operator, ["t", "half"], ["b"]), node("Cast", ["b"], ["y"], to=TensorProto.FLOAT))
    write_tree(tmp_path, onnx_model(ONNX + ends(y=dims) + "dynamic_batching { }", write))
    assert [each.code for each in findings(tmp_path, triton_release="24.10")] == ["unread-signature"]
    assert bool(faults(tmp_path)) == (dims == [-1, -1])


@pytest.mark.parametrize("dims", [[7], [-1]])
def test_a_size_that_follows_from_a_constant_mask_is_only_a_note(dims, tmp_path):
    """ONNX Runtime reports 7 up to 1.26, and a variable size from 1.28 on."""
    picking = [node("NonZero", ["mask"], ["at"]), node("Squeeze", ["at", "zero"], ["columns"])]
    weights = integers(zero=[0]) | {"mask": np.arange(50) < 7}
    write = graph(*picking, node("Gather", ["x", "columns"], ["y"], axis=1), x=["n", 50], y="nk", weights=weights)
    write_tree(tmp_path, onnx_model(ONNX + ends([50], dims) + "dynamic_batching { }", write))
    assert [each.code for each in findings(tmp_path)] == ["unread-signature"]


SCALED = graph(node("Mul", ["x", "k"], ["y"]), inputs=[value("k", [])])
SUMMED = graph(NEG, node("ReduceSum", ["x"], ["sum"], keepdims=0), outputs=[value("sum", [])])
BF16 = graph(NEG, node("Cast", ["x"], ["z"], to=TensorProto.BFLOAT16), outputs=[value("z", None, TensorProto.BFLOAT16)])
UNBATCH = [swap("size: 8", "size: 0"), swap("[4]", "[-1, 4]")]
WARM_UP = 'model_warmup { batch_size: 1 inputs { key: "x" value { data_type: TYPE_FP32 dims: 1 zero_data: true } } }'
HIDING = ends([4], [4], "reshape { shape: [2, 4] }", "reshape { shape: [2, 4] }")

# The code, the files, words from the one diagnostic, and the edits that it asks for.
MENDS = {
    "a scalar input in a batch": (
        "runtime-mismatch", onnx_model(ONNX + ends() + tensor("input", "k", [1]), SCALED), "the first row's", *UNBATCH
    ),
    "a scalar output of a batch": (
        "runtime-mismatch", onnx_model(ONNX + ends() + tensor("output", "sum", [1]), SUMMED), "two rows fails", *UNBATCH
    ),
    "more rows out than in": (
        "runtime-mismatch", onnx_model(ONNX + ends(), graph(node("Concat", ["x", "x"], ["y"], axis=0), y=["m", 4])),
        "one row for each", *UNBATCH,
    ),
    "a bare squeeze": (
        "runtime-mismatch", onnx_model(None, graph(node("Squeeze", ["x"], ["y"]), x=["n", 1], y=["n"])), "squeeze(-1)",
        put({"m/1/model.onnx": graph(
            node("Squeeze", ["x", "axis"], ["y"]), x=["n", 1], y=["n"], weights=integers(axis=[-1])
        )}),
    ),
    "a state of another type": ("runtime-mismatch", stateful(datatype="INT32"), "TYPE_FP32", swap("INT32", "FP32")),
    "a state of another size": ("runtime-mismatch", stateful("[3]", "[3]"), "dims: [ 1 ]", swap("[3]", "[1]")),
    "a first state that Triton cuts": (
        "runtime-mismatch", stateful("[-1]", "[3]", width="t"), "Write dims: [1]", swap("[3]", "[1]")
    ),
    "an empty first state": ("runtime-mismatch", stateful("[-1]", "[0]", width="t"), "fails", swap("[0]", "[1]")),
    "a warm-up with state": (
        "invalid-warmup", stateful() | {"m/config.pbtxt": stateful()["m/config.pbtxt"] + WARM_UP},
        "Remove model_warmup", swap(WARM_UP, ""),
    ),
    "a state among completed inputs": (
        "unknown-tensor",
        stateful() | {"m/config.pbtxt": stateful()["m/config.pbtxt"].replace(tensor("input", "x", [1]), "")},
        "List the other inputs", add(tensor("input", "x", [1])),
    ),
    "a batch input of another type": (
        "runtime-mismatch", counted(datatype="INT32"), "Write data_type: TYPE_FP32", swap("INT32", "FP32")
    ),
    "a batch input of another rank": (
        "runtime-mismatch", counted(shapes=[("count", ["k", 1])]), "with the shape [-1]", put(counted())
    ),
    "a batch input with two names": (
        "unknown-tensor", counted('["count", "other"]', shapes=[("count", ["k"]), ("other", ["k"])]),
        "a batch_input for each", swap(', "other"', ""),
        add('batch_input { target_name: "other" data_type: TYPE_FP32 source_input: "x" }'),
    ),
    "a batch output with fixed dims": (
        "runtime-mismatch", onnx_model(ONNX + ends([-1], [7], RAGGED) + SCATTER, graph(NEG, x=["n"], y=["n"])),
        "Write dims: [ -1 ]", swap("[7]", "[-1]"),
    ),
    "a ragged output that is not scattered": (
        "batch-axis-in-dims", onnx_model(ONNX + ends([-1], [-1], RAGGED), graph(NEG, x=["n"], y=["n"])),
        SCATTER, add(SCATTER),
    ),
    "an arena that is no device": (
        "runtime-mismatch", onnx_model(ONNX + parameters(**{SHRINKAGE: "true"})), '"cpu:0"', swap("true", "cpu:0")
    ),
    "an option of ONNX Runtime's own": (
        "ignored-parameter", onnx_model(ONNX + parameters(intra_op_num_threads=1)), "'intra_op_thread_count'",
        swap("num_threads", "thread_count"),
    ),
    "a placeholder for a number": (
        "invalid-parameter", onnx_model(ONNX + parameters(intra_op_thread_count="${n}")), "number", swap("${n}", "1")
    ),
    "a fixed batch written into reshape": (
        "cannot-batch", onnx_model(ONNX + HIDING + "dynamic_batching { }", graph(NEG, x=[2, 4], y=[2, 4])),
        "dims: [ 2, 4 ] for 'y'. Remove reshape and dynamic_batching",
        put({"m/config.pbtxt": WHOLE + ends([2, 4], [2, 4])}),
    ),
    "a variable batch written into reshape": (
        "invalid-reshape", onnx_model(ONNX + ends(x_more="reshape { shape: [-1, 4] }"), graph(NEG)),
        "Remove the reshape", swap("reshape { shape: [-1, 4] }", ""),
    ),
    "a reshape that the file's shape can't replace": (
        "shape-mismatch", onnx_model(ONNX + ends([-1], [2, 2], "", "reshape { shape: 4 }"), graph(NEG, x="ns", y="ns")),
        "Write dims: [ -1 ] in place of", swap("[2, 2] reshape { shape: 4 }", "[-1]"),
    ),
    "a batch size left in the declared shapes": (
        "cannot-batch", onnx_model(ONNX + ends(), graph(NEG, y=[1, 4])), "a size that its graph doesn't fix",
        put({"m/1/model.onnx": graph(NEG)}),
    ),
    "an input without a rank": (
        "shape-mismatch", onnx_model(ONNX + ends(), graph(NEG, x=None)), "takes it for a scalar",
        put({"m/1/model.onnx": graph(NEG)}),
    ),
    "a tensor with only a name": (
        "incomplete-tensor", onnx_model(ONNX + 'input { name: "x" }'), "Write data_type: TYPE_FP32 dims: [ 4 ]",
        swap('"x"', '"x" data_type: TYPE_FP32 dims: [ 4 ]'),
    ),
    "a preferred size beside whole shapes": (
        "invalid-batch-size",
        onnx_model(WHOLE + ends([-1, 4], [-1, 4]) + "dynamic_batching { preferred_batch_size: 2 }", graph(NEG)),
        "max_batch_size: 2, and leave the batch axis out", add("max_batch_size: 2"), swap("-1, ", ""),
    ),
    "a name for a file that has the usual one": (
        "missing-model-file", onnx_model(ONNX + 'default_model_filename: "a.onnx"'), "remove default_model_filename",
        swap('default_model_filename: "a.onnx"', ""),
    ),
    "an unknown operator": (
        "invalid-graph", onnx_model(None, graph(node("Nothing", ["x"], ["y"]))), "standard operators",
        put({"m/1/model.onnx": graph(NEG)}),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", MENDS)
def test_one_fault_gives_one_diagnostic_whose_advice_makes_the_model_load(name, tmp_path):
    code, files, words, *edits = MENDS[name]
    Case(code, files, words).check(tmp_path)
    assert [each for each in findings(tmp_path) if each.severity == "hint"] == [] or code == "ignored-parameter"
    assert not fix(tmp_path)
    for edit in edits:
        edit(tmp_path)
    assert faults(tmp_path) == []
    source = ModelSource(load_model(tmp_path / "m").config, tmp_path / "m", 1)
    with loaded(source) as instance:
        rows = [1] if source.config.max_batch_size else []
        inputs = {each.name: np.ones([*rows, *map(abs, each.dims)], np.float32) for each in source.config.input}
        inputs |= {each.input_name: np.ones((1, 1), np.float32) for each in source.config.sequence_batching.state}
        assert "y" in instance.execute([request_for(source, **inputs)]).responses[0].outputs


@pytest.mark.parametrize(
    ("files", "old", "new"),
    [
        (onnx_model(None, BF16), "26.02", "26.03"),
        (onnx_model(ONNX + ON_GPU + accelerator("tensorrt", precision_mode="BF16")), "26.01", "26.02"),
    ],
)
def test_bf16_depends_on_the_release(files, old, new, tmp_path):
    write_tree(tmp_path, files)
    assert [len(faults(tmp_path, triton_release=release)) for release in (old, new, None)] == [1, 0, 0]


@pytest.mark.parametrize(("kind", "severities"), [("CPU", []), ("AUTO", ["warning"]), ("GPU", ["error"])])
@pytest.mark.parametrize(
    "setting", [accelerator("tensorrt", precision_mode="fp16"), parameters(cudnn_conv_algo_search="HEURISTIC")]
)
def test_a_gpu_setting_matters_only_where_a_gpu_reads_it(kind, severities, setting, tmp_path):
    write_tree(tmp_path, onnx_model(f"{ONNX}instance_group {{ kind: KIND_{kind} }}\n{setting}"))
    assert [each.severity for each in faults(tmp_path)] == severities


@pytest.mark.parametrize(
    ("dims", "write"),
    [([-1, 4], graph(NEG, x=["time", 4], y=["time", 4])), ([3, 4], graph(NEG))],
    ids=["the axis is time", "the size is no batch's"],
)
def test_a_doubtful_batch_axis_is_not_dropped(dims, write, tmp_path):
    assert faults(write_tree(tmp_path, onnx_model(ONNX + ends(dims, dims), write)))
    assert not fix(tmp_path)


@pytest.mark.parametrize(("axis", "codes"), [(0, []), (1, ["no-dynamic-batching"])])
def test_batching_is_not_advised_where_rows_affect_each_other(axis, codes, tmp_path):
    write_tree(tmp_path, onnx_model(ONNX + ends(), graph(node("Softmax", ["x"], ["y"], axis=axis))))
    assert [each.code for each in findings(tmp_path)] == codes


def test_a_graph_that_folds_into_terabytes_is_no_error(tmp_path):
    nodes = [node("ConstantOfShape", ["size"], ["all"]), node("ReduceSum", ["all"], ["k"], keepdims=0)]
    write = graph(*nodes, node("Mul", ["x", "k"], ["y"]), weights=integers(size=[2**40]))
    assert faults(write_tree(tmp_path, onnx_model(ONNX + ends(), write))) == []


def test_tensors_are_completed_in_tritons_order():
    assert in_hash_order("abc") == ["c", "b", "a"]
    assert in_hash_order(["last_hidden_state", "pooler_output"]) == ["pooler_output", "last_hidden_state"]
