"""The Action's script, run as the runner would, and the guide's examples before their checkers."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
import yaml

from tests.support.cli import program_or_skip, run_repotool
from tests.support.served_models import write_adder

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()


def run_action(workspace, base="", **inputs):
    """The last step's environment is built from action.yml, so that the two can't drift apart."""
    given = {name: each["default"] for name, each in ACTION["inputs"].items()} | inputs
    variables = {}
    for variable, expression in ACTION["runs"]["steps"][-1]["env"].items():
        name = re.fullmatch(r"\$\{\{ inputs\.(\S+) \}\}", expression)
        variables[variable] = given[name[1]] if name else base
    temporary = workspace.parent
    files = {"GITHUB_OUTPUT": temporary / "output", "GITHUB_STEP_SUMMARY": temporary / "summary"}
    environment = os.environ | variables | files | {"RUNNER_TEMP": temporary}
    command = [sys.executable, "-P", ROOT / "action/run.py"]
    process = subprocess.run(command, cwd=workspace, env=environment, capture_output=True, text=True)
    outputs = dict(line.split("=", 1) for line in files["GITHUB_OUTPUT"].read_text().splitlines())
    assert outputs.keys() == ACTION["outputs"].keys()
    return SimpleNamespace(process=process, status=outputs["status"], reports=Path(outputs["reports"]))


@pytest.fixture
def faulty(tmp_path):
    """Its name would run a command, if a shell ever read it."""
    repository = tmp_path / "checkout" / "$(touch ran) 'm'"
    write_adder(repository, "=a", 1, "nonsense: 1")
    write_adder(repository, "b", 1, 'input { name: "x" data_type: TYPE_INT32 dims: -1 }')
    return repository


def test_validate_annotates_and_inputs_stay_text(faulty):
    run = run_action(faulty.parent, command="validate", repository=faulty.name, arguments="--model '=a'")
    assert (run.process.returncode, run.status) == (1, "failed")
    assert f"::error file={faulty.name}/=a/config.pbtxt" in run.process.stdout
    assert json.loads((run.reports / "validate.sarif").read_text())["runs"][0]["results"]
    assert list(faulty.parent.iterdir()) == [faulty]


@pytest.mark.parametrize("inputs", [{"command": "serve"}, {"arguments": "--model 'open"}])
def test_a_bad_input_is_named(faulty, inputs):
    run = run_action(faulty.parent, **inputs)
    assert (run.process.returncode, run.status) == (2, "error")
    assert f"The input '{next(iter(inputs))}'" in run.process.stderr


@pytest.mark.integration
def test_the_gate_fetches_a_pull_requests_base_and_catches_a_wrong_answer(tmp_path):
    origin, checkout = tmp_path / "origin", tmp_path / "checkout"
    write_adder(origin / "models", "adder", 1)
    assert run_repotool("golden", "record", origin / "models", "--shape", "x:4").returncode == 0
    git(origin, "init", "--quiet")
    git(origin, "add", ".")
    git(origin, "commit", "--quiet", "--message=Base")
    base = git(origin, "rev-parse", "HEAD")
    git(origin, "commit", "--quiet", "--allow-empty", "--message=Change nothing")
    git(tmp_path, "clone", "--quiet", "--depth=1", origin.as_uri(), checkout)
    lenient = {"arguments": "--budget 10s --max-slowdown 500%", "allow-inconclusive": "true"}
    run = run_action(checkout, base, **lenient)
    assert run.process.returncode == 0, run.process.stdout + run.process.stderr
    assert base[:10] in (tmp_path / "summary").read_text()
    assert json.loads((run.reports / "report.json").read_text())["status"] == run.status
    write_adder(checkout / "models", "adder", 2, settings=None, version=2)
    run = run_action(checkout, base, baseline="none", **{"allow-inconclusive": "true"})
    assert (run.process.returncode, run.status) == (1, "failed")
    assert "<failure" in (run.reports / "junit.xml").read_text()


def check(program, *arguments, **options):
    process = subprocess.run([program_or_skip(program), *arguments], capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.fixture
def examples():
    return re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.DOTALL)


@pytest.mark.integration
def test_actionlint_passes_the_guides_workflow_and_the_actions_steps(examples, tmp_path):
    """It reads a local action's inputs and outputs but not its steps, so those are given to it as a workflow."""
    workflows = tmp_path / ".github/workflows"
    workflows.mkdir(parents=True)
    git(tmp_path, "init", "--quiet")
    shutil.copy(ROOT / "action.yml", tmp_path)
    (workflows / "guide.yml").write_text(examples[0].replace("OWNER/repotool@COMMIT", "./"))
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    job = {"runs-on": "ubuntu-latest", "steps": ACTION["runs"]["steps"]}
    (workflows / "steps.yml").write_text(yaml.dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"a": job}}))
    check("actionlint", cwd=tmp_path)


@pytest.mark.integration
def test_the_action_and_the_gitlab_job_fit_their_schemas(examples, tmp_path):
    (tmp_path / "gitlab.yml").write_text(examples[1])
    check("check-jsonschema", "--builtin-schema=vendor.github-actions", ROOT / "action.yml")
    check("check-jsonschema", "--builtin-schema=vendor.gitlab-ci", tmp_path / "gitlab.yml")


@pytest.mark.integration
def test_the_sarif_fits_its_schema(faulty):
    path = os.environ.get("SARIF_SCHEMA") or pytest.skip("SARIF_SCHEMA does not name a copy of the SARIF 2.1.0 schema")
    schema = json.loads(Path(path).read_bytes())
    report = json.loads(run_repotool("validate", faulty, "--format", "sarif").stdout)
    assert len(report["runs"][0]["results"]) >= 2
    jsonschema.validate(report, schema, format_checker=jsonschema.FormatChecker())
