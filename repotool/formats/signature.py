"""What a model file says about itself. Whatever the file doesn't hold is None, never a guess."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Literal

from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import Shape


class ModelFormat(StrEnum):
    ONNX = "onnx"
    TENSORRT = "tensorrt"
    TORCHSCRIPT = "torchscript"
    TORCH_EXPORT = "torch_export"
    TORCH_AOTI = "torch_aoti"
    OPENVINO = "openvino"
    XGBOOST_JSON = "xgboost_json"
    XGBOOST_UBJ = "xgboost_ubj"
    LIGHTGBM = "lightgbm"
    PYTHON = "python"
    TENSORFLOW = "tensorflow"

    @property
    def label(self) -> str:
        return _LABELS[self]


_LABELS = {
    ModelFormat.ONNX: "ONNX",
    ModelFormat.TENSORRT: "TensorRT plan",
    ModelFormat.TORCHSCRIPT: "TorchScript",
    ModelFormat.TORCH_EXPORT: "torch.export program",
    ModelFormat.TORCH_AOTI: "AOTInductor package",
    ModelFormat.OPENVINO: "OpenVINO IR",
    ModelFormat.XGBOOST_JSON: "XGBoost JSON",
    ModelFormat.XGBOOST_UBJ: "XGBoost UBJSON",
    ModelFormat.LIGHTGBM: "LightGBM",
    ModelFormat.PYTHON: "Python",
    ModelFormat.TENSORFLOW: "TensorFlow",
}


@dataclass(frozen=True)
class ModelTensor:
    """An input or output as the file has it, so `shape` includes any batch axis."""

    name: str
    datatype: DataType | None = None
    shape: Shape | None = None  # None: not even the rank is known. (): a scalar.
    axis_names: tuple[str, ...] = ()  # Empty, or one for each axis with "" for an axis without a name.
    optional: bool = False  # The file has a value for it: an ONNX initializer, a default argument.
    unsupported: str = ""  # What it is, if Triton can't carry it: "sequence", "map", "complex64"...
    aliases: tuple[str, ...] = ()  # Other names under which Triton binds it.
    traced_shape: Shape | None = None  # The example that the model was traced with. It may accept other shapes.

    def axis_name(self, axis: int) -> str:
        return self.axis_names[axis] if self.axis_names else ""


@dataclass(frozen=True)
class ShapeRange:
    minimum: Shape
    optimum: Shape
    maximum: Shape  # VARIABLE where there is no bound.


# The shapes that each input may take: a TensorRT optimization profile, or the bounds of a torch export.
Profile = Mapping[str, ShapeRange]


@dataclass(frozen=True)
class WeightsFile:
    """A file of weights that must travel with the model."""

    location: str  # Relative to the model file's folder.
    size_needed: int


@dataclass(frozen=True)
class SessionFault:
    """Why ONNX Runtime could not open a graph. "unchecked" says nothing against the graph."""

    kind: Literal["invalid", "unknown operator", "no kernel", "unchecked"]
    reason: str
    runtime_version: str = ""  # Such as "1.22".


@dataclass(frozen=True)
class Signature:
    path: Path  # The file itself, also where the folder form was given.
    format: ModelFormat
    inputs: tuple[ModelTensor, ...] = ()
    outputs: tuple[ModelTensor, ...] = ()
    inputs_known: bool = True  # False: the file may have inputs that are not listed here.
    outputs_known: bool = True
    weight_bytes: int | None = None
    parameter_count: int | None = None
    data_files: tuple[WeightsFile, ...] = ()
    profiles: tuple[Profile, ...] = ()
    ir_version: int | None = None
    opsets: Mapping[str, int] = field(default_factory=dict)  # By domain; the default one is "ai.onnx".
    details: Mapping[str, str] = field(default_factory=dict)  # Further facts: "producer", "device", "objective"...
    unsure_outputs: Mapping[str, str] = field(default_factory=dict)  # Why Triton may see another shape for each.
    session_fault: SessionFault | None = None
    may_change_rows: bool = False  # Whether a trial of the ONNX graph on a batch is worth its time.

    @property
    def required_inputs(self) -> tuple[ModelTensor, ...]:
        return tuple(tensor for tensor in self.inputs if not tensor.optional)


def find_tensor(name: str, tensors: Iterable[ModelTensor]) -> ModelTensor | None:
    return next((tensor for tensor in tensors if name == tensor.name or name in tensor.aliases), None)
