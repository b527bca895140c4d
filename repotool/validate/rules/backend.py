"""Which backend runs a model, and the settings that belong to one backend."""

import posixpath
import re

from repotool.backends import ENSEMBLE, INFERRED_KINDS, PLATFORM_BACKENDS, SPECS, tensorflow
from repotool.backends.releases import FIELDS_SINCE
from repotool.config.schema import parameter
from repotool.repository.folders import Listing, exists, list_folder, version_number
from repotool.repository.model import Model
from repotool.spelling import did_you_mean, near_miss
from repotool.validate.rule import ERROR, NOTE, WARNING, Diagnostics, Rule, quoted, setting

NO_BACKEND = Rule(
    "no-backend",
    ERROR,
    "The config names no backend, and Triton can't infer one. It looks for a standard file name, and only in the "
    "model's first subfolder in string order.",
    'Write the backend, such as `backend: "onnxruntime"`.',
)
UNKNOWN_BACKEND = Rule(
    "unknown-backend",
    ERROR,
    "The backend or runtime is none that Triton ships, and its library is not in the model's folder.",
    "Correct the name. If your image adds this backend, list it under `backends` in repotool.toml.",
)
UNKNOWN_AGENT = Rule(
    "unknown-agent",
    ERROR,
    "`model_repository_agents` is empty, or names another agent than `checksum`, the only one that Triton ships.",
    "Remove it. If your image adds this agent, list it under `backends` in repotool.toml.",
)
PLATFORM_MISMATCH = Rule(
    "platform-mismatch",
    ERROR,
    "`platform` is unknown, or belongs to another backend than `backend`.",
    "One of the two is enough: keep `backend`, but for an ensemble, TensorFlow and `torch_aoti`.",
    fixable=True,
)
UNCHECKED_BACKEND = Rule(
    "unchecked-backend",
    NOTE,
    "repotool doesn't read this backend's model files, so only the layout and the config were checked.",
    "Load the model in Triton to check the rest.",
)
TENSORFLOW_BACKEND = Rule(
    "tensorflow-backend",
    WARNING,
    f"Triton dropped the TensorFlow backend in release {tensorflow.SPEC.dropped_in}. The model's file is not checked.",
    "Convert it with `python -m tf2onnx.convert --saved-model DIR --output model.onnx`, then run "
    "`repotool init` on that.",
)
NOT_IN_RELEASE = Rule(
    "not-in-release",
    ERROR,
    "The release given by `--triton-release` lacks something that the model needs: a backend, a config field, or an "
    "ONNX Runtime new enough for the file's IR version or opset.",
    "Use another release, or export the model for this one.",
)
INVALID_PARAMETER = Rule(
    "invalid-parameter",
    ERROR,
    "A backend's parameter or accelerator is missing, or has a value that the backend refuses.",
    "Give it a value that the message lists.",
)
REFUSED_ON_GPU = Rule(
    "refused-on-gpu",
    WARNING,
    "A setting that only GPU instances read is invalid, and the config leaves the kind of instance open. The model "
    "loads on a server without a GPU, and fails on one that has a GPU.",
    "Give it a value that the message lists.",
)
IGNORED_PARAMETER = Rule(
    "ignored-parameter",
    WARNING,
    "A parameter's key is close to one that the backend reads, or is one of ONNX Runtime's own. "
    "Backends ignore unknown keys, so it has no effect.",
    "Correct the key, or remove it.",
)
_ALIASES = {alias: spec.name for spec in SPECS.values() for alias in spec.aliases} | PLATFORM_BACKENDS


