import base64
import json

import numpy as np
import pytest

from repotool.data.samples import read_sequences
from repotool.errors import RepotoolError
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import TensorSpec
from tests.support.samples import read_samples

IDS = TensorSpec("ids", DataType.INT64, (-1, -1))
X = TensorSpec("x", DataType.FP32, (-1, 2))
TEXT = TensorSpec("text", DataType.BYTES, (-1, 1))
GRID = TensorSpec("grid", DataType.INT32, (-1, -1, -1))
TWO_ROWS = [{"x": [1.5, 2]}, {"x": [3, -4]}]


def as_lists(samples):
    return [{name: array.tolist() for name, array in sample.items()} for sample in samples]


def read(path, *specs, batched=True, **options):
    samples = list(read_samples(path, specs, batched=batched, **options))
    assert all(
        sample[spec.name].dtype == spec.datatype.dtype for sample in samples for spec in specs if spec.name in sample
    )
    return as_lists(samples)


@pytest.fixture
def write(tmp_path):
    def write(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "x_0,x_1\n1.5,2\n3,-4\n"),
        ("a.csv", "Exported today\r\n\r\nlabel;X[1];X[0]\r\ncat;2;1,5\r\n;;\r\ndog;\N{MINUS SIGN}4;3\r\n"),
        ("a.csv", 'sep=|\nx|note\n"[1.5, 2]"|a,b\n3 -4|c\n'),
        ("a.csv", ",0,1\n0,1.5,2\n1,3,-4\n"),
        ("a.csv", "age, height\r1.5, 2\r3, -4"),
        ("a.csv", "1.5,2,\n3,-4,\n"),
        ("a.TSV", "x0\tx1\n1.5\t2\nx0\tx1\n3\t-4\n"),
        ("a.txt", "1.5 2\n\n3, -4\n"),
        ("a.jsonl", '{"X": [1.5, 2], "label": 1}\r\n\r\n[3, -4]\r\n'),
        ("a.json", '[{"x": [1.5, 2]}, {"x": [[3, -4]]}]'),
        ("a.json", '{"data": [{"x": [1.5, 2]}, {"x": {"content": [3, -4], "shape": [2]}}], "validation_data": [1]}'),
        ("a.json", '{"validation_data": [], "data": [[{"x": [1.5, 2]}], [{"x": [3, -4]}]]}'),
    ],
)
def test_every_spelling_gives_the_same_samples(write, name, text, encoding):
    assert read(write(name, text, encoding), X) == TWO_ROWS


@pytest.mark.parametrize("arrange", [np.array, np.asfortranarray, lambda rows: np.array(rows, ">f4")[:, None]])
def test_numpy_files_in_any_layout(tmp_path, arrange):
    array = arrange([row["x"] for row in TWO_ROWS])
    np.save(tmp_path / "a.npy", array)
    np.savez(tmp_path / "a.npz", array)
    np.savez_compressed(tmp_path / "b.npz", X=array, labels=[1, 2, 3])
    assert [read(tmp_path / name, X) for name in ("a.npy", "a.npz", "b.npz")] == [TWO_ROWS] * 3


def test_a_model_with_a_fixed_batch_gets_that_many_rows(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(10).reshape(5, 2))
    assert read(tmp_path / "a.npy", TensorSpec("x", DataType.FP32, (1, 2)), batched=False)[4] == {"x": [[8, 9]]}
    pairs = read(tmp_path / "a.npy", TensorSpec("x", DataType.FP32, (2, 2)), batched=False)
    assert pairs == [{"x": [[0, 1], [2, 3]]}, {"x": [[4, 5], [6, 7]]}]


def test_text_stays_text(write, tmp_path):
    expected = [{"text": ["=1+1; café, please".encode()]}, {"text": [b"007"]}]
    np.savez(tmp_path / "a.npz", text=["=1+1; café, please", "007"])
    assert read(tmp_path / "a.npz", TEXT) == expected
    assert read(write("a.txt", "=1+1; café, please\r\n007"), TEXT) == expected
    assert read(write("a.csv", 'Text\n"=1+1; café, please"\n007\n'), TEXT) == expected
    assert read(write("a.jsonl", '"=1+1; café, please"\n{"text": "007"}'), TEXT) == expected


