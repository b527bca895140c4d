"""The TensorFlow backend, which current releases lack. Its files are not read."""

from repotool.backends.releases import GENERAL_IMAGE
from repotool.backends.spec import BackendSpec, ModelKind
from repotool.formats.signature import ModelFormat

SPEC = BackendSpec(
    "tensorflow",
    "TensorFlow",
    kinds=(
        ModelKind("tensorflow", "model.savedmodel", ModelFormat.TENSORFLOW, "tensorflow_savedmodel", "folder"),
        ModelKind("tensorflow", "model.graphdef", ModelFormat.TENSORFLOW, "tensorflow_graphdef"),
    ),
    is_inferred=True,
    needs_platform=True,
    is_checked=True,
    depends_on_file=lambda config: True,
    default_cpu_instances=2,
    images=(GENERAL_IMAGE,),
    dropped_in="25.03",
)
