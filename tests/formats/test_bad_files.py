"""Whatever a file holds, a reader returns a signature or raises a ModelFileError."""

import contextlib
import io
import os
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from repotool.authoring.drafting import draft_model
from repotool.errors import RepotoolError
from repotool.formats import errors
from repotool.formats.archive import LARGEST_MEMBER
from repotool.formats.reading import read_signature
from repotool.formats.signature import ModelFormat
from repotool.inspection.files import file_lines
from tests.support.model_files import node, value, write_onnx

EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 3), st.binary(max_size=3)), min_size=1, max_size=4)


def edited(content, edits):
    for place, removed, added in edits:
        start = int(place * len(content))
        content = content[:start] + added + content[start + removed :]
    return content


def overwritten(content, edits):
    """Lengths stay as they were, so that the damage gets past a format's framing."""
    return edited(content, [(place, len(added), added) for place, _, added in edits])


def read_and_draft(path, expected=None):
    with contextlib.suppress(errors.ModelFileError):
        list(file_lines(read_signature(path, expected)))
    with contextlib.suppress(RepotoolError):
        draft_model(path)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


@settings(max_examples=150)
@given(st.binary(max_size=200), st.sampled_from([None, *ModelFormat]))
def test_random_bytes(scratch, content, expected):
    (scratch / "model.onnx").write_bytes(content)
    read_and_draft(scratch / "model.onnx", expected)


@pytest.mark.parametrize(
    "name",
    ["by_tracing.onnx", "network.xml", "classifier.json", "classifier.ubj", "binary.txt", "traced.pt", "exported.pt2"],
)
@settings(max_examples=60)
@given(edits=EDITS, damage=st.sampled_from([edited, overwritten]))
def test_damaged_files(files, scratch, name, edits, damage):
    (scratch / name).write_bytes(damage((files / name).read_bytes(), edits))
    read_and_draft(scratch / name)


@pytest.mark.parametrize(
    ("name", "member"),
    [("traced.pt", ".py"), ("traced.pt", "/data.pkl"), ("traced.pt", "inputs.pkl"), ("exported.pt2", "model.json")],
)
@settings(max_examples=60)
@given(edits=EDITS)
def test_damaged_members_of_a_sound_archive(files, scratch, name, member, edits):
    with zipfile.ZipFile(files / name) as source, zipfile.ZipFile(scratch / name, "w") as copy:
        for each in source.namelist():
            copy.writestr(each, edited(source.read(each), edits) if each.endswith(member) else source.read(each))
    read_and_draft(scratch / name)


@settings(max_examples=100)
@given(
    operator=st.sampled_from(
        ["Reshape", "Gather", "Concat", "Conv", "LSTM", "Slice", "If", "TopK", "Split", "Made up"]
    ),
    operands=st.lists(st.sampled_from(["x", "w", "", "absent"]), max_size=4),
    weights=st.lists(st.integers(-3, 3), max_size=3),
)
def test_senseless_graphs(scratch, operator, operands, weights):
    tensors = [value("x", ["n", 4])], [value("y", ["a", "b"])]
    nodes = [node(operator, operands, ["y"])]
    read_and_draft(write_onnx(scratch / "graph.onnx", nodes, *tensors, {"w": np.array(weights, np.int64)}))


@pytest.mark.parametrize(
    ("content", "kind", "words"),
    [
        (b"", errors.DamagedFileError, "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", errors.LfsPointerError, "Git LFS"),
        (b"just some notes\n", errors.WrongFormatError, "not an ONNX model"),
        (b"<!DOCTYPE html><html>", errors.WrongFormatError, "web page"),
        (b'\x20\0\0\0\0\0\0\0{"weight"', errors.WrongFormatError, "safetensors"),
        (b"\x80\x04\x95", errors.WrongFormatError, "pickle"),
    ],
)
def test_says_what_it_found_instead(tmp_path, content, kind, words):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(kind, match=words):
        read_signature(tmp_path / "model.onnx")


def test_a_pipe_and_a_loop_of_links_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe.onnx")
    (tmp_path / "loop.onnx").symlink_to("loop.onnx")
    for name in ("pipe.onnx", "loop.onnx"):
        with pytest.raises(errors.MissingFileError):
            read_signature(tmp_path / name)


@pytest.mark.parametrize(("stated", "kind"), [(None, errors.LimitError), (100, errors.DamagedFileError)])
def test_a_zip_that_expands_past_the_limit(tmp_path, stated, kind):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("m/models/model.json", bytes(LARGEST_MEMBER + 1))
        archive.filelist[0].file_size = stated or LARGEST_MEMBER + 1
    (tmp_path / "model.pt2").write_bytes(buffer.getvalue())
    with pytest.raises(kind):
        read_signature(tmp_path / "model.pt2")


def test_xml_entities_are_refused(tmp_path):
    (tmp_path / "model.xml").write_text(
        '<?xml version="1.0"?><!DOCTYPE net [<!ENTITY a "aa">]><net version="11">&a;</net>'
    )
    with pytest.raises(errors.DamagedFileError, match="entities"):
        read_signature(tmp_path / "model.xml")
