import json
import pickle
import shutil
import warnings
import zipfile
from typing import NamedTuple

import pytest

from repotool.formats.errors import DamagedFileError, PickledWeightsError, WrongFormatError
from repotool.formats.opening import data_file_faults
from repotool.formats.python import PythonSyntaxError, read_python_model
from repotool.formats.reading import read_signature
from repotool.formats.signature import ModelFormat


def summary(tensors):
    return [(tensor.name, tensor.datatype, tensor.shape) for tensor in tensors]


def test_a_scripted_module_has_names_and_counts_only(files):
    signature = read_signature(files / "scripted.pt")
    assert summary(signature.inputs) == [("ids", None, None), ("x", None, None)]
    assert summary(signature.outputs) == [("OUTPUT__0", None, None), ("OUTPUT__1", None, None)]


def test_a_traced_module_has_its_example(files):
    inputs = read_signature(files / "traced.pt").inputs
    assert [(each.datatype, each.traced_shape) for each in inputs] == [("INT64", (2, 5)), ("FP32", (2, 4))]


def test_dictionaries_named_tuples_and_arguments_that_are_no_tensors(tmp_path):
    torch = pytest.importorskip("torch")
    global Pair  # TorchScript looks annotations up in the module.

    class Pair(NamedTuple):
        first: torch.Tensor
        words: list[str]

    class Keyed(torch.nn.Module):
        def forward(self, tensors: dict[str, torch.Tensor]):
            return Pair(tensors["a"], ["word"])

    class Counted(torch.nn.Module):
        def forward(self, x, k: int = 3):
            return [x * k]

    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(Keyed()).save(tmp_path / "keyed.pt")
        torch.jit.script(Counted()).save(tmp_path / "counted.pt")
    keyed, counted = read_signature(tmp_path / "keyed.pt"), read_signature(tmp_path / "counted.pt")
    assert not keyed.inputs_known and [tensor.datatype for tensor in keyed.outputs] == [None, "BYTES"]
    assert [tensor.unsupported for tensor in counted.inputs + counted.outputs] == ["", "int", "List[Tensor]"]


def test_an_export_has_types_shapes_bounds_and_call_paths(files):
    signature = read_signature(files / "exported.pt2", ModelFormat.TORCH_AOTI)
    assert signature.format is ModelFormat.TORCH_EXPORT
    assert summary(signature.inputs) == [("INPUT__0", "INT64", (-1, -1)), ("INPUT__1", "FP32", (-1, 4))]
    assert summary(signature.outputs) == [("OUTPUT__0", "FP32", (-1, 3)), ("OUTPUT__1", "INT64", (-1,))]
    assert signature.profiles[0]["INPUT__0"].maximum == (64, -1)


def test_call_paths_of_keywords_and_nested_results(tmp_path):
    torch = pytest.importorskip("torch")

    class Nested(torch.nn.Module):
        def forward(self, x, *, mask):
            return {"a": x * mask, "b": [x + 1, x + 2]}

    torch.export.save(torch.export.export(Nested(), (torch.ones(2),), {"mask": torch.ones(2)}), tmp_path / "m.pt2")
    signature = read_signature(tmp_path / "m.pt2")
    paths = [tensor.aliases[0] for tensor in signature.inputs + signature.outputs]
    assert paths == ["ARGS[0]", "KWARGS[mask]", "RESULT[a]", "RESULT[b][0]", "RESULT[b][1]"]


@pytest.mark.parametrize("name", ["state_dict.pt", "old_state_dict.pth"])
def test_a_state_dict_is_told_how_to_export(files, name):
    with pytest.raises(PickledWeightsError, match=r"state_dict.*torch\.onnx\.export"):
        read_signature(files / name)


