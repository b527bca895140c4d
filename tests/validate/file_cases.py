"""One broken model for each rule that concerns a model's file."""

import json
from functools import partial

import numpy as np
import onnx
from onnx import TensorProto, helper

from repotool.files import file_sha256
from repotool.formats.sidecar import PlanRuntime, Sidecar, SourceFile, sidecar_path
from repotool.formats.signature import ModelTensor, ShapeRange
from repotool.tensors.datatypes import DataType
from tests.support.model_files import node, value, write_dense, write_dense_with_external_data, write_onnx
from tests.support.repositories import Case, X, Y, ensemble, step

ONNX = 'backend: "onnxruntime"\nmax_batch_size: 8\n'
ONNX_IN_OPENVINO = 'backend: "openvino"\ndefault_model_filename: "model.onnx"\nmax_batch_size: 8\n'
PLAN = 'platform: "tensorrt_plan"\nmax_batch_size: 8\n'
STATEFUL = (
    f"{ONNX}{X}{Y.replace('[ 3', '[ 4')}"
    'sequence_batching { control_input { name: "z" control { fp32_false_true: [ 0, 1 ] } } }\n'
)
ON_GPU = "instance_group { kind: KIND_GPU }\n"
RANDOM_IDS = (
    'model_warmup { batch_size: 1 inputs { key: "x" value { data_type: TYPE_INT64 dims: 1 random_data: true } } }'
)
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


def onnx_model(config=ONNX + X + Y, write=write_dense):
    return {"m/config.pbtxt": config, "m/1/model.onnx": write}


def marked(text, old, new):
    return text.replace(old, new).replace("\n", " # <\n")


def identity(*shape):
    return partial(
        write_onnx, nodes=[node("Identity", ["x"], ["y"])], inputs=[value("x", shape)], outputs=[value("y", shape)]
    )


def accelerator(name, **parameters):
    entries = "".join(f' parameters {{ key: "{key}" value: "{text}" }}' for key, text in parameters.items())
    return f'optimization {{ execution_accelerators {{ gpu_execution_accelerator {{ name: "{name}"{entries} }} }} }}\n'


def graph(*nodes, x=("n", 4), y=("n", 4), inputs=(), outputs=(), **options):
    """From x and further `inputs`, to y and further `outputs`."""
    inputs, outputs = [value("x", x), *inputs], [value("y", y), *outputs]
    return partial(write_onnx, nodes=list(nodes), inputs=inputs, outputs=outputs, **options)


def lookup(path):
    inputs, table = [value("x", ["n", 1], TensorProto.INT64)], {"table": np.ones(50, np.float32)}
    write_onnx(path, [node("Gather", ["table", "x"], ["y"])], inputs, [value("y", ["n", 1])], table)


def adder(path, weights=None, width=4):
    inputs = [value("x", ["n", 4]), value("z", [width] if weights else ["n", width])]
    write_onnx(path, [node("Add", ["x", "z"], ["y"])], inputs, [value("y", ["n", 4])], weights)


def listing(path):
    result = helper.make_tensor_sequence_value_info("y", TensorProto.FLOAT, None)
    write_onnx(path, [node("SequenceConstruct", ["x"], ["y"])], [value("x", ["n", 4])], [result])


def shapeless(path):
    write_onnx(
        path, [node("Own", ["x"], ["y"], domain="own")], [value("x", ["n", 4])], [value("y", None)], domains=["own"]
    )


def without_weights(path):
    write_dense_with_external_data(path).with_name("weights.bin").unlink()


def with_weights_cut(path, kept, widths=(4, 3)):
    model = onnx.load(write_dense(path, widths=widths))
    (weights,) = model.graph.initializer
    if kept:
        weights.raw_data = weights.raw_data[:kept]
    else:
        weights.ClearField("raw_data")
    onnx.save(model, path)


def truncated(path):
    path.write_bytes(write_dense(path).read_bytes()[:60])


def described_plan(path, least=1, most=8, runtime=PlanRuntime.TENSORRT, source_changed=False):
    """Stands in for an engine: the rules read only the sidecar and the first four bytes."""
    path.write_bytes(b"vtrt" if runtime is PlanRuntime.RTX else b"ftrt")
    source = path.with_name("source")
    source.write_text("weights")
    tensors = [(ModelTensor(name, DataType.FP32, (-1, size)),) for name, size in (("x", -1), ("y", 3))]
    profile = {"x": ShapeRange((least, 2), (least, 4), (most, 6))}
    sources = (SourceFile(source.name, file_sha256(source)),)
    sidecar = Sidecar(file_sha256(path), runtime, "10.3.0.26", None, (89,), "fp32", *tensors, (profile,), sources, "")
    sidecar_path(path).write_text(sidecar.to_json())
    if source_changed:
        source.write_text("new weights")


