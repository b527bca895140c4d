"""Small repositories written from text, for tests of the loader and its rules."""

from dataclasses import dataclass, field
from pathlib import Path

from repotool.repository import LoadOptions, Severity
from repotool.validate.review import Scope, review

SCRIPT = "class TritonPythonModel:\n    def execute(self, requests):\n        return []\n"
X = 'input { name: "x" data_type: TYPE_FP32 dims: [ 4 ] }\n'
Y = 'output { name: "y" data_type: TYPE_FP32 dims: [ 3 ] }\n'
PYTHON = f'backend: "python"\nmax_batch_size: 8\n{X}{Y}'
MARK = "# <"  # On the line that the diagnostic must point at.


def write_tree(root, files):
    """A value is text, bytes, a Path to link to, or a function that writes the file."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if callable(content):
            content(path)
        elif isinstance(content, Path):
            path.symlink_to(content)
        elif content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def python_model(config=PYTHON, name="m", script=SCRIPT):
    return {f"{name}/config.pbtxt": config, f"{name}/1/model.py": script}


def step(model="m", reads="x=in", writes="y=out", version="model_version: -1", mark=""):
    maps = [
        f'{side}_map {{ key: "{key}" value: "{value}" }}'
        for side, pairs in (("input", reads), ("output", writes))
        for key, value in (pair.split("=") for pair in pairs.split())
    ]
    return f'step {{ model_name: "{model}" {version} {" ".join(maps)} }} {mark}\n'


def ensemble(*steps, name="e", head='platform: "ensemble"\nmax_batch_size: 8\n', tensors=None):
    tensors = tensors or X.replace('"x"', '"in"') + Y.replace('"y"', '"out"')
    config = f"{head}{tensors}ensemble_scheduling {{\n{''.join(steps)}}}\n"
    return {f"{name}/config.pbtxt": config, f"{name}/1/.gitkeep": ""}


def findings(root, gpu=None, **options):
    return review(Scope(root, LoadOptions(**options), gpu=gpu)).diagnostics


def faults(root, **options):
    return [each for each in findings(root, **options) if each.severity in (Severity.ERROR, Severity.WARNING)]


@dataclass
class Case:
    """A repository with one fault, which must give one diagnostic: `code`, with `says` in its message or fix."""

    code: str
    files: dict
    says: str = ""
    options: dict = field(default_factory=dict)
    gpu: str | None = None

    def check(self, root):
        found = findings(write_tree(root, self.files), self.gpu, **self.options)
        shown = [each for each in found if each.code == self.code or each.severity in ("error", "warning")]
        assert [each.code for each in shown] == [self.code], list(map(str, found))
        assert self.says in f"{shown[0].message} {shown[0].help}"
        if any(isinstance(text, str) and MARK in text for text in self.files.values()):
            assert MARK in shown[0].file.read_text().splitlines()[shown[0].line - 1]
