"""`perf`, given command lines that were written for perf_analyzer."""

import csv
import json
import subprocess

import numpy as np
import pytest

from perf.arrivals import read_replay
from perf.commands.perf_analyzer import translate
from perf.workload import InputChoice, ModelInterface, build_workload
from repotool.errors import RepotoolError
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import TensorSpec
from tests.support.cli import program_or_skip, run_repotool
from tests.support.server import running_server
from tests.support.sleepy_models import write_sleepy

INPUTS = [TensorSpec("x", DataType.FP32, (-1, 2, 2)), TensorSpec("text", DataType.BYTES, (-1, 2))]
MODEL = ModelInterface("m", "", INPUTS, [], True, 8, False)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    write_sleepy(repository, batch_ms=50)
    with running_server(repository) as running:
        yield running


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_the_levels_end_at_the_threshold_and_the_csv_counts_rows_in_microseconds(server, tmp_path):
    line = f"-m sleepy -u {server.grpc} -i gRPC -x1 -b 4 -p300 --concurrency-range=1:0:3 -l 170 --percentile 75 -av -z"
    run = run_repotool("perf", *line.split(), "-f", tmp_path / "a.csv", "--shared-memory", "none", "--format", "json")
    assert run.returncode == 0, run.stderr
    assert "--async has no effect" in run.stderr
    result = json.loads(run.stdout)
    assert (result["inputs"], result["duration_s"]) == ("zeros: x [4]", pytest.approx(0.9))
    rows = {row["Concurrency"]: row for row in read_rows(tmp_path / "a.csv")}
    assert rows.keys() == {"1", "4"}
    assert float(rows["4"]["Inferences/Second"]) == pytest.approx(4 * result["throughput_rps"], abs=1e-3)
    latencies = [int(value) for name, value in rows["4"].items() if name.endswith(" latency")]
    assert (len(latencies), sorted(latencies)) == (5, latencies)
    assert 50_000 <= int(rows["4"]["Server Compute Infer"]) < int(rows["4"]["p75 latency"])


@pytest.mark.integration
@pytest.mark.parametrize(
    "load", ["--concurrency-range 1:2 --verbose-csv", "--request-rate-range 5:6 --percentile 80 --verbose-csv"]
)
def test_the_csv_has_the_columns_and_levels_of_perf_analyzer(server, tmp_path, load):
    line = f"-m sleepy -u {server.http} -p 500 -s 999 {load} -f".split()
    subprocess.run([program_or_skip("perf_analyzer"), *line, tmp_path / "theirs.csv"], check=True, timeout=120)
    assert run_repotool("perf", *line, tmp_path / "ours.csv").returncode == 0
    ours, theirs = read_rows(tmp_path / "ours.csv"), read_rows(tmp_path / "theirs.csv")
    assert list(ours[0]) == list(theirs[0])
    assert {next(iter(row.values())) for row in ours} == {next(iter(row.values())) for row in theirs}


def test_a_range_steps_by_one_and_its_arrivals_are_evenly_spaced():
    translation = translate({"request-rate-range": "10:12"})
    assert (translation.flags, translation.defaults) == ({"--rate": "10:12:1"}, {"--arrivals": "constant"})
    assert translate({"concurrency-range": "4"}).flags == {"--concurrency": "4:4:1"}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"service-kind": "torchserve", "binary-search": ""}, "--service-kind torchserve, --binary-search"),
        ({"shared-memory": "cuda"}, "--shared-memory cuda"),
        ({"concurrency-range": "1:0"}, "has no end"),
        ({"concurrency-range": "1:2:3:4"}, "not understood"),
        ({"percentile": "100"}, "not understood"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, said):
    with pytest.raises(RepotoolError, match=said):
        translate(options)


def test_one_thing_asked_for_in_both_spellings_is_refused():
    run = run_repotool("perf", "-m", "sleepy", "-u", "127.0.0.1:1", "-p", "100", "--duration=1s")
    assert (run.returncode, "--duration is given, and so is" in run.stderr) == (2, True)


def test_folders_of_raw_files_are_read_one_after_another(tmp_path):
    for start, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        np.arange(start, start + 4, dtype=np.float32).tofile(tmp_path / name / "x")
        (tmp_path / name / "text").write_text(f"{name} one\ntwo\n")
    choice = InputChoice().with_sources(["a", "b"], tmp_path)
    first, second = build_workload(MODEL, choice, {}).sequences[0]
    assert (first["x"].tolist(), second["text"].tolist()) == ([[[0, 1], [2, 3]]], [[b"b one", b"two"]])
    (tmp_path / "b" / "x").write_bytes(bytes(15))
    with pytest.raises(RepotoolError, match="has 15 bytes"):
        build_workload(MODEL, choice, {})


def test_made_up_inputs_are_zeros_and_strings_as_asked():
    def first(choice):
        return build_workload(MODEL, choice, {}).sequences[0][0]

    request = first(InputChoice(text="hello").with_sources(["zero"]))
    assert (request["x"].any(), request["text"].tolist()) == (False, [[b"hello", b"hello"]])
    request = first(InputChoice(text_length=300).with_sources(["random"]))
    assert (request["x"].any(), [len(text) for text in request["text"].flat]) == (True, [300, 300])


def test_intervals_are_microseconds_between_arrivals(tmp_path):
    (tmp_path / "gaps").write_text("100000\n300000\n")
    replay = read_replay(tmp_path / "gaps", of_intervals=True)
    assert replay(replay.rate, 1.0, 0).tolist() == pytest.approx([0, 0.1, 0.4, 0.5, 0.8, 0.9])