def plan(config=PLAN + X + Y, **facts):
    return {"m/config.pbtxt": config, "m/1/model.plan": partial(described_plan, **facts)}


FILE_CASES = [
    Case("lfs-pointer", onnx_model(write=LFS), "git lfs pull"),
    Case("missing-weights", onnx_model(write=without_weights), "weights.bin"),
    Case("damaged-file", onnx_model(write=truncated), "truncated"),
    *[
        Case("damaged-file", onnx_model(None, partial(with_weights_cut, kept=kept, widths=widths)), "'w'")
        for kept, widths in [(0, (4, 3)), (8, (4, 3)), (0, (4, 900)), (9000, (4, 900))]
    ],
    Case("wrong-format", onnx_model(write="<html>Not found</html>"), "web page"),
    Case("missing-model-file", {"m/config.pbtxt": ONNX, "m/1/resnet.onnx": write_dense}, "Rename resnet.onnx"),
    Case("no-backend", {"m/1/resnet.onnx": write_dense}, "Rename resnet.onnx to model.onnx"),
    Case("no-version", {"m/model.onnx": write_dense, "n/1/model.onnx": write_dense}, "one level too high"),
    Case("missing-config", {"m/1/model.onnx": write_dense}, options={"auto_complete": False}),
    Case("missing-config", {"m/1/model.pt": "", "m/config.pdtxt": ""}, "Rename config.pdtxt"),
    Case("platform-mismatch", onnx_model(f'{ONNX}platform: "onnx" # <\n'), "onnxruntime_onnx"),
    Case("unknown-tensor", onnx_model(ONNX + marked(X, '"x"', '"X"') + Y), "Did you mean 'x'?"),
    Case(
        "missing-tensor",
        onnx_model(ONNX + X + Y.replace("[ 3", "[ 4"), adder),
        'name: "z" data_type: TYPE_FP32 dims: [ 4 ]',
    ),
    Case("unknown-tensor", onnx_model(ONNX + X + marked(X, "4", "4") + Y), "fed twice"),
    Case("type-mismatch", onnx_model(STATEFUL.replace("fp32_", "int32_"), partial(adder, width=1)), "control 'z'"),
    Case(
        "invalid-warmup",
        onnx_model(
            STATEFUL
            + 'model_warmup { batch_size: 1 inputs { key: "x" '
            + "value { data_type: TYPE_FP32 dims: 4 zero_data: true } } }",
            partial(adder, width=1),
        ),
        "lacks 'z'",
    ),
    Case("type-mismatch", onnx_model(ONNX + X + marked(Y, "FP32", "FP16")), "Write data_type: TYPE_FP32"),
    Case("shape-mismatch", onnx_model(ONNX + marked(X, "4", "-1") + Y), "Axis 1 of 'x' is 4 in 1/model.onnx, and -1"),
    Case("shape-mismatch", onnx_model(ONNX + X + marked(Y, "[ 3", "[ 4"), identity("n", "m")), "dims: [ -1 ]"),
    Case("shape-mismatch", onnx_model(f'backend: "onnxruntime"\n{X}{Y}'), "max_batch_size is 0"),
    Case("shape-mismatch", onnx_model(ONNX + marked(X, "}", "allow_ragged_batch: true }") + Y), "ragged"),
    Case(
        "shape-mismatch",
        onnx_model(f"{ONNX}version_policy {{ all {{ }} }}\n{X}{Y}", partial(write_dense, widths=(5, 3)))
        | {"m/2/model.onnx": write_dense},
        "5 in 1/model.onnx, and 4 in the config. Version 2 has other tensors",
    ),
    Case("batch-axis-in-dims", onnx_model(ONNX + marked(X, "4", "-1, 4") + Y), "Write dims: [ 4 ]"),
    Case("batch-axis-in-dims", onnx_model(marked(X, "4", "-1, 4")), "Triton sets max_batch_size to 4"),
    Case("batch-axis-in-dims", onnx_model(ONNX + marked(X, "4", "1"), identity("n")), "reshape { shape: [ ] }"),
    Case("cannot-batch", onnx_model(write=partial(write_dense, batch=1)), "[1, 4]"),
    Case("invalid-batch-size", onnx_model("dynamic_batching { preferred_batch_size: 4 } # <\n")),
    Case("unsupported-tensor", onnx_model(write=listing), "sequence"),
    Case("unsupported-tensor", onnx_model(ONNX + marked(X, "}", "optional: true }") + Y), "can't be optional"),
    Case("invalid-parameter", onnx_model(ONNX + 'parameters { key: "execution_mode" value { string_value: "2" } }')),
    Case("invalid-parameter", onnx_model(ONNX + ON_GPU + accelerator("trt"))),
    Case("refused-on-gpu", onnx_model(ONNX + accelerator("trt"))),
    Case("invalid-graph", onnx_model(write=graph(node("Add", ["x", "w"], ["y"]))), "'w' is not a graph input"),
    Case(
        "runtime-mismatch",
        onnx_model(
            ONNX + X + X.replace('"x"', '"k"').replace("4", "1") + Y.replace("[ 3", "[ 4"),
            graph(node("Mul", ["x", "k"], ["y"]), inputs=[value("k", [])]),
        ),
        "'k' is a scalar",
    ),
    Case("no-backend", {"m/config.pbtxt": "max_batch_size: 8", "m/1/.download": ""}, "has no model file"),
    Case("no-backend", {"m/config.pbtxt": "max_batch_size: 8", "m/1/README": ""}, "only 'README'"),
    Case("risky-warmup", onnx_model(ONNX + RANDOM_IDS, lookup), "50 entries"),
    Case("crowded-threads", onnx_model(ONNX + "instance_group { kind: KIND_CPU count: 4 } # <\n")),
    Case(
        "cold-start",
        onnx_model(ONNX + 'optimization { execution_accelerators { gpu_execution_accelerator { name: "tensorrt" } } }'),
    ),
    Case("batching-off", onnx_model((X + Y).replace("[ ", "[ -1, "))),
    Case("optimization-off", onnx_model(f"{ONNX}optimization {{ graph {{ level: 2 }} }} # <\n")),
    Case(
        "not-in-release",
        onnx_model(write=partial(write_dense, ir_version=10)),
        "has IR version 10. Triton 24.04 has ONNX Runtime 1.17, which reads up to IR version 9",
        {"triton_release": "24.04"},
    ),
    Case(
        "unread-signature",
        onnx_model(write=partial(write_dense, ir_version=10)),
        "Whether Triton 24.02 reads IR version 10 is not known",
        {"triton_release": "24.02"},
    ),
    Case(
        "unread-signature",
        {
            "m/config.pbtxt": PLAN + X + Y,
            "m/1/model.plan": "ftrt",
            "m/1/model.plan.json": json.dumps({"format_version": 99}),
        },
    ),
    Case("missing-tensor", plan(PLAN + X), "'y'", {"auto_complete": False}),
    Case("outside-profile", plan(most=4), "Write max_batch_size: 4"),
    Case("outside-profile", plan(PLAN + marked(X, "4", "7") + Y), "2 to 6"),
    Case("outside-profile", plan(f'{PLAN}{X}{Y}instance_group {{ profile: "1" }} # <\n'), "no profile 1"),
    Case(
        "member-tensor",
        {"m/config.pbtxt": f'platform: "tensorrt_plan"\n{X}{Y}', "m/1/model.plan": "ftrt"}
        | ensemble(step(writes="z=out")),
        "no output 'z'",
    ),
    Case("below-profile", plan(least=2)),
    Case("invalid-instance-group", plan(f"{PLAN}instance_group {{ kind: KIND_CPU }} # <\n")),
    Case("stale-plan", plan(source_changed=True)),
    Case("shape-mismatch", plan(PLAN + marked(X, "dims", "is_shape_tensor: true dims") + Y), "no shape tensor"),
    Case("rtx-plan", plan(runtime=PlanRuntime.RTX)),
    Case("plan-version", plan(), "10.3.0.26, and Triton 25.01 has 10.8", {"triton_release": "25.01"}),
    Case("plan-version-unchecked", plan(), options={"triton_release": "39.01"}),
    Case("tensorflow-backend", {"m/1/model.savedmodel/saved_model.pb": "graph"}, "tf2onnx"),
    Case("not-in-release", {"m/1/model.graphdef": "graph"}, "dropped in 25.03", {"triton_release": "25.03"}),
    Case("unchecked-backend", {"m/config.pbtxt": 'backend: "dali"', "m/1/model.dali": ""}),
    Case("unchecked-backend", {"m/config.pbtxt": 'backend: "own"', "m/1/libtriton_own.so": ""}),
    Case("unknown-backend", {"m/config.pbtxt": 'backend: "repeat" runtime: "fast"', "m/1/.keep": ""}, "no runtime"),
    Case(
        "unknown-backend",
        {"m/config.pbtxt": f'{ONNX}runtime: "../own.so"', "m/1/model.onnx": write_dense, "m/own.so": ""},
        "outside the folders",
    ),
    Case("shape-mismatch", onnx_model(f"{ONNX_IN_OPENVINO}{X}{Y.replace('[ 3', '[ -1')}"), "Axis 1 of 'y' is 3"),
]

