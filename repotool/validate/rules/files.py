"""Model files that can't be read, and Python source that can't be a model."""

import sys

from repotool.formats import errors
from repotool.formats.python import CLASS_NAME, PythonModel, PythonSyntaxError
from repotool.repository.diagnostics import Diagnostic, Place
from repotool.repository.folders import exists
from repotool.repository.model import Model, Version
from repotool.spelling import near_miss
from repotool.validate.rule import ERROR, NOTE, WARNING, Diagnostics, Rule
from repotool.validate.rules.layout import MISSING_MODEL_FILE
from repotool.validate.rules.syntax import LIMIT_EXCEEDED

LFS_POINTER = Rule(
    "lfs-pointer",
    ERROR,
    "The repository was cloned without Git LFS, so a small text pointer stands in for the model's file.",
    "Run `git lfs install && git lfs pull`.",
)
MISSING_WEIGHTS = Rule(
    "missing-weights",
    ERROR,
    "The model keeps its weights in another file, ONNX's external data or OpenVINO's `.bin`, which "
    "is missing or short.",
    "Copy it beside the model's file, under its original name.",
)
DAMAGED_FILE = Rule(
    "damaged-file",
    ERROR,
    "The model's file is empty, cut short or corrupt.",
    "Copy, download or export it again.",
)
WRONG_FORMAT = Rule(
    "wrong-format",
    ERROR,
    "The model's file is not what its backend loads: a `state_dict` in place of TorchScript, say, or a `.pt2` that "
    "was exported but not compiled.",
    "Export the model as the message says; `repotool init` chooses the backend for a file.",
)
UNREAD_SIGNATURE = Rule(
    "unread-signature",
    NOTE,
    "The file's tensors can't be read here, so the config was not compared with them. A TensorRT plan needs a GPU or "
    "the sidecar that `build-engine` writes.",
    "Validate where there is a GPU, or load the model in Triton.",
)
INVALID_SCRIPT = Rule(
    "invalid-script",
    ERROR,
    f"`model.py` is not valid Python, or defines no class `{CLASS_NAME}`.",
    f"Define `class {CLASS_NAME}`, with a method `execute(self, requests)`.",
)
NO_EXECUTE = Rule(
    "no-execute",
    WARNING,
    "The Python model has no `execute` method. It loads, and every request fails.",
    "Add `def execute(self, requests)`, which returns a response for each request.",
)
MISSING_ENVIRONMENT = Rule(
    "missing-environment",
    ERROR,
    "`EXECUTION_ENV_PATH` names a packed environment in the model's folder, and it is not there.",
    "Build it with conda-pack, and put it at that path.",
)
AUTO_COMPLETE_CONFLICT = Rule(
    "auto-complete-conflict",
    ERROR,
    "`auto_complete_config` would raise: it contradicts the config, passes a malformed tensor, or returns nothing.",
    "Make the two agree, or say each thing in only one of them.",
)
AUTO_COMPLETE_UNCHECKED = Rule(
    "auto-complete-unchecked",
    NOTE,
    "Loading may add to the config in ways that can't be seen without running the model's code. repotool follows an "
    "`auto_complete_config` only as long as it passes literal values.",
    "Write the tensors in config.pbtxt to have them checked.",
)
_BY_ERROR = {
    errors.LfsPointerError: LFS_POINTER,
    errors.ExternalDataError: MISSING_WEIGHTS,
    errors.WrongFormatError: WRONG_FORMAT,
    errors.MissingFileError: MISSING_MODEL_FILE,
    errors.LimitError: LIMIT_EXCEEDED,
    errors.SignatureUnavailableError: UNREAD_SIGNATURE,
}
_MODEL_DIRECTORY = "$$TRITON_MODEL_DIRECTORY"


def file_fault(model: Model, error: errors.ModelFileError) -> Diagnostic:
    message = f"{error.path.name} {error.fault}"
    if isinstance(error, PythonSyntaxError):
        place = Place(error.path, error.line, error.column)
        # Triton's containers have Python 3.12, whose f-strings allow more.
        if sys.version_info < (3, 12) and "f-string" in error.fault:
            return UNREAD_SIGNATURE.at(model, place, message, "Python 3.12 may accept it: run repotool with that.")
        return INVALID_SCRIPT.at(model, place, message, error.help)
    rule = next((rule for kind, rule in _BY_ERROR.items() if isinstance(error, kind)), DAMAGED_FILE)
    return rule.at(model, error.path, message, error.help or None)


def check_script(model: Model, version: Version, script: PythonModel) -> Diagnostics:
    assert version.file is not None
    if script.has_class is False:
        yield INVALID_SCRIPT.at(model, version.file, f"{version.file.name} defines no class {CLASS_NAME}.")
    elif script.methods_known and "execute" not in script.methods:
        near = near_miss("execute", script.methods, least=0.75)
        help = f"Rename '{near}' to 'execute'." if near else None
        yield NO_EXECUTE.at(model, version.file, f"{CLASS_NAME} has no execute method.", help)


def check_environment(model: Model) -> Diagnostics:
    if not model.spec.runs_script or "EXECUTION_ENV_PATH" not in model.config.parameters:
        return
    path = model.config.parameters["EXECUTION_ENV_PATH"].string_value
    # Any other path is on the server's disk, which can't be seen from here.
    if path.startswith(_MODEL_DIRECTORY) and not exists(model.folder / path.removeprefix(_MODEL_DIRECTORY).lstrip("/")):
        yield MISSING_ENVIRONMENT.at(model, ("parameters", "EXECUTION_ENV_PATH", "value"), f"There is no {path}.")