def test_perf_analyzers_base64_shapes_and_sequences(write):
    def b64(data):
        return {"b64": base64.b64encode(data).decode()}

    step = {"grid": {"content": b64(np.arange(4, dtype="<i4").tobytes()), "shape": [2, 2]}, "text": b64(b"\2\0\0\0hi")}
    other = {"grid": [1, 2, 3], "text": ["x"]}
    path = write("a.json", json.dumps({"data": [[step, other], [other]]}, indent=1))
    sequences = read_sequences(path, [GRID, TEXT], batched=True, shapes={"grid": (3, 1)})
    first, second = {"grid": [[0, 1], [2, 3]], "text": [b"hi"]}, {"grid": [[1], [2], [3]], "text": [b"x"]}
    assert list(map(as_lists, sequences)) == [[first, second], [second]]


@pytest.mark.parametrize(
    ("name", "text", "specs", "message"),
    [
        ("a.jsonl", '{"ids": [1]}\n\n{"ids": [1.5]}', [IDS], "line 3: input 'ids' holds 1.5, which its type"),
        ("a.jsonl", '{"ids": [1]}\n{"ids": [1,]}', [IDS], "line 2: this is not JSON"),
        ("a.jsonl", '{"idz": [1], "x": [1, 2]}', [IDS, X], "Rename 'idz' to 'ids'"),
        ("a.jsonl", '{"ids": [1, null]}', [IDS], "holds None"),
        ("a.jsonl", '{"x": [1e60, 1]}', [X], "can't hold"),
        ("a.jsonl", '{"grid": [[1], [2, 3]]}', [GRID], "unequal lengths"),
        ("a.jsonl", '{"grid": [1, 2]}', [GRID], '"shape"'),
        ("a.jsonl", '{"x": {"b64": "AAA"}}', [X], "base64"),
        ("a.json", '{"data": [{"x": [1, 2]}', [X], "not JSON"),
        ("a.json", '{"data": []}', [X], "holds no samples"),
        ("a.csv", "x_0,x_1\n1,\n", [X], "line 2: input 'x' holds an empty cell"),
        ("a.csv", "x_0,x_1\n1,5,2\n", [X], "line 2: the row has 3 cells"),
        ("a.csv", 'ids\n"1,000"\n', [IDS], "ambiguous"),
        ("a.csv", 'text\n"open\nmore\n', [TEXT], "line 2: the quotes"),
        ("a.csv", "phrase\nhello\n", [TEXT], "no data for input 'text'; found 'phrase'"),
        ("a.txt", "hello there\n", [IDS], "tokenized"),
        ("a.txt", "1 2\n", [IDS, X], "names no input"),
        ("a.npz", "not a zip", [X], "not a .npz file"),
        ("a.npz", "version https://git-lfs.github.com/spec/v1", [X], "Git LFS"),
        ("a.xlsx", "", [X], "not a kind of input data"),
    ],
)
def test_faults_name_the_file_and_the_cause(write, name, text, specs, message):
    with pytest.raises(RepotoolError) as error:
        read(write(name, text), *specs)
    assert message in str(error.value)
    assert name in str(error.value)


def test_a_legacy_encoding_is_not_guessed(write):
    with pytest.raises(RepotoolError, match="line 2: the text is not UTF-8"):
        read(write("a.txt", "tea\ncafé\n", "cp1252"), TEXT)


def test_arrays_are_never_unpickled_and_must_agree(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, text=np.array([{}, {}]))
    with pytest.raises(RepotoolError, match="Python objects"):
        read(path, TEXT)
    np.savez(path, x=np.zeros((3, 2)), ids=np.zeros((2, 5), int))
    with pytest.raises(RepotoolError, match="different numbers of samples"):
        read(path, X, IDS)
    np.save(tmp_path / "a.npy", np.zeros((3, 2)))
    (tmp_path / "a.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-4])
    with pytest.raises(RepotoolError, match="cut short"):
        read(tmp_path / "a.npy", X)
