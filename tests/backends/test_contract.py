"""What every backend must do. Each runs the same function, y = 2x + 1 and z = x * x, from its own kind of file."""

import gc
import importlib.util
import shutil
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest

from embedded_server.backends.registry import BACKENDS, find_backend
from repotool.errors import MissingDependencyError, RepotoolError
from repotool.runtimes.openvino import import_openvino
from tests.support.backends import CPU, GPU, loaded, request_for, source_of, write_python_model

WIDTH = 4
NETWORK = """<ir_version: 9, opset_import: ["" : 17]>
    g (float[n, 4] INPUT__0) => (float[n, 4] OUTPUT__0, float[n, 4] OUTPUT__1) <float two = {2}, float one = {1}> {
        doubled = Mul(INPUT__0, two)  OUTPUT__0 = Add(doubled, one)  OUTPUT__1 = Mul(INPUT__0, INPUT__0) }"""
TENSORS = """max_batch_size: 8
    input { name: "INPUT__0" data_type: TYPE_FP32 dims: 4 }
    output { name: "OUTPUT__0" data_type: TYPE_FP32 dims: 4 }
    output { name: "OUTPUT__1" data_type: TYPE_FP32 dims: 4 }"""
GRAPHS = " optimization { cuda { graphs: true } }"
FOREST = """backend: "fil" max_batch_size: 8
    input { name: "input__0" data_type: TYPE_FP32 dims: 4 } output { name: "output__0" data_type: TYPE_FP32 dims: 1 }
    parameters { key: "model_type" value { string_value: "xgboost_json" } }"""


def arithmetic(x):
    return {"OUTPUT__0": 2 * x + 1, "OUTPUT__1": x * x}


def write_onnx(version, placement):
    providers = pytest.importorskip("onnxruntime").get_available_providers()
    if placement is GPU and "CUDAExecutionProvider" not in providers:
        pytest.skip("onnxruntime-gpu is not installed")
    onnx.save(onnx.parser.parse_model(NETWORK), version / "model.onnx")
    return 'backend: "onnxruntime" ' + TENSORS, arithmetic


def torch_network(placement):
    torch = pytest.importorskip("torch")

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.full([WIDTH], 2.0))

        def forward(self, x):
            return x * self.scale + 1, x * x

    device = "cuda" if placement is GPU else "cpu"
    return torch, Network().to(device), torch.ones(2, WIDTH, device=device)


def write_torchscript(version, placement):
    torch, network, example = torch_network(CPU)
    torch.jit.trace(network, example).save(version / "model.pt")
    return 'backend: "pytorch" ' + TENSORS, arithmetic


def write_torchscript_with_graphs(version, placement):
    return write_torchscript(version, placement)[0] + GRAPHS, arithmetic


def exported(placement):
    torch, network, example = torch_network(placement)
    return torch, torch.export.export(network, (example,), dynamic_shapes=[{0: torch.export.Dim("n", max=64)}])


def write_export(version, placement):
    torch, program = exported(CPU)
    torch.export.save(program, version / "model.pt2")
    return 'platform: "torch_aoti" backend: "pytorch" ' + TENSORS, arithmetic


def write_aoti(version, placement):
    torch, program = exported(placement)
    torch._inductor.aoti_compile_and_package(program, package_path=str(version / "model.pt2"))
    return 'platform: "torch_aoti" backend: "pytorch" ' + TENSORS + GRAPHS, arithmetic


def write_plan(version, placement):
    trt = pytest.importorskip("tensorrt" if importlib.util.find_spec("tensorrt") else "tensorrt_rtx")
    logger = trt.Logger()
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    assert trt.OnnxParser(network, logger).parse(onnx.parser.parse_model(NETWORK).SerializeToString())
    settings, profile = builder.create_builder_config(), builder.create_optimization_profile()
    profile.set_shape("INPUT__0", (1, WIDTH), (4, WIDTH), (8, WIDTH))
    settings.add_optimization_profile(profile)
    (version / "model.plan").write_bytes(builder.build_serialized_network(network, settings))
    return 'backend: "tensorrt" ' + TENSORS, arithmetic


