import itertools

import pytest

from repotool.data.synthetic import parse_shape_ranges, resolve_shapes, synthetic_samples
from repotool.errors import RepotoolError
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import TensorSpec

ENCODER = [TensorSpec(name, DataType.INT64, (-1, -1)) for name in ("input_ids", "attention_mask", "token_type_ids")]


def samples(specs, *shapes, limits=None):
    resolved = resolve_shapes(specs, True, parse_shape_ranges(shapes))
    return list(itertools.islice(synthetic_samples(specs, resolved, limits), 100))


def test_ids_stay_inside_their_table_and_masks_are_ones():
    drawn = samples(ENCODER, "input_ids:4-6", limits={"input_ids": 50})
    assert {int(value) for sample in drawn for value in sample["input_ids"]} == set(range(50))
    assert {len(sample["input_ids"]) for sample in drawn} == {4, 5, 6}
    assert all(sample["attention_mask"].tolist() == [1] * len(sample["input_ids"]) for sample in drawn)
    assert not any(sample["token_type_ids"].any() for sample in drawn)


def test_without_the_graph_ids_are_safe_for_any_table():
    assert max(sample["input_ids"].max() for sample in samples(ENCODER, "input_ids:8")) == 1


@pytest.mark.parametrize("datatype", DataType)
def test_every_type_is_made(datatype):
    array = samples([TensorSpec("in:0", datatype, (-1, 2, -1))], "in:0:2,3")[0]["in:0"]
    assert (array.dtype, array.shape) == (datatype.dtype, (2, 3))


@pytest.mark.parametrize(
    ("shapes", "said"),
    [
        ([], "--shape input_ids:128 --shape attention_mask:128"),
        (["input_ids:1,128"], "without the batch axis"),
        (["ids:128"], "The inputs are: input_ids"),
        (["input_ids"], "Write NAME:D1,D2"),
    ],
)
def test_a_wrong_shape_says_what_to_write(shapes, said):
    with pytest.raises(RepotoolError, match=said):
        samples(ENCODER, *shapes)
