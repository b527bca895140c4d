"""A model as Triton will see it, as JSON and as text."""

from collections.abc import Iterator, Sequence
from typing import Any

from repotool.authoring.versions import version_numbers
from repotool.config import ModelConfig, config_to_json, render_config, tensor_spec
from repotool.config.schema import InstanceGroup, datatype_of, enum_name
from repotool.inspection.files import columns, describe_file, printable
from repotool.repository import Model, Version
from repotool.repository.folders import folder_bytes
from repotool.tensors.spec import format_shape
from repotool.units import format_duration, format_size


def describe_model(model: Model, errors: Sequence[str]) -> dict[str, Any]:
    return {
        "name": model.name,
        "backend": model.backend or None,
        "errors": list(errors),
        "versions": [
            {
                "version": version.number,
                "weights_bytes": _weight_bytes(version),
                "file": describe_file(version.signature) if version.signature else None,
            }
            for version in model.versions
        ],
        "unserved_versions": _unserved(model),
        "config": config_to_json(model.config),
        "config_is_complete": not model.open_ended,
    }


def model_lines(model: Model, errors: Sequence[str], *, with_config: bool) -> Iterator[str]:
    yield f"{printable(model.name)}: {printable(model.backend) or 'no backend'}{', will not load' if errors else ''}"
    yield from columns([(label, value) for label, value in _facts(model) if value])
    yield from columns(list(_tensor_rows(model.config)))
    yield from columns(list(_step_rows(model.config)))
    yield from (f"  error: {printable(error)}" for error in errors)
    if with_config:
        yield ""
        yield from (f"  {line}".rstrip() for line in render_config(model.config).splitlines())


def _unserved(model: Model) -> list[int]:
    served = {version.number for version in model.versions}
    return [number for number in version_numbers(model.folder) if number not in served]


def _weight_bytes(version: Version) -> int | None:
    """Where the format doesn't say, as for a plan or a Python model, this is all that the version folder holds."""
    if version.signature and version.signature.weight_bytes is not None:
        return version.signature.weight_bytes
    return folder_bytes(version.folder) if version.file else None


def _facts(model: Model) -> Iterator[tuple[str, str]]:
    for version in model.versions:
        size = _weight_bytes(version)
        file = f"{version.file.name}, {format_size(size)}" if version.file and size is not None else "no file"
        yield f"version {version.number}", "served" if model.is_ensemble else file
    yield "not served", ", ".join(f"version {number}" for number in _unserved(model))
    yield "config", "" if model.config_path else "none written; completed from the model file"
    yield "incomplete", "loading the model may add tensors and settings" if model.open_ended else ""
    yield "batching", _batching(model.config)
    if model.config.model_transaction_policy.decoupled:
        yield "responses", "decoupled: any number for each request"
    if not model.is_ensemble:
        groups = ", ".join(map(_instances, model.config.instance_group))
        yield "instances", groups or "Triton's default: on each GPU, or on the CPU where there is none"


def _batching(config: ModelConfig) -> str:
    size = f"up to {config.max_batch_size} rows" if config.max_batch_size else "no batch axis"
    if config.HasField("sequence_batching"):
        return f"{size}, sequence batcher ({config.sequence_batching.WhichOneof('strategy_choice') or 'direct'})"
    if config.HasField("dynamic_batching") and config.max_batch_size:
        delay = config.dynamic_batching.max_queue_delay_microseconds
        waiting = f"waits up to {format_duration(delay / 1e6)}" if delay else "no delay"
        return f"{size}, dynamic (prefers {format_shape(config.dynamic_batching.preferred_batch_size)}, {waiting})"
    joins_nothing = config.max_batch_size and not config.HasField("ensemble_scheduling")
    return f"{size}, but requests are not joined" if joins_nothing else size


def _instances(group: InstanceGroup) -> str:
    gpus = f" on GPUs {format_shape(group.gpus)}" if group.gpus else ""
    return f"{group.count or 'default count'} x {enum_name(group, 'kind')}{gpus}"


def _tensor_rows(config: ModelConfig) -> Iterator[Sequence[str]]:
    """Shapes as a client sends them, with the batch axis."""
    for side in ("input", "output"):
        for tensor in getattr(config, side):
            if datatype_of(tensor):
                spec = tensor_spec(config, tensor)
                yield side, spec.name, spec.datatype, format_shape(spec.shape), "optional" if spec.optional else ""


def _step_rows(config: ModelConfig) -> Iterator[Sequence[str]]:
    """The ensemble's graph: for each step, where each input comes from; then, where each output does."""
    steps = config.ensemble_scheduling.step
    origins = {tensor.name: f"input {tensor.name}" for tensor in config.input}
    origins |= {name: f"{step.model_name}.{own}" for step in steps for own, name in step.output_map.items()}
    for number, step in enumerate(steps, 1):
        label = f"step {number}" + (f" (version {step.model_version})" if step.model_version != -1 else "")
        for own, name in sorted(step.input_map.items()):
            yield label, origins.get(name, f"nothing ({name})"), "->", f"{step.model_name}.{own}"
            label = ""
    for tensor in config.output if steps else ():
        yield "result", origins.get(tensor.name, "nothing"), "->", f"output {tensor.name}"
