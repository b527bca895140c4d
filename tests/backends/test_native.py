"""What is particular to each backend that runs a model file."""

import importlib.util

import numpy as np
import onnx
import pytest

from embedded_server.backends.onnx import onnx_options
from repotool.config import parse_config
from repotool.errors import RepotoolError
from repotool.runtimes.openvino import import_openvino
from repotool.tensors.datatypes import DataType
from tests.support.backends import CPU, GPU, loaded, request_for, source_of
from tests.validate.file_cases import accelerator

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
PLACEMENTS = [pytest.param(CPU, id="cpu"), pytest.param(GPU, id="gpu", marks=pytest.mark.gpu)]


def tensors(role, datatype, dims, *names, extra=""):
    return " ".join(f'{role} {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} {extra} }} ' for name in names)


def parameters(**values):
    return "".join(f' parameters {{ key: "{k}" value {{ string_value: "{v}" }} }}' for k, v in values.items())


def graph(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> g {text}')


def onnx_source(folder, text, config):
    source = source_of(folder, f'backend: "onnxruntime" {config}')
    onnx.save(graph(text), source.version_folder / "model.onnx")
    return source


def answers(source, *batch, placement=CPU):
    with loaded(source, placement) as instance:
        responses = instance.execute([request_for(source, **inputs) for inputs in batch]).responses
    return [{name: array.tolist() for name, array in response.outputs.items()} for response in responses]


@pytest.mark.parametrize("datatype", DataType)
def test_onnx_carries_every_type(tmp_path, datatype):
    renamed = {"BYTES": "string", "FP32": "float", "FP64": "double"}
    kind = renamed.get(datatype.value) or datatype.dtype.name
    name = datatype.config_name.removeprefix("TYPE_")
    config = "max_batch_size: 4 " + tensors("input", name, 2, "x") + tensors("output", name, 2, "y")
    source = onnx_source(tmp_path, f"({kind}[n, 2] x) => ({kind}[n, 2] y) {{ y = Identity(x) }}", config)
    row = np.array([["é".encode(), b""]] if datatype is DataType.BYTES else [[1, 0]], datatype.dtype)
    assert answers(source, {"x": row}, {"x": row[:, ::-1]}) == [{"y": row.tolist()}, {"y": row[:, ::-1].tolist()}]


def test_onnx_scalars_and_an_optional_initializer(tmp_path):
    config = tensors("input", "INT64", 1, "x") + tensors("input", "INT64", 1, "k", extra="optional: true")
    text = "(int64 x, int64[1] k = {10}) => (int64 y) { s = ReduceSum<keepdims = 0>(k)  y = Add(x, s) }"
    source = onnx_source(tmp_path, text, config + tensors("output", "INT64", 1, "y"))
    assert answers(source, {"x": [1]}) == [{"y": [11]}]
    assert answers(source, {"x": [1], "k": [5]}) == [{"y": [6]}]


def test_onnx_sums_each_request_of_a_ragged_batch(tmp_path):
    text = """(int64[total] x, int32[n] ends) => (int64[n] y) <int64 axis = {0}, int32 one = {1}> {
        sums = CumSum(x, axis)  last = Sub(ends, one)  y = Gather(sums, last) }"""
    config = f"""max_batch_size: 4 {tensors("input", "INT64", -1, "x", extra="allow_ragged_batch: true")}
        {tensors("output", "INT64", 1, "y", extra="reshape { }")}
        batch_input {{ kind: BATCH_ACCUMULATED_ELEMENT_COUNT target_name: "ends"
            data_type: TYPE_INT32 source_input: "x" }}"""
    assert answers(onnx_source(tmp_path, text, config), {"x": [[1, 2, 3]]}, {"x": [[4]]}) == [
        {"y": [[6]]},
        {"y": [[10]]},
    ]


def test_onnx_settings_reach_the_runtime():
    config = parse_config(
        parameters(intra_op_thread_count=3, execution_mode=1, enable_mem_arena="false", cudnn_conv_algo_search=1)
        + """ instance_group { count: 2 } optimization { graph { level: 2 } execution_accelerators {
            gpu_execution_accelerator { name: "tensorrt" parameters { key: "precision_mode" value: "FP16" }
                parameters { key: "max_workspace_size_bytes" value: "1024" }
                parameters { key: "trt_engine_cache_enable" value: "1" } } } }"""
    )
    options = onnx_options(config, GPU)
    assert (options.gpu, options.intra_op_threads, options.parallel, options.memory_arena) == (0, 3, True, False)
    assert (options.optimization, options.shares_cores) == ("disabled", True)
    assert options.cuda == {"cudnn_conv_algo_search": "HEURISTIC"}
    assert options.tensorrt == {
        "trt_fp16_enable": "True",
        "trt_max_workspace_size": "1024",
        "trt_engine_cache_enable": "True",
    }


@pytest.mark.parametrize(
    "settings",
    [
        parameters(cudnn_conv_algo_search="HEURISTIC"),
        parameters(arena_extend_strategy="kSameAsRequested"),
        accelerator("trt"),
        accelerator("tensorrt", precision_mode="fp16"),
        accelerator("tensorrt", workspace=1),
    ],
)
def test_only_an_instance_on_a_gpu_reads_the_gpu_settings(settings):
    assert onnx_options(parse_config(settings), CPU) == onnx_options(parse_config(""), CPU)
    with pytest.raises(RepotoolError):
        onnx_options(parse_config(settings), GPU)


def test_onnx_settings_are_read_as_triton_reads_them():
    given = parameters(intra_op_thread_count=1.5, inter_op_thread_count=-1, execution_mode="01")
    given += parameters(**{"session.load_model_format": "ORT"}) + accelerator("tensorrt", precision_mode="BF16")
    options = onnx_options(parse_config(given), GPU)
    assert (options.intra_op_threads, options.inter_op_threads, options.parallel) == (1, 0, True)
    assert (options.session_entries, options.tensorrt) == ({}, {"trt_bf16_enable": "True"})


@pytest.mark.parametrize("reshape", ["", "reshape { }"])
def test_a_scalar_input_never_gives_a_row_anothers_value(tmp_path, reshape):
    config = tensors("input", "INT64", 1, "x") + tensors("input", "INT64", 1, "k", extra=reshape)
    text = "(int64[n, 1] x, int64 k) => (int64[n, 1] y) { y = Mul(x, k) }"
    source = onnx_source(tmp_path, text, f"max_batch_size: 4 {config} {tensors('output', 'INT64', 1, 'y')}")
    assert answers(source, {"x": [[1]], "k": [[5]]}, {"x": [[2]], "k": [[5]]}) == [{"y": [[5]]}, {"y": [[10]]}]
    with pytest.raises(RepotoolError, match="'k' is a scalar"):
        answers(source, {"x": [[1]], "k": [[5]]}, {"x": [[2]], "k": [[6]]})


def test_a_scalar_output_serves_one_row_only(tmp_path):
    config = f"max_batch_size: 4 {tensors('input', 'INT64', 2, 'x')} {tensors('output', 'INT64', 1, 'y')}"
    source = onnx_source(tmp_path, "(int64[n, 2] x) => (int64 y) { y = ReduceSum<keepdims = 0>(x) }", config)
    assert answers(source, {"x": [[1, 2]]}) == [{"y": [3]}]
    with pytest.raises(RepotoolError, match="first axis of 2"):
        answers(source, {"x": [[1, 2], [3, 4]]})


def test_an_output_that_a_bare_squeeze_makes_a_scalar_fails_as_on_triton(tmp_path):
    config = tensors("input", "INT64", 1, "x") + tensors("output", "INT64", 1, "y", extra="reshape { }")
    source = onnx_source(tmp_path, "(int64[n, 1] x) => (int64[n] y) { y = Squeeze(x) }", f"max_batch_size: 4 {config}")
    assert answers(source, {"x": [[1], [2]]}) == [{"y": [[1], [2]]}]
    with pytest.raises(RepotoolError, match="came out as a scalar"):
        answers(source, {"x": [[1]]})


def test_a_bad_parameter_is_named():
    with pytest.raises(RepotoolError, match=r"intra_op_thread_count .* 'many'. Make it a whole number"):
        onnx_options(parse_config(parameters(intra_op_thread_count="many")), CPU)


@pytest.mark.parametrize(("backend", "file"), [("onnxruntime", "model.onnx"), ("tensorrt", "model.plan")])
def test_a_gpu_instance_is_refused_without_a_driver_and_never_falls_back(tmp_path, backend, file):
    source = source_of(tmp_path, f'backend: "{backend}"')
    (source.version_folder / file).write_bytes(b"vtrt")
    with pytest.raises(RepotoolError, match="no NVIDIA GPU and driver"), loaded(source, GPU):
        pass


def torch_source(folder, forward, config):
    """A module scripted from text, since TorchScript needs the source of what it compiles."""
    torch = pytest.importorskip("torch")
    module = torch.jit.script(type(folder.name, (torch.nn.Module,), {})())
    module.define(f"def forward(self, {forward}\n")
    source = source_of(folder, f'backend: "pytorch" {config}')
    module.save(source.version_folder / "model.pt")
    return source


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        pytest.param({"b": [1], "a": [5]}, {"first": [4], "second": [6]}, id="by argument, then in order"),
        pytest.param({"p__1": [1], "q__0": [5]}, {"r__1": [6], "s__0": [4]}, id="by index"),
        pytest.param({"b": [5], "typo": [1]}, {"only__1": [6]}, id="in order unless every name fits"),
    ],
)
def test_torchscript_binds_names_as_triton_does(tmp_path, inputs, outputs):
    config = tensors("input", "INT64", 1, *inputs) + tensors("output", "INT64", 1, *outputs)
    assert answers(torch_source(tmp_path, "a, b):\n    return a - b, a + b", config), inputs) == [outputs]


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_torchscript_takes_a_dictionary_and_may_write_to_it(tmp_path, placement):
    forward = 'given: Dict[str, Tensor]):\n    return given["a"].sub_(given["b"])'
    config = tensors("input", "INT64", 1, "a", "b") + tensors("output", "INT64", 1, "y")
    assert answers(torch_source(tmp_path, forward, config), {"a": [5], "b": [1]}, placement=placement) == [{"y": [4]}]


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_torchscript_strings_are_lists(tmp_path, placement):
    forward = "words: List[str]):\n    return [word.upper() for word in words], torch.tensor([len(words)])"
    config = tensors("input", "STRING", -1, "words") + tensors("output", "STRING", -1, "loud")
    source = torch_source(tmp_path, forward, config + tensors("output", "INT64", 1, "count"))
    words = np.array([b"a", b"bc"], object)
    assert answers(source, {"words": words}, placement=placement) == [{"loud": [b"A", b"BC"], "count": [2]}]


