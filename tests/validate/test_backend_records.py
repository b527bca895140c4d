from onnx import TensorProto, helper, save

from repotool.backends import SPECS
from repotool.backends.spec import WHOLE_NUMBER, BackendSpec, ConfigFault, ModelKind
from repotool.formats.signature import ModelFormat
from repotool.validate import load_model

CONFIG = """
backend: "new"
input { name: "x" data_type: TYPE_INT32 dims: 4 }
output { name: "y" data_type: TYPE_FP32 dims: 5 }
instance_group { kind: KIND_GPU }
parameters { key: "THREADS" value { string_value: "many" } }
"""


def test_a_record_is_all_that_validate_needs_to_know_a_backend(tmp_path, monkeypatch):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [4]) for name in "xy")
    (tmp_path / "1").mkdir()
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", [x], [y])
    save(helper.make_model(graph), tmp_path / "1/graph.onnx")
    (tmp_path / "config.pbtxt").write_text(CONFIG)
    assert [error.code for error in load_model(tmp_path).errors] == ["unknown-backend"]

    spec = BackendSpec(
        "new",
        kinds=(ModelKind("new", "graph.onnx", ModelFormat.ONNX),),
        is_checked=True,
        parameters={"THREADS": WHOLE_NUMBER},
        check_config=lambda config, release: [ConfigFault("not-in-release", ("backend",), "Too new.", "Wait.")],
        instance_kinds=("KIND_CPU",),
    )
    monkeypatch.setitem(SPECS, spec.name, spec)
    assert [error.code for error in load_model(tmp_path).errors] == [
        "not-in-release",
        "type-mismatch",
        "shape-mismatch",
        "invalid-instance-group",
        "invalid-parameter",
    ]