def write_openvino(version, placement):
    if not importlib.util.find_spec("openvino"):
        pytest.skip("openvino is not installed")
    openvino = import_openvino("The test")
    model = openvino.Core().read_model(onnx.parser.parse_model(NETWORK).SerializeToString())
    openvino.save_model(model, version / "model.xml")
    return 'backend: "openvino" ' + TENSORS, arithmetic


def write_forest(version, placement):
    pytest.importorskip("treelite")
    xgboost = pytest.importorskip("xgboost")
    data = numbers(200, seed=9)
    booster = xgboost.train({"nthread": 1}, xgboost.DMatrix(data, data.sum(axis=1)), 20)
    booster.save_model(version / "xgboost.json")
    return FOREST, lambda x: {"output__0": booster.inplace_predict(x)[:, None]}


def write_python(version, placement):
    methods = """
    def execute(self, requests):
        xs = [request.inputs()[0].as_numpy().reshape(-1, 4) for request in requests]
        return [pb.InferenceResponse([pb.Tensor("OUTPUT__0", 2 * x + 1), pb.Tensor("OUTPUT__1", x * x)]) for x in xs]
    """
    write_python_model(version.parent, methods)
    return 'backend: "python" ' + TENSORS, arithmetic


def case(write, placement=CPU, marks=()):
    name = f"{write.__name__.removeprefix('write_')}-{placement.kind.lower()}"
    return pytest.param((write, placement), id=name, marks=[*marks, *[pytest.mark.gpu] * (placement is GPU)])


