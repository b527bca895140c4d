import os
import re
from pathlib import Path

import pytest

from repotool.cli import COMMANDS
from tests.support.cli import run_repotool

EXTRAS = ["torch", "tensorrt", "tensorrt_rtx", "openvino", "treelite", "transformers", "psycopg", "s3fs"]


@pytest.fixture(scope="module")
def without_extras(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blocked")
    for module in EXTRAS:
        (folder / f"{module}.py").write_text("raise ImportError('not installed')")
    return os.environ | {"PYTHONPATH": str(folder)}


@pytest.mark.parametrize("name", [name for name, _, _ in COMMANDS])
def test_help_needs_no_extra(name, without_extras):
    run = run_repotool(name, "--help", env=without_extras)
    assert (run.returncode, run.stdout.split()[:3]) == (0, ["Usage:", "repotool", name])


def test_a_mistyped_command_is_a_usage_error_with_the_near_miss():
    run = run_repotool("analyse")
    assert run.returncode == 2
    assert "analyze" in run.stderr


def test_doctor_says_which_device_is_used():
    run = run_repotool("doctor")
    assert run.returncode == 0
    assert re.search("ONNX models run on the [CG]PU|can't use the GPU", run.stdout)


def test_doctor_names_the_clash_of_the_two_onnx_runtimes(tmp_path):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    run = run_repotool("doctor", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert run.returncode == 1
    assert "overwrite each other" in run.stdout


def test_links_between_the_docs_lead_somewhere():
    root = Path(__file__).parents[2]
    pages = [root / "README.md", root / "sample_repos" / "README.md", *root.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http|#)([^)#\s]+)", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