def check_backend(model: Model, listing: Listing) -> Diagnostics:
    """For a model that is no ensemble."""
    config = model.config
    if not config.backend:
        yield from _no_backend(model, listing)
    elif model.spec.is_checked:
        yield from _check_platform(model)
        yield from _check_runtime(model)
    elif config.backend in (*SPECS, *model.options.custom_backends) or _has_library(model):
        if not model.spec.engine:  # Engines have rules of their own.
            message = f"The {config.backend} backend's files and parameters were not checked."
            yield UNCHECKED_BACKEND.at(model, ("backend",), message)
        if config.runtime != "model.py":  # Any of these may be written in Python.
            yield from _check_runtime(model)
    elif not model.written.backend:
        yield from _no_backend(model, listing)
    else:
        meant = _ALIASES.get(config.backend.lower()) or near_miss(config.backend, SPECS, 0.75)
        help = f'Write backend: "{meant}".' if meant else None
        help = 'Write platform: "ensemble" instead.' if config.backend == ENSEMBLE.name else help
        yield UNKNOWN_BACKEND.at(model, ("backend",), f"Triton has no backend '{config.backend}'.", help)


def _has_library(model: Model, name: str = "") -> bool:
    folders = [model.folder, *(version.folder for version in model.versions)]
    return any(exists(folder / (name or f"libtriton_{model.config.backend}.so")) for folder in folders)


def _no_backend(model: Model, listing: Listing) -> Diagnostics:
    platform = model.config.platform
    if platform:
        backend = platform.lower() if platform.lower() in SPECS else _ALIASES.get(platform)
        help = (
            f'Write backend: "{backend}" instead.'
            if backend
            else did_you_mean(platform, [*PLATFORM_BACKENDS, ENSEMBLE.name])
        )
        yield PLATFORM_MISMATCH.at(model, ("platform",), f"Triton has no platform '{platform}'.", help)
    elif model.versions:  # Otherwise the missing version is the cause.
        content = list_folder(model.versions[-1].folder)
        names = [model.written.default_model_filename, *content.files, *content.folders]
        found = [(name, kind) for kind in INFERRED_KINDS for name in names if name.lower().endswith(kind.filename[5:])]
        message, help = f"Triton can't tell which backend runs '{model.name}'.", NO_BACKEND.help
        if found:
            name, kind = found[0]
            help = f'Write backend: "{kind.backend}" in config.pbtxt.'
            if name != kind.filename and name != model.written.default_model_filename:
                message += f" It looks for {kind.filename}, and finds {name}."
                help = (
                    f'Rename {name} to {kind.filename}, or write backend: "{kind.backend}" and '
                    f'default_model_filename: "{name}".'
                )
        else:
            others = [name for name in names[1:] if not name.startswith(".")]
            lacks = f"Version {model.versions[-1].number} has no model file" + (
                f" that Triton knows by name, only {quoted(others[:3])}" if others else ""
            )
            message = f"{lacks}, so Triton can't tell which backend runs '{model.name}'."
            help = f"Put the model's file in {model.versions[-1].folder}, named model.onnx, model.py or the like."
            help += " For another kind of file, write its backend in config.pbtxt." if others else ""
        if version_number(listing.folders[0]) != model.versions[-1].number:
            message += f" It looks only in the first subfolder, '{listing.folders[0]}'."
        yield NO_BACKEND.at(model, (), message, help)


def _check_platform(model: Model) -> Diagnostics:
    config, spec, release = model.config, model.spec, model.options.triton_release
    platforms = [kind.platform for kind in spec.kinds if kind.platform]
    if platforms and PLATFORM_BACKENDS.get(config.platform) != config.backend:
        message = f"The platform '{config.platform}' doesn't go with the backend '{config.backend}'."
        message = message if config.platform else f"The {spec.name} backend needs a platform."
        # A platform of another backend leaves it open which of the two is wrong.
        is_clear = len(platforms) == 1 and config.platform not in PLATFORM_BACKENDS
        fix = setting(("platform",), platforms[0]) if is_clear else None
        help = "Write " + " or ".join(f'platform: "{platform}"' for platform in platforms) + "."
        yield PLATFORM_MISMATCH.at(model, ("platform",), message, help, fix=fix)
    kind = next((kind for kind in INFERRED_KINDS if kind.platform == config.platform), None)
    if kind and kind.format and release and release < kind.since:
        message = f"Triton {release} loads no {kind.format.label}s: they came in {kind.since}."
        yield NOT_IN_RELEASE.at(model, ("platform",), message, "Use a newer Triton, or export TorchScript or ONNX.")
    if spec.dropped_in and spec.name not in model.options.custom_backends:
        where = ("platform",) if model.written.platform else ("backend",)
        dropped = f"Triton has no {spec.title} backend from {spec.dropped_in} on."
        if release is None:
            yield TENSORFLOW_BACKEND.at(model, where, dropped)
        elif release >= spec.dropped_in:
            message = f"Triton {release} has no {spec.title} backend: it was dropped in {spec.dropped_in}."
            yield NOT_IN_RELEASE.at(model, where, message, TENSORFLOW_BACKEND.help)
        else:
            yield UNCHECKED_BACKEND.at(
                model, where, f"The model's file was not checked. {dropped}", TENSORFLOW_BACKEND.help
            )