ON_THE_CPU = (write_onnx, write_torchscript, write_export, write_openvino, write_forest, write_python)
ON_A_GPU = (write_onnx, write_torchscript, write_torchscript_with_graphs, write_export, write_plan)
CASES = [
    *(case(write) for write in ON_THE_CPU),
    case(write_aoti, marks=[pytest.mark.integration]),  # It needs a C++ compiler, and half a minute.
    *(case(write, GPU) for write in ON_A_GPU),
    case(write_aoti, GPU, [pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")]),
]


def numbers(rows, seed):
    return np.random.default_rng(seed).integers(-8, 8, (rows, WIDTH)).astype(np.float32)


class Subject:
    def __init__(self, source, placement, expected):
        self.source, self.placement, self.expected = source, placement, expected
        self.input = source.config.input[0].name

    def requests(self, *row_counts, seed=0):
        return [self.request(numbers(rows, seed + n)) for n, rows in enumerate(row_counts)]

    def request(self, array, outputs=None):
        return request_for(self.source, outputs, **{self.input: array})

    def check(self, requests, responses):
        for request, response in zip(requests, responses, strict=True):
            assert (response.error, response.final) == (None, True)
            expected = self.expected(request.inputs[self.input])
            for name in request.outputs:
                np.testing.assert_allclose(response.outputs[name], expected[name], atol=1e-4, strict=True)

    def run_and_check(self, instance, requests):
        self.check(requests, instance.execute(requests).responses)


@pytest.fixture(scope="module", params=CASES)
def subject(request, tmp_path_factory):
    write, placement = request.param
    folder = tmp_path_factory.mktemp("contract") / "model"
    (folder / "1").mkdir(parents=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config, expected = write(folder / "1", placement)
    return Subject(source_of(folder, config), placement, expected)


@pytest.fixture(scope="module")
def instance(subject):
    with loaded(subject.source, subject.placement) as instance:
        yield instance


def test_each_request_gets_its_own_rows(subject, instance):
    # Sizes grow and shrink, and repeat often enough for buffers to be reused and graphs to be captured.
    for seed, row_counts in enumerate([(1,), (1, 3, 2), (8,), (1,) * 8, (2, 1)] * 6):
        subject.run_and_check(instance, subject.requests(*row_counts, seed=seed))


def test_outputs_outlive_later_batches(subject, instance):
    batches = [subject.requests(2, 2, seed=seed) for seed in range(0, 16, 2)]
    results = [instance.execute(requests).responses for requests in batches]
    for requests, responses in zip(batches, results, strict=True):
        subject.check(requests, responses)


def test_requests_in_one_batch_may_want_different_outputs(subject, instance):
    names = [tensor.name for tensor in subject.source.config.output]
    subject.run_and_check(instance, [subject.request(numbers(1, n), [name]) for n, name in enumerate(names)])


def test_an_input_may_be_unaligned_and_read_only(subject, instance):
    (request,) = subject.requests(3)
    array = np.frombuffer(b"\0" + request.inputs[subject.input].tobytes(), np.float32, offset=1)
    request.inputs[subject.input] = array.reshape(3, WIDTH)
    subject.run_and_check(instance, [request])


def test_a_batch_that_fails_leaves_the_instance_serving(subject, instance):
    try:
        error = instance.execute([subject.request(np.ones((1, 3), np.float32))]).responses[0].error
    except RepotoolError as raised:
        error = raised
    assert str(error)
    assert isinstance(error, RepotoolError)
    subject.run_and_check(instance, subject.requests(2))


def test_instances_run_side_by_side_on_their_own_threads(subject):
    def serve(first_seed):
        with loaded(subject.source, subject.placement) as instance:
            for seed in range(first_seed, first_seed + 20):
                subject.run_and_check(instance, subject.requests(1, 2, seed=seed))

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(serve, (0, 100)))


@pytest.mark.parametrize("content", [None, b"not a model ("])
def test_a_missing_or_damaged_file_is_named(subject, tmp_path, content):
    (file,) = (each for each in subject.source.version_folder.iterdir() if each.suffix != ".bin")
    (tmp_path / "1").mkdir()
    if content:
        (tmp_path / "1" / file.name).write_bytes(content)
    with (
        pytest.raises(RepotoolError, match=file.name),
        loaded(replace(subject.source, folder=tmp_path), subject.placement),
    ):
        pass


@pytest.mark.gpu
def test_closing_a_pytorch_instance_returns_its_gpu_memory(tmp_path):
    torch = pytest.importorskip("torch")
    source = source_of(tmp_path, 'backend: "pytorch" ' + TENSORS)
    write_torchscript(source.version_folder, GPU)
    gc.collect()
    before = torch.cuda.memory_allocated()
    with loaded(source, GPU) as instance:
        instance.execute([request_for(source, INPUT__0=numbers(2, 0))])
        assert torch.cuda.memory_allocated() > before
    assert torch.cuda.memory_allocated() == before


def test_every_backend_is_under_contract():
    writers = {"onnxruntime": write_onnx, "pytorch": write_torchscript, "tensorrt": write_plan}
    writers |= {"openvino": write_openvino, "fil": write_forest, "python": write_python}
    # vllm takes text and has no tensors of its own to hold to this contract: see tests/llm/test_serving.py.
    assert {writers[name] for name in BACKENDS.keys() - {"vllm"}} <= {*ON_THE_CPU, *ON_A_GPU}


@pytest.mark.parametrize(
    ("backend", "file", "module", "extra"),
    [
        ("pytorch", "model.pt", "torch", "torch"),
        ("openvino", "model.xml", "openvino", "openvino"),
        ("fil", "xgboost.model", "treelite", "fil"),
    ],
)
def test_a_backend_that_is_not_installed_gives_the_install_command(tmp_path, monkeypatch, backend, file, module, extra):
    source = source_of(tmp_path, f'backend: "{backend}"')
    (source.version_folder / file).touch()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingDependencyError, match=rf'pip install "\.\[{extra}\]"'), loaded(source):
        pass


def test_an_unknown_backend_is_refused_with_a_way_forward(tmp_path):
    with pytest.raises(RepotoolError, match=r"'dali'.*--target triton"):
        find_backend(source_of(tmp_path, 'backend: "dali"').config)
