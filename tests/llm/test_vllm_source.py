"""What repotool knows of vLLM, against its source. `VLLM_SOURCE` names an unpacked sdist, of 0.13 or later."""

import ast
import json
import os
from pathlib import Path

import pytest

from repotool.llm import vllm_arguments as known
from tests.support.cli import run_repotool
from tests.support.language_models import write_config_only

pytestmark = pytest.mark.integration
CHOICES = {
    "dtype": ("config/model.py", "ModelDType"),
    "kv_cache_dtype": ("config/cache.py", "CacheDType"),
    "quantization": ("model_executor/layers/quantization/__init__.py", "QuantizationMethods"),
}


def source():
    return Path(os.environ.get("VLLM_SOURCE") or pytest.skip("VLLM_SOURCE is not set"))


def statements(file):
    return ast.parse((source() / "vllm" / file).read_text()).body


def engine_arguments():
    classes = [each for each in statements("engine/arg_utils.py") if getattr(each, "name", "").endswith("EngineArgs")]
    return {field.target.id for each in classes for field in each.body if isinstance(field, ast.AnnAssign)}


def choices_of(argument):
    file, alias = CHOICES[argument]
    (literal,) = [each.value for each in statements(file) if ast.unparse(each).startswith(f"{alias} = Literal[")]
    return set(ast.literal_eval(literal.slice))


def test_the_known_arguments_and_values_are_those_of_the_source():
    [version] = [
        each for each in known.versions() if f"Version: {each.number}\n" in (source() / "PKG-INFO").read_text()
    ]
    values = {f"kv_cache_dtype={value}" for value in choices_of("kv_cache_dtype")}
    assert {name for name in engine_arguments() if not name.startswith("_")} | values == version.takes
    assert choices_of("dtype") == known.DTYPES
    assert version != known.versions()[-1] or choices_of("quantization") <= known.QUANTIZATIONS


@pytest.mark.parametrize(("weights", "cache"), [("fp8", "fp8"), ("fp16", "int8"), ("bf16", "int4"), ("fp32", "bf16")])
def test_the_source_takes_what_init_writes(tmp_path, weights, cache):
    arguments, checkpoint = engine_arguments(), write_config_only(tmp_path / "chat")
    flags = [f"--precision={weights}", f"--kv-precision={cache}", "--tensor-parallel=2", "--max-batch-size=8"]
    process = run_repotool(
        "init", checkpoint, "--backend=vllm", "--repo", tmp_path / "r", "--tokenizer=org/name", *flags
    )
    written = json.loads((tmp_path / "r/chat/1/model.json").read_text())
    assert written.keys() <= arguments
    assert len(chosen := written.keys() & CHOICES.keys()) == 2
    assert all(
        written[name] in choices_of(name) or f"{name}={written[name]}. Triton" in process.stdout + process.stderr
        for name in chosen
    )
