"""Gathering requests into a batch, and scattering its outputs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embedded_server.backends.layout import BatchLayout
from embedded_server.errors import ServerError
from embedded_server.messages import Request
from repotool.config import parse_config

RAGGED = 'max_batch_size: 8 input { name: "x" data_type: TYPE_INT64 dims: [-1, 2] allow_ragged_batch: true }'


def allocate(name, shape, dtype):
    return np.empty(shape, dtype)


def requests_of(*shapes):
    arrays = [100 * n + np.arange(np.prod(shape)).reshape(shape) for n, shape in enumerate(shapes)]
    return [Request("m", {"x": array}, None, rows=len(array)) for array in arrays]


def layout_of(config):
    return BatchLayout(parse_config(config))


@given(st.lists(st.integers(1, 4), min_size=1, max_size=6), st.integers(1, 3))
def test_scattering_undoes_gathering_through_a_reshape(row_counts, length):
    tensor = '{ name: "x" data_type: TYPE_INT64 dims: [-1, 6] reshape { shape: [-1, 2, 3] } }'
    layout = layout_of(f"max_batch_size: 32 input {tensor} output {tensor}")
    requests = requests_of(*[(rows, length, 6) for rows in row_counts])
    batch = layout.gather(requests, allocate)
    assert batch["x"].shape == (sum(row_counts), length, 2, 3)
    for request, response in zip(requests, layout.scatter(requests, batch), strict=True):
        np.testing.assert_array_equal(response.outputs["x"], request.inputs["x"], strict=True)


def test_tensors_are_copied_once_into_the_runtimes_buffer_and_never_on_the_way_out():
    layout, buffer = layout_of("max_batch_size: 8"), np.empty((3, 2), np.int64)
    requests = requests_of((1, 2), (2, 2))
    assert layout.gather(requests, lambda *_: buffer)["x"] is buffer
    assert layout.gather(requests[:1], allocate)["x"] is requests[0].inputs["x"]
    assert all(each.outputs["x"].base is buffer for each in layout.scatter(requests, {"x": buffer}))


def test_an_empty_reshape_leaves_only_the_batch_axis():
    tensor = '{ name: "x" data_type: TYPE_INT64 dims: 1 reshape { } }'
    layout, requests = layout_of(f"max_batch_size: 8 input {tensor} output {tensor}"), requests_of((2, 1), (1, 1))
    batch = layout.gather(requests, allocate)
    assert batch["x"].tolist() == [0, 1, 100]
    assert [each.outputs["x"].tolist() for each in layout.scatter(requests, batch)] == [[[0], [1]], [[100]]]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("BATCH_ELEMENT_COUNT", [6, 4]),
        ("BATCH_ACCUMULATED_ELEMENT_COUNT", [6, 10]),
        ("BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO", [0, 6, 10]),
        ("BATCH_MAX_ELEMENT_COUNT_AS_SHAPE", [0] * 6),
        ("BATCH_ITEM_SHAPE", [[3, 2], [1, 2], [1, 2]]),
        ("BATCH_ITEM_SHAPE_FLATTEN", [3, 2, 1, 2, 1, 2]),
    ],
)
def test_batch_inputs_describe_a_ragged_batch(kind, expected):
    layout = layout_of(
        f'{RAGGED} batch_input {{ kind: {kind} target_name: "n" data_type: TYPE_INT32 source_input: "x" }}'
    )
    batch = layout.gather(requests_of((1, 3, 2), (2, 1, 2)), allocate)
    assert batch["x"].tolist() == [0, 1, 2, 3, 4, 5, 100, 101, 102, 103]
    assert (batch["n"].tolist(), batch["n"].dtype) == (expected, np.int32)


def test_a_batch_output_has_its_own_dims_with_its_sources_variable_sizes():
    output = 'output { name: "y" data_type: TYPE_INT64 dims: [-1, 2, 3] }'
    layout = layout_of(f'{RAGGED} {output} batch_output {{ target_name: "y" source_input: "x" }}')
    requests = requests_of((1, 3, 2), (2, 1, 2))
    responses = layout.scatter(requests, {"y": layout.gather(requests, allocate)["x"].repeat(3)})
    tripled = [each.inputs["x"][..., None].repeat(3, axis=-1).tolist() for each in requests]
    assert [each.outputs["y"].tolist() for each in responses] == tripled


def test_a_ragged_input_is_flattened_also_without_batches():
    layout = layout_of(RAGGED.replace("max_batch_size: 8", ""))
    assert layout.gather(requests_of((3, 2)), allocate)["x"].shape == (6,)


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (np.zeros((4, 2), np.int64), "needs a first axis of 3"),
        (np.array(0), "needs a first axis of 3"),
        (np.zeros((3, 2), np.float32), "expects datatype TYPE_INT64 for output 'y', model provides TYPE_FP32"),
    ],
)
def test_an_output_that_does_not_fit_is_never_handed_out(output, cause):
    layout = layout_of('max_batch_size: 8 output { name: "y" data_type: TYPE_INT64 dims: 2 }')
    with pytest.raises(ServerError, match=cause):
        layout.scatter(requests_of((1, 2), (2, 2)), {"y": output})
