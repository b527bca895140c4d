import subprocess
import sys

import pytest
from google.protobuf import json_format, text_format
from hypothesis import given, settings
from hypothesis import strategies as st

from repotool.config import ModelConfig, config_from_json, config_to_json, parse_config, render_config
from repotool.config.document import parse_document
from repotool.config.text import decode_config_text, encode_config_text
from repotool.errors import RepotoolError
from tests.config.spellings import UNLIKE_PYTHON
from tests.config.strategies import any_config, joined, randoms, tokens_of

STRAYS = [*"{}[]<>:,;", "1", "-1", "1.5", "true", "TYPE_FP32", '"a"', "name", "dims", "input", "key", "value", "9" * 20]


def protobuf_reading(text):
    try:
        return text_format.Parse(text, ModelConfig())
    except (text_format.ParseError, ValueError):
        return None


def our_reading(text):
    document = parse_document(text)
    return None if document.problems else document.config


@settings(max_examples=200)
@given(randoms)
def test_every_spelling_of_a_config_is_read(chance):
    config = any_config(chance)
    assert parse_config(joined(tokens_of(config, chance), chance)) == config


@settings(max_examples=1000)
@given(randoms)
def test_the_parser_accepts_just_what_protobufs_does(chance):
    tokens = list(tokens_of(any_config(chance), chance))
    at = chance.randint(0, len(tokens))
    tokens[at : at + chance.randint(0, 2)] = chance.sample(STRAYS + tokens, chance.randint(0, 2))
    text = joined(tokens, chance)
    assert our_reading(text) == protobuf_reading(text), text


@pytest.mark.filterwarnings("ignore:invalid escape")
@pytest.mark.parametrize(("text", "triton_accepts"), UNLIKE_PYTHON.items())
def test_where_tritons_parser_differs_from_pythons_we_follow_triton(text, triton_accepts):
    assert (our_reading(text) is not None) == triton_accepts
    assert (protobuf_reading(text) is not None) != triton_accepts


@given(randoms)
def test_text_and_json_forms_round_trip(chance):
    config = any_config(chance)
    assert protobuf_reading(render_config(config)) == config
    assert config_from_json(config_to_json(config)) == config
    assert json_format.ParseDict(config_to_json(config), ModelConfig()) == config


def test_json_is_in_tritons_form():
    form = config_to_json(parse_config("input { dims: -1 } dynamic_batching { priority_queue_policy { key: 2 } }"))
    assert form["input"][0]["dims"] == [-1]
    assert form["input"][0]["data_type"] == "TYPE_INVALID"
    assert form["dynamic_batching"]["priority_queue_policy"]["2"]["default_timeout_microseconds"] == 0
    assert form["max_batch_size"] == 0
    assert "sequence_batching" not in form


@pytest.mark.parametrize("content", ["[]", "{", '{"max_batch": 1}', '{"input": 3}'])
def test_bad_json_is_refused(content):
    with pytest.raises(RepotoolError, match="not understood"):
        config_from_json(content)


def test_every_fault_is_found_at_its_place():
    text = 'name = "m"\ninput [ {\n  dim: [ 1 2 ]\n  data_type: FP32\n}, ]\nmax_batch_size: ${size}\n'
    document = parse_document(text)
    places = [document.position(problem.span.start) for problem in document.problems]
    assert places == [(1, 6), (3, 3), (3, 11), (4, 14), (5, 2), (6, 17)]


def test_bytes_that_are_not_utf8_survive():
    assert encode_config_text(decode_config_text(b"# \xe9\xff\r\n")) == b"# \xe9\xff\r\n"


@given(st.text(alphabet="ab_1.e-x{}[]<>:,;\"'\\#/*$ \n\0\u201c\u00a0", max_size=40))
def test_no_text_makes_the_parser_raise(text):
    document = parse_document(text)
    assert document.problems or document.config == protobuf_reading(text)


def test_the_schema_is_tritonclients_and_loads_without_grpc_or_numpy():
    code = (
        "import sys, repotool.commands.validate_run, repotool.config as ours\n"
        "assert not {'grpc', 'numpy', 'onnx', 'rich'} & set(sys.modules)\n"
        "from tritonclient.grpc import model_config_pb2\n"
        "assert model_config_pb2.ModelConfig is ours.ModelConfig\n"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_json_form_quotes_the_numbers_that_triton_quotes():
    text = "sequence_batching { state { dims: 1 initial_state { dims: 1 } } }"
    (state,) = config_to_json(parse_config(text))["sequence_batching"]["state"]
    assert (state["dims"], state["initial_state"][0]["dims"]) == ([1], ["1"])
