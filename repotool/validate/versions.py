"""One served version: find its file, read it, and complete the config from it."""

from repotool.config import copy_config, normalized
from repotool.formats.errors import DamagedFileError, ModelFileError
from repotool.formats.opening import data_file_faults
from repotool.formats.python import read_python_model
from repotool.formats.reading import read_signature
from repotool.formats.signature import ModelFormat, Signature
from repotool.repository.diagnostics import Place
from repotool.repository.folders import Listing, exists
from repotool.repository.model import Model, Version
from repotool.repository.script_completion import ConflictError, completed_by_script
from repotool.validate.rule import Diagnostics
from repotool.validate.rules import files, layout, tensorrt


def open_version(model: Model, version: Version, listing: Listing) -> Diagnostics:
    """Fills in `version`, and marks `model` as open-ended if the config can't be completed here."""
    spec = model.spec
    name, file_format = spec.model_file(model.config)
    if name:
        # The choice among `cc_model_filenames` depends on the GPU, so any one of them will do. A CPU takes none.
        on_cpu = any(group.kind == group.KIND_CPU for group in model.config.instance_group)
        candidates = [name, *sorted(() if on_cpu else model.config.cc_model_filenames.values())]
        version.file = next((path for each in candidates if exists(path := version.folder / each.lstrip("/"))), None)
        if version.file is None:
            yield from layout.missing_model_file(model, version, name, listing)
    try:
        if version.file and file_format is ModelFormat.PYTHON:
            yield from _open_script(model, version)
            return
        if version.file and file_format:
            yield from _open_file(model, version, file_format)
        elif version.file and spec.is_checked and not spec.dropped_in:  # A dropped backend has its own note.
            yield files.UNREAD_SIGNATURE.at(
                model, version.file, f"repotool doesn't read {version.file.name}'s format.", ""
            )
    except ModelFileError as error:
        yield files.file_fault(model, error)
    if version.file and file_format is ModelFormat.TENSORRT:
        yield from tensorrt.check_plan(model, version)
    if version.signature is None and model.options.auto_complete:
        is_opaque = not spec.is_checked or spec.runs_script or model.config.runtime == "model.py"
        model.open_ended |= is_opaque or spec.completes_from_file(model.config)


def _open_file(model: Model, version: Version, file_format: ModelFormat) -> Diagnostics:
    assert version.file is not None
    if model.spec.read_file:
        version.signature = model.spec.read_file(version.file, version.config, model.options.triton_release)
    else:
        version.signature = read_signature(version.file, file_format)
    for fault in data_file_faults(version.signature):
        yield files.file_fault(model, fault)
    if model.options.auto_complete:
        is_vague = any(tensor.shape is None for tensor in (*version.signature.inputs, *version.signature.outputs))
        if model.spec.read_file:  # It knows what the backend makes of a tensor without a rank.
            is_vague = bool(version.signature.unsure_outputs)
        model.open_ended |= is_vague and model.spec.completes_from_file(version.config)
        config = copy_config(version.config)
        if model.spec.complete:
            model.spec.complete(config, version.signature, model.options.default_max_batch_size)
        version.config = normalized(config)


def _open_script(model: Model, version: Version) -> Diagnostics:
    assert version.file is not None
    try:
        script = read_python_model(version.file)
    except DamagedFileError as error:
        raise DamagedFileError(error.path, error.fault, files.INVALID_SCRIPT.help) from error
    version.signature = Signature(version.file, ModelFormat.PYTHON, inputs_known=False, outputs_known=False)
    yield from files.check_script(model, version, script)
    if not (script.auto_completes and model.options.auto_complete):
        return
    try:
        config = completed_by_script(version.config, version.file) if script.methods_known else None
    except ConflictError as conflict:
        model.open_ended = True
        place = Place(version.file, conflict.line, 1)
        yield files.AUTO_COMPLETE_CONFLICT.at(model, place, f"auto_complete_config {conflict.reason}.")
        return
    if config is None:
        model.open_ended = True
    else:
        version.config = normalized(config)
    tensors = [tensor for _, tensor in model.tensors()]
    if not (model.config.input and model.config.output and all(tensor.dims and tensor.data_type for tensor in tensors)):
        was = "not run, and can't be followed" if config is None else "followed in its source, not run"
        message = f"auto_complete_config may supply what the config leaves out. It was {was}."
        yield files.AUTO_COMPLETE_UNCHECKED.at(model, version.file, message)
