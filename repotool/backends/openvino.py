"""The OpenVINO backend, which loads its own IR or an ONNX file."""

from pathlib import PurePosixPath

from repotool.backends.completion import fill_lists, lacks_tensors
from repotool.backends.releases import GENERAL_IMAGE
from repotool.backends.spec import BackendSpec, ChosenFile, ModelKind
from repotool.config import ModelConfig
from repotool.formats.signature import ModelFormat

_IR = ModelKind("openvino", "model.xml", ModelFormat.OPENVINO, stored_as="either")
_FORMATS = {".xml": ModelFormat.OPENVINO, ".onnx": ModelFormat.ONNX}


def _choose_file(config: ModelConfig) -> ChosenFile:
    name = config.default_model_filename or _IR.filename
    return name, _FORMATS.get(PurePosixPath(name).suffix)


SPEC = BackendSpec(
    "openvino",
    "OpenVINO",
    kinds=(_IR,),
    choose_file=_choose_file,
    is_inferred=True,
    is_checked=True,
    complete=lambda config, signature, _: fill_lists(config, signature.required_inputs, signature.outputs),
    depends_on_file=lacks_tensors,
    fills_only_blanks=True,
    instance_kinds=("KIND_CPU",),
    thread_parameter="INFERENCE_NUM_THREADS",
    computes_on_gpu=False,
    images=(GENERAL_IMAGE,),
)
