"""What init writes for any model validates clean, and serves."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

from repotool.authoring.drafting import draft_model
from repotool.authoring.layout import contents_of, install
from repotool.tensors.datatypes import DataType
from tests.support.model_files import config_of, node, strict_faults, value, write_onnx
from tests.support.served_models import Client
from tests.support.server import running_server

NAMES = st.text('abXY_:/ ."\\#{}$\n0\N{LATIN SMALL LETTER E WITH ACUTE}', min_size=1, max_size=6)
# ONNX Runtime's Python interface can't pass BF16.
TYPES = st.sampled_from([datatype for datatype in DataType if datatype is not DataType.BF16])
AXES = st.sampled_from([1, 3, None, "length", "a\nb"])


@st.composite
def tensor_lists(draw):
    first_axis = draw(st.sampled_from(["batch", "N", None, "unk__0", "rows", 2]))
    shapes = st.lists(AXES, max_size=2).map(lambda axes: [first_axis, *axes])
    shapes = draw(st.sampled_from([shapes, shapes, st.lists(AXES, max_size=2)]))
    return draw(st.lists(st.tuples(NAMES, TYPES, shapes), min_size=1, max_size=3, unique_by=lambda each: each[0]))


def write_echo(path, tensors, vague_outputs, overridable):
    inputs, outputs, nodes = [], [], []
    for name, datatype, shape in tensors:
        element_type = helper.np_dtype_to_tensor_dtype(datatype.dtype)
        declared = [f"Identity_dim_{axis}" for axis in range(len(shape))] if vague_outputs else shape
        inputs.append(value(name, shape, element_type))
        outputs.append(value(f"echo {name}", declared, element_type))
        nodes.append(node("Identity", [name], [f"echo {name}"]))
    inputs += [value("weight", [2])] * overridable
    return write_onnx(path, nodes, inputs, outputs, {"weight": np.ones(2, np.float32)})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_server(tmp_path_factory.mktemp("generated"), "--model-control-mode=explicit") as running:
        yield running


numbers = itertools.count()


@settings(max_examples=60)
@given(tensors=tensor_lists(), vague_outputs=st.booleans(), overridable=st.booleans())
def test_validates_clean_and_serves(server, tmp_path_factory, tensors, vague_outputs, overridable):
    name = f"model{next(numbers)}"
    path = write_echo(tmp_path_factory.mktemp("source") / "m.onnx", tensors, vague_outputs, overridable)
    install(contents_of(draft_model(path, name), server.repository))
    assert strict_faults(server.repository / name) == []

    config, client = config_of(server.repository / name), Client(server, "grpc")
    arrays = {}
    for (tensor, datatype, _), entry in zip(tensors, config.input, strict=True):
        shape = [2] * bool(config.max_batch_size) + [2 if size == -1 else size for size in entry.dims]
        counts = np.arange(np.prod(shape)).reshape(shape)
        arrays[tensor] = counts.astype("S" if datatype is DataType.BYTES else datatype.dtype).astype(datatype.dtype)
    client.triton.load_model(name)
    result = client.infer(name, arrays)
    client.triton.unload_model(name)
    for tensor, array in arrays.items():
        assert result.as_numpy(f"echo {tensor}").tolist() == array.tolist()