def test_nothing_is_unpickled(files, tmp_path):
    marker = tmp_path / "unpickled"

    class Marks:
        def __reduce__(self):
            return marker.touch, ()

    with zipfile.ZipFile(files / "traced.pt") as source, zipfile.ZipFile(tmp_path / "m.pt", "w") as copy:
        for name in source.namelist():
            copy.writestr(name, pickle.dumps(Marks(), 2) if name.endswith("inputs.pkl") else source.read(name))
    assert [tensor.name for tensor in read_signature(tmp_path / "m.pt").inputs] == ["ids", "x"]
    assert not marker.exists()


def test_openvino(files, tmp_path):
    signature = read_signature(files / "network.xml")
    assert summary(signature.inputs + signature.outputs) == [("x", "FP32", (-1, 4)), ("y", "FP32", (-1, 3))]
    assert signature.profiles[0]["x"].maximum == (8, 4)
    assert data_file_faults(signature) == []
    (fault,) = data_file_faults(read_signature(shutil.copy(files / "network.xml", tmp_path / "alone.xml")))
    assert "alone.bin" in str(fault)


@pytest.mark.parametrize(
    ("name", "model_format", "classes"),
    [
        ("classifier.json", ModelFormat.XGBOOST_JSON, "3"),
        ("classifier.ubj", ModelFormat.XGBOOST_UBJ, "3"),
        ("regressor.json", ModelFormat.XGBOOST_JSON, None),
        ("binary.txt", ModelFormat.LIGHTGBM, "2"),
    ],
)
def test_forests(files, tmp_path, name, model_format, classes):
    signature = read_signature(files / name)
    assert (signature.format, signature.details.get("classes")) == (model_format, classes)
    assert summary(signature.inputs) == [("input__0", "FP32", (-1, 5))]
    whole = (files / name).read_bytes()
    (tmp_path / name).write_bytes(whole[: len(whole) // 8])
    with pytest.raises(DamagedFileError):
        read_signature(tmp_path / name)


def test_forests_as_other_tools_save_them(files, tmp_path):
    (tmp_path / "pretty.json").write_text(json.dumps(json.loads((files / "classifier.json").read_text()), indent=2))
    (tmp_path / "crlf.txt").write_bytes((files / "binary.txt").read_bytes().replace(b"\n", b"\r\n"))
    assert read_signature(tmp_path / "pretty.json").details == read_signature(files / "classifier.json").details
    assert read_signature(tmp_path / "crlf.txt").details == read_signature(files / "binary.txt").details


def test_the_content_decides_the_format(files, tmp_path):
    assert read_signature(shutil.copy(files / "dense.onnx", tmp_path / "no_suffix")).format is ModelFormat.ONNX
    with pytest.raises(WrongFormatError, match="TorchScript"):
        read_signature(shutil.copy(files / "traced.pt", tmp_path / "model.onnx"), ModelFormat.ONNX)


EXECUTE = "    def execute(self, requests): ...\n"


@pytest.mark.parametrize(
    ("source", "has_class", "methods", "known"),
    [
        ("raise SystemExit\nclass TritonPythonModel:\n" + EXECUTE, True, {"execute"}, True),
        ("class Base:\n" + EXECUTE + "class TritonPythonModel(Base): pass", True, {"execute"}, True),
        ("from base import Base\nclass TritonPythonModel(Base): pass", True, set(), False),
        ("from package import Model as TritonPythonModel", True, set(), False),
        ("class TritonPythonModel: pass\nTritonPythonModel.execute = print", True, set(), False),
        ("from package import *", None, set(), False),
        ("class Model:\n" + EXECUTE, False, set(), True),
    ],
)
def test_python_models_are_parsed_and_not_run(tmp_path, source, has_class, methods, known):
    (tmp_path / "model.py").write_text(source)
    model = read_python_model(tmp_path / "model.py")
    assert (model.has_class, model.methods, model.methods_known) == (has_class, methods, known)


def test_a_python_syntax_error_has_its_place(tmp_path):
    (tmp_path / "model.py").write_text("import json\nclass TritonPythonModel(:\n")
    with pytest.raises(PythonSyntaxError) as caught:
        read_python_model(tmp_path / "model.py")
    assert caught.value.line == 2
