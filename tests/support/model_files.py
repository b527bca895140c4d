"""Small real model files, each made by its own library."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from repotool.config import parse_config
from repotool.runtimes.openvino import import_openvino
from repotool.validate import load_repository

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
node = helper.make_node


def value(name, shape, element_type=FLOAT):
    return helper.make_tensor_value_info(name, element_type, shape)


def write_onnx(path, nodes, inputs, outputs, weights=None, *, ir_version=9, domains=(), **save_options):
    initializers = [numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()]
    opsets = [helper.make_opsetid("", 17), *(helper.make_opsetid(domain, 1) for domain in domains)]
    graph = helper.make_graph(nodes, "graph", inputs, outputs, initializers)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=ir_version), path, **save_options)
    return path


def write_dense(path, batch="batch", widths=(4, 3), names=("x", "y"), scale=1.0, **save_options):
    """y = x @ w, where every weight is `scale`."""
    inputs, outputs = [value(names[0], [batch, widths[0]])], [value(names[1], [batch, widths[1]])]
    weights = {"w": np.full(widths, scale, np.float32)}
    return write_onnx(path, [node("MatMul", [names[0], "w"], [names[1]])], inputs, outputs, weights, **save_options)


def write_dense_with_external_data(path, location="weights.bin", **options):
    return write_dense(path, save_as_external_data=True, location=location, size_threshold=0, **options)


def write_torch_files(folder):
    """One module, (ids, x) -> (scores, best), in each form that PyTorch saves without a compiler."""
    torch = pytest.importorskip("torch")

    class Scorer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(50, 4)
            self.head = torch.nn.Linear(4, 3)

        def forward(self, ids, x):
            scores = self.head(self.table(ids).mean(1) + x)
            return scores, scores.argmax(1)

    module, example = Scorer().eval(), (torch.zeros(2, 5, dtype=torch.int64), torch.ones(2, 4))
    batch, length = torch.export.Dim("batch", max=64), torch.export.Dim("length")
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(module).save(folder / "scripted.pt")
        torch.jit.trace(module, example).save(folder / "traced.pt")
        program = torch.export.export(module, example, dynamic_shapes=({0: batch, 1: length}, {0: batch}))
        torch.export.save(program, folder / "exported.pt2")
        torch.save(module.state_dict(), folder / "state_dict.pt")
        torch.save(module.state_dict(), folder / "old_state_dict.pth", _use_new_zipfile_serialization=False)
        axes = {"ids": {0: "rows", 1: "length"}, "x": {0: "rows"}}
        options = {"input_names": ["ids", "x"], "output_names": ["scores", "best"]}
        torch.onnx.export(module, example, folder / "by_tracing.onnx", dynamo=False, dynamic_axes=axes, **options)
        torch.onnx.export(program, f=folder / "by_dynamo.onnx", external_data=True, verbose=False, **options)


def write_forests(folder):
    """Five features each: XGBoost with three classes and as a regressor, and LightGBM with two classes."""
    xgboost, lightgbm = pytest.importorskip("xgboost"), pytest.importorskip("lightgbm")
    features, labels = np.random.default_rng(0).random((60, 5)), np.arange(60) % 3
    rows = xgboost.DMatrix(features, labels, nthread=1)
    classifier = xgboost.train({"objective": "multi:softprob", "num_class": 3, "nthread": 1}, rows, 2)
    classifier.save_model(folder / "classifier.json")
    classifier.save_model(folder / "classifier.ubj")
    xgboost.train({"nthread": 1}, rows, 2).save_model(folder / "regressor.json")
    options = {"objective": "binary", "verbose": -1, "num_threads": 1}
    lightgbm.train(options, lightgbm.Dataset(features, labels % 2), 2).save_model(folder / "binary.txt")


def write_openvino(path):
    """x [1..8, 4] -> y [1..8, 3]."""
    openvino = import_openvino("This test")
    model = openvino.Core().read_model(write_dense(path.with_suffix(".source.onnx")))
    model.reshape({"x": openvino.PartialShape([openvino.Dimension(1, 8), openvino.Dimension(4)])})
    openvino.save_model(model, path)
    return path


_made = {}


def shared_files(tmp_path_factory):
    """A folder with all of the above, made once in a test run. Read it, and don't change it."""
    if not _made:
        folder = tmp_path_factory.mktemp("model_files")
        write_torch_files(folder)
        write_forests(folder)
        write_openvino(folder / "network.xml")
        write_dense(folder / "dense.onnx")
        _made["folder"] = folder
    return _made["folder"]


def strict_faults(repository):
    """What `validate --strict` would fail on."""
    diagnostics = load_repository(repository).diagnostics
    return [str(each) for each in diagnostics if each.severity in ("error", "warning")]


def config_of(folder):
    return parse_config((folder / "config.pbtxt").read_text())


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
