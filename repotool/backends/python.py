"""The Python backend."""

from repotool.backends.releases import IMAGES
from repotool.backends.spec import BackendSpec, ModelKind, ParameterValues
from repotool.formats.signature import ModelFormat

SPEC = BackendSpec(
    "python",
    "Python",
    aliases=("py",),
    kinds=(ModelKind("python", "model.py", ModelFormat.PYTHON, stored_as="either"),),
    is_inferred=True,
    runs_script=True,
    is_checked=True,
    parameters={
        "FORCE_CPU_ONLY_INPUT_TENSORS": ParameterValues("yes|no", "yes or no"),
        "EXECUTION_ENV_PATH": ParameterValues(".*", "a path"),
    },
    computes_on_gpu=False,
    images=IMAGES,
    uses_shared_memory=True,
)
