"""The checks that belong to one backend: its record's own, and its way of comparing a config with a model's file."""

from dataclasses import replace

from repotool import backends
from repotool.repository.model import Model, Version
from repotool.validate.catalog import RULES
from repotool.validate.rule import Diagnostics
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
        yield from _COMPARISONS.get(model.spec, check_plainly)(comparison)