def test_a_thread_count_does_not_carry_over_to_the_next_model(tmp_path):
    torch = pytest.importorskip("torch")
    config = tensors("input", "INT64", 1, "x") + tensors("output", "INT64", 1, "y")
    torch_source(tmp_path, "x):\n    return x", config)

    def threads_of(setting):
        with loaded(source_of(tmp_path, f'backend: "pytorch" {config} {setting}')):
            return torch.get_num_threads()

    default = threads_of("")
    assert [threads_of(parameters(INTRA_OP_THREAD_COUNT=default + 1)), threads_of("")] == [default + 1, default]


@pytest.mark.gpu
def test_a_model_that_cannot_be_captured_runs_without_a_graph(tmp_path, caplog):
    config = tensors("input", "INT64", 2, "x") + tensors("output", "INT64", 2, "y")
    forward = "x):\n    return x * int(x[0].item())"
    source = torch_source(tmp_path, forward, config + "optimization { cuda { graphs: true } }")
    with loaded(source, GPU) as instance:
        for n in range(8):
            assert instance.execute([request_for(source, x=[n, 1])]).responses[0].outputs["y"].tolist() == [n * n, n]
    assert "can't be captured" in caplog.text


def test_an_exported_program_binds_call_paths(tmp_path):
    torch = pytest.importorskip("torch")

    class Network(torch.nn.Module):
        def forward(self, x, *, less):
            return {"sum": x + less, "difference": x - less}

    config = tensors("input", "INT64", 1, "KWARGS[less]", "ARGS[0]") + tensors(
        "output", "INT64", 1, "RESULT[difference]"
    )
    source = source_of(tmp_path, f'backend: "pytorch" platform: "torch_aoti" {config}')
    program = torch.export.export(Network(), (torch.tensor([0]),), {"less": torch.tensor([0])})
    torch.export.save(program, source.version_folder / "model.pt2")
    assert answers(source, {"ARGS[0]": [5], "KWARGS[less]": [1]}) == [{"RESULT[difference]": [4]}]


@pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="openvino is not installed")
@pytest.mark.parametrize("parameter", ["ENABLE_BATCH_PADDING", "RESHAPE_IO_LAYERS"])
def test_openvino_runs_a_small_batch_on_a_model_of_fixed_size(tmp_path, parameter):
    openvino = import_openvino("The test")
    config = "max_batch_size: 4 " + tensors("input", "FP32", 1, "x") + tensors("output", "FP32", 1, "y")
    source = source_of(tmp_path, f'backend: "openvino" {config}' + parameters(**{parameter: "YES"}, NUM_STREAMS=1))
    model = graph("(float[4, 1] x) => (float[4, 1] y) { y = Neg(x) }").SerializeToString()
    openvino.save_model(openvino.Core().read_model(model), source.version_folder / "model.xml")
    assert answers(source, {"x": np.float32([[1], [2]])}, {"x": np.float32([[3]])}) == [
        {"y": [[-1], [-2]]},
        {"y": [[-3]]},
    ]


@pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="openvino is not installed")
@pytest.mark.parametrize(
    ("datatype", "element", "values"), [("BF16", "bf16", [1.5, -2]), ("BYTES", "string", [b"a", b"bc"])]
)
def test_openvino_carries_types_that_numpy_lacks(tmp_path, datatype, element, values):
    openvino = import_openvino("The test")
    name = DataType(datatype).config_name.removeprefix("TYPE_")
    source = source_of(
        tmp_path, 'backend: "openvino" ' + tensors("input", name, 2, "x") + tensors("output", name, 2, "y")
    )
    x = openvino.opset13.parameter([2], getattr(openvino.Type, element))
    y = openvino.opset13.reshape(x, [2], special_zero=False)
    x.output(0).set_names({"x"})
    y.output(0).set_names({"y"})
    openvino.save_model(openvino.Model([y], [x]), source.version_folder / "model.xml")
    assert answers(source, {"x": np.array(values, DataType(datatype).dtype)}) == [{"y": values}]


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("model_type", ["xgboost_ubj", "lightgbm", "treelite_checkpoint"])
def test_a_classifier_agrees_with_the_library_that_trained_it(tmp_path, model_type, classes):
    treelite = pytest.importorskip("treelite")
    x = np.random.default_rng(0).normal(size=(300, 3)).astype(np.float32)
    labels = x[:, :classes].argmax(axis=1)
    x[::7, 0] = np.nan
    (version := tmp_path / "1").mkdir()
    count = {"num_class": classes} if classes > 2 else {}
    if model_type == "lightgbm":
        lightgbm = pytest.importorskip("lightgbm")
        settings = {"objective": "multiclass" if count else "binary", "verbose": -1, "num_threads": 1, **count}
        booster = lightgbm.train(settings, lightgbm.Dataset(x, labels), 5)
        booster.save_model(version / "model.txt")
        scores = booster.predict(x)
    else:
        xgboost = pytest.importorskip("xgboost")
        settings = {"objective": "multi:softprob" if count else "binary:logistic", "nthread": 1, **count}
        booster = xgboost.train(settings, xgboost.DMatrix(x, labels), 5)
        booster.save_model(version / "xgboost.ubj")
        treelite.frontend.from_xgboost(booster).serialize(version / "checkpoint.tl")
        scores = booster.inplace_predict(x)

    def predict(width, **values):
        config = tensors("input", "FP32", 3, "input__0") + tensors("output", "FP32", width, "output__0")
        config += parameters(model_type=model_type, output_class="true", **values)
        return answers(source_of(tmp_path, f'backend: "fil" max_batch_size: 512 {config}'), {"input__0": x})[0][
            "output__0"
        ]

    probabilities = scores if count else np.stack([1 - scores, scores], axis=1)
    np.testing.assert_allclose(predict(classes, predict_proba="true"), probabilities, atol=1e-5)
    decisions = scores.argmax(axis=1) if count else scores > 0.4
    np.testing.assert_array_equal(predict(1, threshold=0.4), decisions[:, None])