SOUND_FILES = {
    "a sequence model": onnx_model(STATEFUL, partial(adder, width=1)),
    "no config": onnx_model(None),
    "the folder form": {"m/1/model.onnx/model.onnx": write_dense_with_external_data},
    "a fixed input where the file varies": onnx_model(ONNX + X + Y.replace("[ 3", "[ -1"), identity("n", "m")),
    "scalars": onnx_model((X + Y).replace("4", "1").replace("[ 3", "[ 1"), identity()),
    "an optional initializer": onnx_model(
        X.replace("4", "-1, 4") + X.replace('"x"', '"z" optional: true') + Y.replace("[ 3", "[ -1, 4"),
        partial(adder, weights={"z": np.ones(4, np.float32)}),
    ),
    "a member whose file states no shape": onnx_model('model_operations { op_library_filename: "own.so" }', shapeless)
    | ensemble(
        step(),
        head='platform: "ensemble"\nmax_batch_size: 2\n',
        tensors=X.replace('"x"', '"in"') + Y.replace('"y"', '"out"').replace("[ 3", "[ 2, 2"),
    ),
    "another file name": {"m/config.pbtxt": f'{ONNX}default_model_filename: "a.onnx"', "m/1/a.onnx": write_dense},
    "a varying input for OpenVINO": onnx_model(ONNX_IN_OPENVINO + X.replace("[ 4", "[ -1") + Y),
    "a plan with names alone": plan('input { name: "x" }\noutput { name: "y" }'),
    "a plan with whole shapes": plan((X + Y).replace("[ ", "[ -1, ")),
}

