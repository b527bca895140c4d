import itertools
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from repotool.formats import protobuf_wire
from repotool.formats.errors import DamagedFileError, ExternalDataError, LfsPointerError
from repotool.formats.onnx_indices import index_limits
from repotool.formats.opening import data_file_faults
from repotool.formats.reading import read_signature
from repotool.formats.signature import ModelFormat, WeightsFile
from repotool.tensors.datatypes import DataType
from tests.support.model_files import INT64, node, value, write_dense, write_dense_with_external_data, write_onnx


def shapes(tensors):
    return {tensor.name: tensor.shape for tensor in tensors}


def shapes_by_onnx_runtime(tensors):
    return {each.name: tuple(size if isinstance(size, int) else -1 for size in each.shape) for each in tensors}


def test_reads_tensors_versions_and_weights(tmp_path):
    signature = read_signature(write_dense(tmp_path / "m.onnx", batch="rows"))
    (x,) = signature.inputs
    assert (x.name, x.datatype, x.shape, x.axis_names) == ("x", DataType.FP32, (-1, 4), ("rows", ""))
    assert (signature.ir_version, signature.opsets) == (9, {"ai.onnx": 17})
    assert (signature.weight_bytes, signature.parameter_count) == (48, 12)


def test_imports_no_heavy_library(tmp_path):
    code = (
        "import sys, pathlib; from repotool.formats.reading import read_signature;"
        "read_signature(pathlib.Path(sys.argv[1])); print({'numpy', 'onnx', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, write_dense(tmp_path / "m.onnx")]).strip() == b"set()"


@pytest.mark.parametrize("name", ["by_tracing.onnx", "by_dynamo.onnx"])
def test_agrees_with_onnx_runtime_on_both_of_pytorchs_exporters(files, name):
    session = onnxruntime.InferenceSession(files / name, providers=["CPUExecutionProvider"])
    signature = read_signature(files / name)
    assert shapes(signature.inputs) == shapes_by_onnx_runtime(session.get_inputs())
    assert shapes(signature.outputs) == shapes_by_onnx_runtime(session.get_outputs())


@pytest.mark.parametrize("declared", [["MatMuly_dim_0", "MatMuly_dim_1"], [None, None], None])
def test_a_vague_output_is_reported_as_onnx_runtime_reports_it(tmp_path, declared):
    weights = {"w": np.ones((400, 30), np.float32)}
    nodes = [node("MatMul", ["x", "w"], ["y"])]
    path = write_onnx(tmp_path / "m.onnx", nodes, [value("x", ["n", 400])], [value("y", declared)], weights)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert shapes(read_signature(path).outputs) == shapes_by_onnx_runtime(session.get_outputs()) == {"y": (-1, 30)}


def test_sizes_that_the_graph_computes_are_folded_as_onnx_runtime_folds_them(tmp_path):
    nodes = [node("Concat", ["before", "after"], ["pads"], axis=0), node("Pad", ["x", "pads"], ["y"])]
    weights = {"before": np.array([0, 1]), "after": np.array([0, 2])}
    path = write_onnx(tmp_path / "m.onnx", nodes, [value("x", ["n", 4])], [value("y", ["a", "b"])], weights)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert shapes(read_signature(path).outputs) == shapes_by_onnx_runtime(session.get_outputs()) == {"y": (-1, 7)}


@pytest.mark.parametrize("datatype", list(DataType))
def test_every_type_of_tritons_and_scalars(tmp_path, datatype):
    element_type = helper.np_dtype_to_tensor_dtype(datatype.dtype)
    tensors = [value("x", [], element_type)], [value("y", [], element_type)]
    signature = read_signature(write_onnx(tmp_path / "m.onnx", [node("Identity", ["x"], ["y"])], *tensors))
    assert (signature.inputs[0].datatype, signature.inputs[0].shape) == (datatype, ())


def test_types_that_triton_lacks_are_named(tmp_path):
    inputs = [value("c", [2], TensorProto.COMPLEX64)]
    outputs = [helper.make_tensor_sequence_value_info("s", TensorProto.COMPLEX64, [2])]
    signature = read_signature(
        write_onnx(tmp_path / "m.onnx", [node("SequenceConstruct", ["c"], ["s"])], inputs, outputs)
    )
    assert [tensor.unsupported for tensor in signature.inputs + signature.outputs] == ["complex64", "sequence"]


@pytest.mark.parametrize(("ir_version", "listed"), [(3, {"x": False}), (9, {"x": False, "w": True})])
def test_initializers_listed_as_inputs_can_be_overridden_from_ir_4(tmp_path, ir_version, listed):
    tensors = [value("x", [2]), value("w", [2])], [value("y", [2])]
    weights = {"w": np.ones(2, np.float32)}
    path = write_onnx(tmp_path / "m.onnx", [node("Add", ["x", "w"], ["y"])], *tensors, weights, ir_version=ir_version)
    assert {tensor.name: tensor.optional for tensor in read_signature(path).inputs} == listed


def test_folder_form(tmp_path):
    inner = write_dense_with_external_data(tmp_path / "model.onnx" / "model.onnx")
    signature = read_signature(tmp_path / "model.onnx", ModelFormat.ONNX)
    assert (signature.path, signature.data_files) == (inner, (WeightsFile("weights.bin", 48),))
    assert data_file_faults(signature) == []


def test_external_data_of_a_constant_in_a_subgraph_is_found(tmp_path):
    constant = node("Constant", [], ["c"], value=numpy_helper.from_array(np.ones(4, np.float32)))
    branch = helper.make_graph([constant], "branch", [], [value("c", [4])])
    nodes = [node("If", ["flag"], ["y"], then_branch=branch, else_branch=branch)]
    options = {"save_as_external_data": True, "location": "c.bin", "size_threshold": 0, "convert_attribute": True}
    path = write_onnx(tmp_path / "m.onnx", nodes, [value("flag", [], TensorProto.BOOL)], [value("y", [4])], **options)
    assert read_signature(path).data_files == (WeightsFile("c.bin", 32),)


@pytest.mark.parametrize(
    ("content", "kind", "words"),
    [
        (None, ExternalDataError, "is missing"),
        (b"short", ExternalDataError, "needs 48 bytes"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 48\n", LfsPointerError, "git lfs pull"),
    ],
)
def test_faults_of_external_data(tmp_path, content, kind, words):
    signature = read_signature(write_dense_with_external_data(tmp_path / "m.onnx"))
    (tmp_path / "weights.bin").unlink()
    if content:
        (tmp_path / "weights.bin").write_bytes(content)
    (fault,) = data_file_faults(signature)
    assert isinstance(fault, kind) and words in str(fault) and "weights.bin" in str(fault)


@pytest.mark.parametrize("location", ["../weights.bin", "/weights.bin"])
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    path = write_dense_with_external_data(tmp_path / "m.onnx")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    assert "outside its own folder" in str(data_file_faults(read_signature(path))[0])


def test_every_truncation_is_noticed(tmp_path):
    path = write_dense(tmp_path / "m.onnx")
    whole = path.read_bytes()
    for length in range(2, len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(DamagedFileError, match="truncated"):
            read_signature(path)


@pytest.mark.parametrize("name", ["by_tracing.onnx", "by_dynamo.onnx"])
def test_index_limits_of_an_embedding(files, name):
    assert index_limits(files / name) == {"ids": 50}


LOOKUPS = {
    "through casts and reshapes": (
        [
            node("Cast", ["ids"], ["a"], to=TensorProto.INT32),
            node("Flatten", ["a"], ["b"]),
            node("Gather", ["table", "b"], ["y"]),
        ],
        {"ids": 700},
    ),
    "along another axis": ([node("Gather", ["table", "ids"], ["y"], axis=1)], {"ids": 8}),
    "in the smaller of two tables": (
        [node("Gather", ["table", "ids"], ["y"]), node("Gather", ["small", "ids"], ["z"])],
        {"ids": 20},
    ),
    "in a quantized table": (
        [node("DequantizeLinear", ["small", "scale"], ["t"]), node("Gather", ["t", "ids"], ["y"])],
        {"ids": 20},
    ),
    "with offsets": ([node("Add", ["ids", "offsets"], ["a"]), node("Gather", ["table", "a"], ["y"])], {"ids": 100}),
    "of its shape only": ([node("Shape", ["ids"], ["s"]), node("Gather", ["table", "s"], ["y"])], {}),
    "as the table": ([node("Gather", ["ids", "offsets"], ["y"])], {}),
}


@pytest.mark.parametrize("case", LOOKUPS)
def test_index_limits(tmp_path, case):
    nodes, expected = LOOKUPS[case]
    weights = {
        "table": np.zeros((700, 8), np.float32),
        "small": np.zeros((20, 8), np.int8),
        "scale": np.float32(1),
        "offsets": np.array([0, 600]),
    }
    path = write_onnx(tmp_path / "m.onnx", nodes, [value("ids", ["n", 2], INT64)], [value("y", None)], weights)
    assert index_limits(path) == expected


def test_a_forests_values_are_not_walked(tmp_path, monkeypatch):
    count = 3000
    zeros, trees = [0] * count, list(range(count))
    lists = dict.fromkeys(["nodes_nodeids", "nodes_featureids", "nodes_truenodeids", "nodes_falsenodeids"], zeros)
    lists |= {"nodes_treeids": trees, "nodes_modes": ["LEAF"] * count, "nodes_values": [0.5] * count}
    lists |= {"target_treeids": trees, "target_nodeids": zeros, "target_ids": zeros, "target_weights": [1.0] * count}
    forest = helper.make_node("TreeEnsembleRegressor", ["x"], ["y"], domain="ai.onnx.ml", n_targets=1, **lists)
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", None])] for name in "xy"]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
    model = helper.make_model(helper.make_graph([forest], "forest", *ends), opset_imports=opsets, ir_version=9)
    onnx.save(model, tmp_path / "model.onnx")
    numbers, read_number = itertools.count(), protobuf_wire._varint
    monkeypatch.setattr(protobuf_wire, "_varint", lambda *place: (next(numbers), read_number(*place))[1])
    signature = read_signature(tmp_path / "model.onnx")
    assert (signature.session_fault, signature.outputs[0].shape[1]) == (None, 1)
    assert next(numbers) < count
