import numpy as np
import pytest

from tests.support.cli import program_or_skip
from tests.support.model_files import config_of, strict_faults
from tests.support.served_models import Client
from tests.support.server import running_server


@pytest.fixture
def python_model(init):
    def write(name, inputs, outputs, *flags):
        described = [word for each in inputs for word in ("--input", each)]
        described += [word for each in outputs for word in ("--output", each)]
        init("--scaffold", "python", "--name", name, *described, *flags)

    return write


@pytest.fixture
def ensemble(init):
    def write(*steps, flags=(), status=0, name="all", kind="ensemble"):
        words = [word for step in steps for word in ("--step", step)]
        return init("--scaffold", kind, "--name", name, *words, *flags, status=status)

    return write


def maps(repository):
    steps = config_of(repository / "all").ensemble_scheduling.step
    return [(dict(step.input_map), dict(step.output_map)) for step in steps]


@pytest.mark.parametrize("server_name", ["embedded", pytest.param("tritonserver", marks=pytest.mark.integration)])
def test_every_scaffold_validates_clean_and_answers(init, python_model, ensemble, repository, server_name):
    options = {} if server_name == "embedded" else {"command": [program_or_skip(server_name)]}
    init("--scaffold", "python", "--name", "echo")
    init("--scaffold", "sequence", "--name", "total")
    python_model("words", ['a "text":string:1', "x:FP32:4"], ["y:FP32:4", "ids:INT64:-1", "tag:string:2"])
    python_model("unbatched", ["rows:FP32:-1,4"], ["same:FP32:-1,4"], "--max-batch-size", 0)
    ensemble("words", "echo", "echo", name="chain")
    ensemble("words", "echo", name="calls", kind="bls")
    ensemble("echo", "unbatched", name="mixed")
    assert strict_faults(repository) == []

    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    with running_server(repository, **options) as server:
        client = Client(server, "grpc")
        assert client.infer("echo", {"INPUT0": x}).as_numpy("OUTPUT0").tolist() == x.tolist()
        assert client.infer("mixed", {"INPUT0": x}).as_numpy("same").tolist() == x.tolist()
        for model, output in (("chain", "echo_OUTPUT0"), ("calls", "OUTPUT0")):
            result = client.infer(model, {'a "text"': np.array([[b"a"], [b"b"]], object), "x": x})
            assert result.as_numpy(output).tolist() == x.tolist()
            assert (result.as_numpy("ids").shape, result.as_numpy("tag").shape) == ((2, 1), (2, 2))

        def total(sequence, **flags):
            return client.infer("total", {"INPUT0": x[1:]}, sequence_id=sequence, **flags).as_numpy("OUTPUT0")[0, 0]

        assert [total(1, sequence_start=True), total(2, sequence_start=True), total(1)] == [4, 4, 8]
        assert [total(1, sequence_end=True), total(1, sequence_start=True), total(2)] == [12, 4, 8]


def test_steps_are_wired_by_name_before_type(python_model, ensemble, repository):
    python_model("tokenizer", ["text:string:1"], ["mask:INT64:-1", "ids:INT64:-1"], "--max-batch-size", 8)
    python_model("encoder", ["ids:INT64:-1", "mask:INT64:-1"], ["hidden:FP32:-1,4"])
    python_model("pool", ["states:FP32:-1,4", "mask:INT64:-1", "text:string:1"], ["vector:FP32:4"])
    assert "pool.states is fed by encoder.hidden" in ensemble("tokenizer", "encoder", "pool")
    assert [inputs for inputs, _ in maps(repository)] == [
        {"text": "text"},
        {"ids": "ids", "mask": "mask"},
        {"states": "hidden", "mask": "mask", "text": "text"},
    ]
    config = config_of(repository / "all")
    assert ([each.name for each in (*config.input, *config.output)], config.max_batch_size) == (["text", "vector"], 8)
    assert (repository / "all" / "1" / ".gitkeep").exists() and strict_faults(repository) == []


def test_an_ambiguous_wire_is_asked_for(python_model, ensemble, repository):
    python_model("first", ["x:FP32:4"], ["a:FP32:4", "b:FP32:4"])
    python_model("second", ["c:FP32:4", "d:FP32:4"], ["y:FP32:4"])
    assert "--connect second.c=first.a" in ensemble("first", "second", status=2)
    assert "Did you mean 'first.b'" in ensemble("first", "second", flags=["--connect", "second.c=first.bb"], status=2)
    ensemble("first", "second", flags=["--connect", "second.c=first.b"])
    assert maps(repository)[1][0] == {"c": "b", "d": "a"}


def test_namesakes_that_disagree_are_both_named(python_model, ensemble):
    python_model("first", ["x:FP32:4"], ["ids:INT32:8"])
    python_model("second", ["ids:INT64:8"], ["y:FP32:4"])
    assert "second.ids takes INT64 [-1, 8], but first.ids is INT32 [-1, 8]" in ensemble("first", "second", status=2)


def test_steps_must_exist_and_take_the_batch(python_model, ensemble):
    python_model("first", ["x:FP32:4"], ["y:FP32:4"], "--max-batch-size", 4)
    assert "Did you mean 'first'" in ensemble("frist", status=2)
    assert "--step" in ensemble(status=2)
    assert "first takes, 4" in ensemble("first", flags=["--max-batch-size", 8], status=2)