_IDS = 'input { name: "ids" data_type: TYPE_INT64 dims: -1 }\n'
TORCH = f'backend: "pytorch"\nmax_batch_size: 8\n{_IDS}{X}{Y}'
FOREST = (
    'backend: "fil"\nmax_batch_size: 8\ninput { name: "input__0" data_type: TYPE_FP32 dims: 5 }\n'
    'output { name: "output__0" data_type: TYPE_FP32 dims: 1 }\n'
    'parameters { key: "model_type" value { string_value: "xgboost_json" } }\n'
    'parameters { key: "output_class" value { string_value: "false" } }\n'
)
OPENVINO = f'backend: "openvino"\nmax_batch_size: 8\n{X}{Y}'


def made_cases(made):
    """`made` is the folder of files written by PyTorch, XGBoost and OpenVINO."""

    def script(config, name="scripted.pt"):
        return {"m/config.pbtxt": config, "m/1/model.pt": made / name}

    def forest(config):
        return {"m/config.pbtxt": config, "m/1/xgboost.json": made / "regressor.json"}

    network = {"m/1/model.xml": made / "network.xml", "m/1/model.bin": made / "network.bin"}
    return [
        Case("wrong-format", script(TORCH, "state_dict.pt"), "state_dict"),
        Case(
            "wrong-format",
            {"m/config.pbtxt": f'platform: "torch_aoti"\n{X}{Y}', "m/1/model.pt2": made / "exported.pt2"},
        ),
        Case("missing-model-file", {"m/config.pbtxt": TORCH, "m/1/model.pt2": made / "exported.pt2"}, "torch_aoti"),
        Case("missing-tensor", script(TORCH.replace(_IDS, "")), "takes 2 arguments"),
        Case("bound-by-order", script(TORCH.replace(_IDS, "") + _IDS.replace('"ids"', '"id"')), "'x' to ids"),
        Case("runtime-mismatch", script(TORCH.replace('"y"', '"OUTPUT__2"')), "it has 2"),
        Case("runtime-mismatch", script(TORCH.replace("[ 4 ]", "[ -1, 4 ]"), "traced.pt"), "batch axis"),
        Case("unsupported-tensor", script(TORCH.replace("INT64", "UINT64"))),
        Case("runtime-mismatch", forest(FOREST.replace("dims: 5", "dims: 6")), "is 5"),
        Case("invalid-parameter", forest(FOREST.replace("false", "true")), "threshold"),
        Case("invalid-parameter", forest(FOREST.replace("xgboost_json", "xgb_json")), "'xgboost_json'"),
        Case("shape-mismatch", network | {"m/config.pbtxt": OPENVINO.replace("4", "5")}),
        Case("missing-weights", {"m/config.pbtxt": OPENVINO, "m/1/model.xml": (made / "network.xml").read_bytes()}),
    ]
