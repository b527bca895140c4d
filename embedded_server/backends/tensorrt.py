"""Triton's TensorRT settings, as options of the runtime."""

from embedded_server.backends.interface import ModelSource, Placement
from embedded_server.backends.settings import model_file
from repotool.errors import RepotoolError
from repotool.runtimes.tensorrt import TensorRtRuntime


def open_runtime(source: ModelSource, placement: Placement) -> TensorRtRuntime:
    name = source.config.name
    if placement.kind != "GPU":
        raise RepotoolError(
            f"Model '{name}' is a TensorRT plan, which runs only on an NVIDIA GPU.",
            "Serve it where there is one, or serve the ONNX file that it was built from.",
        )
    if bad := [profile for profile in placement.profiles if not profile.isdecimal()]:
        raise RepotoolError(f"Model '{name}' names the profile {bad[0]!r}.", 'A profile is an index, such as "0".')
    return TensorRtRuntime(
        model_file(source, "model.plan", placement.gpu),
        placement.gpu,
        profiles=[int(profile) for profile in placement.profiles] or [0],
        allow_host_code=True,  # A repository is code in any case.
    )
