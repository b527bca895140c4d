"""Pairs of texts, images, labels, and requests of several rows."""

import io
import json

import numpy as np
import pytest

from perf.workload import InputChoice, ModelInterface, build_workload
from repotool.data.samples import read_examples
from repotool.data.synthetic import resolve_shapes, synthetic_samples
from repotool.errors import RepotoolError
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import TensorSpec

TEXT, PAIR, IMAGE = (TensorSpec(name, DataType.BYTES, (-1, 1)) for name in ("text", "text_pair", "image"))
OPTIONAL_PAIR = TensorSpec("text_pair", DataType.BYTES, (-1, 1), optional=True)
QUERY, PASSAGE = "where is the sea", "west, past the hills"
JPEG, PNG = b"\xff\xd8\xff photo", b"\x89PNG\r\n\x1a\n drawing"


def read(path, specs):
    examples = list(read_examples(path, specs, batched=True))
    return [
        ({name: array.item() for name, array in row.items()}, label)
        for each in examples
        for row, label in zip(each.rows, each.labels, strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "content", "label"),
    [
        ("a.csv", f'text,text_pair\n{QUERY},"{PASSAGE}"\n', None),
        ("a.csv", f'id,Passage,Query,Label\n7,"{PASSAGE}",{QUERY},1\n', "1"),
        ("a.csv", f"query;text\n{QUERY};{PASSAGE}\n", None),
        ("a.csv", f'{QUERY},"{PASSAGE}"\n', None),
        ("a.tsv", f"sentence1\tsentence2\tlabel\n{QUERY}\t{PASSAGE}\t\n", None),
        ("a.txt", f"{QUERY}\t{PASSAGE}\n", None),
        ("a.jsonl", json.dumps({"question": QUERY, "answer": PASSAGE, "label": 0}), "0"),
        ("a.jsonl", json.dumps([QUERY, PASSAGE]), None),
        ("a.json", json.dumps([[QUERY, PASSAGE]]), None),
    ],
)
def test_pairs_as_people_save_them(tmp_path, name, content, label):
    (tmp_path / name).write_text(content)
    assert read(tmp_path / name, [TEXT, PAIR]) == [({"text": QUERY.encode(), "text_pair": PASSAGE.encode()}, label)]


@pytest.mark.parametrize("specs", [[TEXT], [TEXT, OPTIONAL_PAIR]])
@pytest.mark.parametrize("titles", ["idx,sentence", "positive,review", "answer,text"])
def test_a_lone_column_of_text_may_have_another_title(tmp_path, specs, titles):
    (tmp_path / "a.csv").write_text(f"{titles},label\n0,fine,positive\n")
    assert read(tmp_path / "a.csv", specs) == [({"text": b"fine"}, "positive")]


@pytest.mark.parametrize(
    ("name", "content", "specs", "cause"),
    [
        ("a.csv", "left,right\na,b\n", [TEXT, PAIR], "no data for input 'text'"),
        ("a.csv", "query,passage,answer\na,b,c\n", [TEXT, PAIR], "no data for input 'text'"),
        ("a.csv", "query,passage\na,b\n", [TEXT], "no data for input 'text'"),
        ("a.csv", "query,label\na,1\n", [TEXT, PAIR], "no data for input 'text_pair'"),
        ("a.txt", "only one text\n", [TEXT, PAIR], "line 1: the model takes a pair"),
        ("a.jsonl", '{"text": ["a", "b"], "text_pair": ["c", "d", "e"]}', [TEXT, PAIR], "2 for 'text' and 3 for"),
    ],
)
def test_a_doubt_about_which_text_is_which_is_refused(tmp_path, name, content, specs, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(RepotoolError, match=cause):
        read(tmp_path / name, specs)


def test_a_query_with_its_passages_is_one_request(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text(json.dumps({"query": "q", "passages": ["a", "b", "c"], "labels": [0, 1, 0]}))
    assert [label for _, label in read(path, [TEXT, PAIR])] == ["0", "1", "0"]

    def requests(most, rows=1):
        model = ModelInterface("rerank", "", [TEXT, PAIR], [], True, most, False)
        return build_workload(model, InputChoice(path, rows=rows), {}).sequences[0]

    [request] = requests(8)
    assert (request["text"].tolist(), request["text_pair"].tolist()) == ([[b"q"]] * 3, [[b"a"], [b"b"], [b"c"]])
    assert [len(each["text"]) for each in requests(2, rows=2)] == [2, 2]
    with pytest.raises(RepotoolError, match="a request of 3 rows, and 'rerank' takes 2"):
        requests(2)


def test_a_folder_of_images(tmp_path, caplog):
    files = {"cat/a.JPG": JPEG, "cat/._a.JPG": b"", "dog/b.png": PNG, "c.jpeg": JPEG, "d.webp": b""}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    with caplog.at_level("INFO", "repotool.data"):
        assert read(tmp_path, [IMAGE]) == [({"image": JPEG}, None), ({"image": JPEG}, "cat"), ({"image": PNG}, "dog")]
    assert "skipped 1 file of another kind, such as d.webp" in caplog.text
    with pytest.raises(RepotoolError, match="holds images, and this model takes tensors"):
        read(tmp_path, [TensorSpec("x", DataType.FP32, (-1, 3))])
    (tmp_path / "e.jpg").write_text("<html>")
    with pytest.raises(RepotoolError, match=r"e\.jpg is neither"):
        read(tmp_path, [IMAGE])


def test_labels_beside_arrays(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.float32([[1], [2]]), labels=[5, 6])
    assert read(tmp_path / "a.npz", [TensorSpec("x", DataType.FP32, (-1, 1))]) == [({"x": 1}, "5"), ({"x": 2}, "6")]


def test_a_made_up_image_can_be_decoded():
    sample = next(synthetic_samples([IMAGE], resolve_shapes([IMAGE], True, {})))
    assert np.asarray(pytest.importorskip("PIL.Image").open(io.BytesIO(sample["image"].item()))).std() > 0
