"""The checks that belong to one backend: its record's own, and its way of comparing a config with a model's file."""

from dataclasses import replace

from repotool import backends
from repotool.formats.signature import Signature
from repotool.repository.model import Model, Version
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import Shape
from repotool.validate.catalog import RULES
from repotool.validate.rule import ERROR, Diagnostics
from repotool.validate.rules import onnx, other_formats, pytorch, tensorrt
from repotool.validate.rules.signatures import FileComparison, check_plainly

# Only for backends that need more than their record can say.
_CONFIG_CHECKS = {backends.pytorch.SPEC: pytorch.check_pytorch_config}
_COMPARISONS = {
    backends.onnxruntime.SPEC: onnx.check_onnx,
    backends.tensorrt.SPEC: tensorrt.check_tensorrt,
    backends.pytorch.SPEC: pytorch.check_pytorch,
    backends.openvino.SPEC: other_formats.check_openvino,
    backends.fil.SPEC: other_formats.check_fil,
}


def check_config(model: Model) -> Diagnostics:
    spec = model.spec
    for fault in spec.check_config(model.config, model.options.triton_release) if spec.check_config else ():
        yield RULES[fault.code].at(model, fault.where, fault.message, fault.help or None)
    if spec in _CONFIG_CHECKS:
        yield from _CONFIG_CHECKS[spec](model)


def compare_with_file(model: Model, version: Version) -> Diagnostics:
    if version.file and version.signature:
        view = replace(model, config=version.config)
        comparison = FileComparison(view, version.signature, f"{version.number}/{version.file.name}")
        found = _COMPARISONS.get(model.spec, check_plainly)(comparison)
        newest = model.versions[-1]
        if newest.signature and _tensors(newest.signature) != _tensors(version.signature):
            help = (
                f"Version {newest.number} has other tensors, and one config holds for both. "
                f"Leave version {version.number} out of version_policy, or move it to a model of its own."
            )
            found = (replace(each, help=help, fix=None) if each.severity is ERROR else each for each in found)
        yield from found


def _tensors(signature: Signature) -> set[tuple[str, DataType | None, Shape | None]]:
    return {(each.name, each.datatype, each.shape) for each in (*signature.inputs, *signature.outputs)}
