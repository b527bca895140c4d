import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from analyzer.golden.cases import Case, CaseStep, Goldens
from analyzer.golden.contract import find_breaks
from analyzer.golden.reading import GoldenFile
from analyzer.golden.seeded import Seeded
from analyzer.golden.writing import write_goldens
from perf.workload import ModelInterface
from repotool.errors import RepotoolError
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import TensorSpec
from repotool.tensors.wire import encode_tensor

X, Y = TensorSpec("x", DataType.FP32, (-1, 2)), TensorSpec("y", DataType.BYTES, (-1, 1))
MODEL = ModelInterface("m", "", [X], [Y], True, 8, False)
BY_HAND = '{\n"cases": [\n\n{"name": "naïve", "inputs": {"x": [1, 2.5]}, "outputs": {"y": "=cat"}}\n]\n}\n'


def read(folder, content):
    (folder / "golden.json").write_bytes(content if isinstance(content, bytes) else content.encode())
    return GoldenFile(folder / "golden.json").read(MODEL)


def write(folder, array):
    spec = TensorSpec("y", DataType.from_dtype(array.dtype), (-1,) * array.ndim)
    model = replace(MODEL, outputs=[spec])
    step = CaseStep({"x": np.ones((1, 2), np.float32)}, [{"y": array}])
    return write_goldens(folder / "golden.json", Goldens([Case("c", [step])], model))


@st.composite
def tensors(draw):
    datatype = draw(st.sampled_from(DataType))
    shape = draw(st.sampled_from([(), (1,), (2, 3), (1, 0), (1, 40), (3, 200)]))
    random, count = np.random.default_rng(draw(st.integers(0, 99))), int(np.prod(shape))
    if datatype is DataType.BYTES:
        pool = draw(st.lists(st.binary(max_size=4) | st.text(max_size=4).map(str.encode), min_size=1, max_size=3))
        return np.array([pool[index % len(pool)] for index in range(count)], object).reshape(shape)
    if datatype is DataType.BOOL:
        return np.asarray(random.random(shape) < 0.5)
    return np.frombuffer(random.bytes(count * datatype.element_size), datatype.dtype).reshape(shape)


@pytest.mark.filterwarnings("ignore:invalid value")
@given(tensors())
def test_every_tensor_comes_back_as_it_was(tmp_path_factory, array):
    path = write(tmp_path_factory.mktemp("golden"), array)[0]
    json.loads(path.read_text(), parse_constant=pytest.fail)
    back = GoldenFile(path).read(MODEL).cases[0].steps[0].responses[0]["y"]
    assert (back.dtype, back.shape) == (array.dtype, array.shape)
    if DataType.from_dtype(array.dtype).is_float:
        np.testing.assert_array_equal(back.astype(float), array.astype(float))
    else:
        assert encode_tensor(back) == encode_tensor(array)


def test_a_seed_always_gives_the_same_values():
    """Stored files depend on it. SHAKE-128 of "1" starts with these two little-endian numbers."""
    assert Seeded((2,), 1, 0, 65536).values(DataType.UINT16).tolist() == [45035, 52572]


def test_one_changed_value_changes_one_line(tmp_path):
    array = np.linspace(0, 1, 100, dtype=np.float32)[None]
    before = write(tmp_path, array)[0].read_text().splitlines()
    array[0, 50] = 7
    after = write(tmp_path, array)[0].read_text().splitlines()
    assert sum(left != right for left, right in zip(before, after, strict=True)) == 1


def test_a_lost_or_stale_archive_is_named(tmp_path):
    path, archive = write(tmp_path, np.ones((1, 1000), np.float32))
    stale = archive.read_bytes()
    write(tmp_path, np.zeros((1, 1000), np.float32))
    for content in (stale, b"version https://git-lfs.github.com/spec/v1\n"):
        archive.write_bytes(content)
        with pytest.raises(RepotoolError, match=r"can't be read from .*golden\.npz"):
            GoldenFile(path)
    archive.unlink()
    with pytest.raises(RepotoolError, match="which is missing"):
        GoldenFile(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_by_hand_reads_alike_however_it_was_saved(tmp_path, encoding, newline):
    (case,) = read(tmp_path, BY_HAND.replace("\n", newline).encode(encoding)).cases
    (step,) = case.steps
    assert (case.name, step.inputs["x"].tolist(), step.responses[0]["y"].tolist()) == ("naïve", [[1, 2.5]], [[b"=cat"]])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"outputs"', '"Outputs"', "unknown key 'Outputs'. Did you mean 'outputs'"),
        ('"y"', '"Y"', "output 'Y' is not one of the model's. Did you mean 'y'"),
        ("[1, 2.5]", "[1; 2.5]", r"golden.json:4:\d+: this is not JSON"),
        ("[1, 2.5]", "[1, 2, 5]", r"has shape \[1, 3\], and the model takes \[-1, 2\]"),
        ("[1, 2.5]", '["1,5", 2]', "holds '1,5', but its type is FP32"),
        ("[1, 2.5]", '{"shape": [9999999, 9999999], "seed": 1}', "Give real sizes"),
        ("[1, 2.5]", '{"shape": [1, 2], "data": [1]}', "does not hold 2 values"),
        ('"x": [1, 2.5]', "", "has no input 'x'"),
        ('"name": "naïve"', '"outputs": {}', "'outputs' twice"),
        ('"cases"', '"format_version": 2, "cases"', "format_version 2"),
        ('"cases"', '"compare": {"y": {"cosine": 0.9}}, "cases"', "its type is BYTES"),
        ('"cases"', '"compare": {"z": {"exact": true}}, "cases"', "'z', which is no output"),
    ],
)
def test_a_slip_is_named(tmp_path, old, new, message):
    with pytest.raises(RepotoolError) as caught:
        read(tmp_path, BY_HAND.replace(old, new))
    assert caught.match("golden.json") and caught.match(message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": [replace(X, name="z")]}, "Input 'x' is now named 'z'."),
        ({"inputs": [replace(X, datatype=DataType.FP16)]}, "Input 'x' is now FP16, and was FP32."),
        ({"inputs": [replace(X, shape=(1, 2))]}, "Input 'x' now has shape [1, 2], and had [-1, 2]."),
        ({"inputs": [X, replace(X, name="z")]}, "Input 'z' is now required, and clients may not send it."),
        ({"outputs": []}, "Output 'y' is gone."),
        ({"outputs": [replace(Y, shape=(-1, -1))]}, "Output 'y' now has shape [-1, -1], and had [-1, 1]."),
        ({"max_batch_size": 4}, "A request may now hold 4 rows at most, down from 8."),
        ({"decoupled": True}, "Answers now come as a stream."),
        ({"stateful": True}, "Requests now belong to sequences."),
    ],
)
def test_what_breaks_clients(change, message):
    assert find_breaks(MODEL, replace(MODEL, **change)) == [message]


def test_a_wider_contract_breaks_nobody():
    inputs = [replace(X, shape=(-1, -1)), replace(X, name="z", optional=True)]
    assert not find_breaks(MODEL, replace(MODEL, inputs=inputs, outputs=[Y, replace(Y, name="w")], max_batch_size=16))