def _check_runtime(model: Model) -> Diagnostics:
    backend, runtime = model.config.backend, model.config.runtime
    if runtime == "model.py" and model.spec.has_python_runtime:
        yield UNCHECKED_BACKEND.at(
            model, ("runtime",), f"The files for {model.spec.title}'s Python runtime were not checked."
        )
    elif posixpath.normpath(runtime).startswith("../"):
        message = f"The runtime '{runtime}' is outside the folders in which Triton looks."
        yield UNKNOWN_BACKEND.at(model, ("runtime",), message, "Put the library in the model's folder, and name it.")
    elif runtime in ("", f"libtriton_{backend}.so") or backend in model.options.custom_backends:
        return
    elif not (runtime.endswith(".so") and _has_library(model, runtime)):
        message = f"The {backend} backend has no runtime '{runtime}'."
        yield UNKNOWN_BACKEND.at(model, ("runtime",), message, "Remove the field.")


def check_release_fields(model: Model) -> Diagnostics:
    release = model.options.triton_release
    for path in model.document.spans if release else ():
        is_map_key = len(path) > 1 and (*path, "key") in model.document.spans
        if release and (since := FIELDS_SINCE.get(str(path[-1]))) and release < since and not is_map_key:
            message = f"Triton {release} has no field {path[-1]}: it came in {since}."
            yield NOT_IN_RELEASE.at(model, path, message, "Remove it, or use a newer Triton.")


def check_agents(model: Model) -> Diagnostics:
    agents, path = model.config.model_repository_agents.agents, ("model_repository_agents",)
    if model.config.HasField("model_repository_agents") and not agents:
        yield UNKNOWN_AGENT.at(model, path, "The block lists no agent, and Triton crashes on that.", "Remove it.")
    for index, agent in enumerate(agents):
        if agent.name not in ("checksum", *model.options.custom_backends):
            yield UNKNOWN_AGENT.at(model, (*path, "agents", index, "name"), f"Triton has no agent '{agent.name}'.")


def check_parameters(model: Model) -> Diagnostics:
    config = model.config
    known = model.spec.parameters
    for key in sorted(config.parameters):
        value = parameter(config, key) or ""
        if key in known and not re.fullmatch(known[key].pattern, value, re.DOTALL):
            yield INVALID_PARAMETER.at(
                model, ("parameters", key, "value"), f"{key} is '{value}'.", f"Write {known[key].description}."
            )
        elif key not in known and (meant := near_miss(key, known, least=0.9)):
            message = f"The {config.backend} backend ignores the parameter '{key}'."
            yield IGNORED_PARAMETER.at(model, ("parameters", key, "key"), message, f"Did you mean '{meant}'?")
    if "TRITON_BATCH_STRATEGY_PATH" in config.parameters and config.HasField("sequence_batching"):
        message = "A custom batching strategy can't be used with the sequence batcher."
        yield INVALID_PARAMETER.at(model, ("parameters", "TRITON_BATCH_STRATEGY_PATH", "key"), message, "Remove it.")
