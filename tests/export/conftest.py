from dataclasses import replace

import pytest
import yaml

from analyzer.export.outputs import Output, render
from analyzer.export.planning import ExportOptions, make_plan
from analyzer.export.sizing import SizeOptions
from analyzer.question import Question
from analyzer.result import FORMAT_VERSION, Best, ConfigChange, Outcome, Result, Setup, result_json
from perf.hardware import Hardware
from perf.measurement import GeneratorLoad, Measurement, ServerSide
from perf.slo import Objective
from repotool.files import write_atomically
from tests.support.served_models import write_adder


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def repository(tmp_path):
    write_adder(tmp_path / "models", "ranker", 1, "dynamic_batching { max_queue_delay_microseconds: 2000 }")
    return tmp_path / "models"


@pytest.fixture
def plan():
    def make(path, **options):
        sizing = {key: options.pop(key) for key in list(options) if key in SizeOptions.__dataclass_fields__}
        return make_plan(path, ExportOptions(str(path), sizing=SizeOptions(**sizing), **options))

    return make


@pytest.fixture
def documents():
    def parse(plan, output):
        """Each YAML document, by its kind."""
        return {each.get("kind"): each for each in yaml.safe_load_all(render(plan, Output(output)))}

    return parse


@pytest.fixture
def analysis(tmp_path):
    def write(folder, device="cpu", gpus=(), queue_ms=10.0, **changes):
        """Made-up figures, saved where `analyze` would: 400 requests/s at p95 50 ms, for the config as it stands."""
        name, generator = folder.name, GeneratorLoad(1, 0.1, 0.1, False)
        server = {name: ServerSide(1000, 4.0, queue_ms, 0, 5.0, 0, 15.0, {})}
        run = Measurement(0, {}, {}, {}, 400, None, 400, 5, 6, 0, {}, False, generator, {}, server)
        run = replace(run, machine_cpu_share=0.25)
        configs = {name: ConfigChange((folder / "config.pbtxt").read_text(), "")}
        best = Best(0, {}, 400.0, 45.0, 3000.0 if gpus else None, None, run, [run], configs)
        setup = Setup("triton", "triton 2.51", "http", device, Hardware("a CPU", 8, list(gpus)), {}, 1)
        question = Question({name: 1.0}, [Objective(name, "p95", 50.0)])
        result = Result(
            FORMAT_VERSION, "0", "today", name, Outcome.CONFIRMED, best, question, setup, 1, 1, 1, 0, [], []
        )
        path = tmp_path / "repotool-results" / name / "result.json"
        write_atomically(path, result_json(replace(result, **changes)))
        return path

    return write
