"""Which TensorRT will build, for which GPU, and whether that GPU can run the precision."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from repotool.backends.releases import find_release, loads_plan
from repotool.errors import RepotoolError
from repotool.extras import cuda_major, require
from repotool.formats.sidecar import PlanRuntime
from repotool.gpus import Gpu, visible_gpus
from repotool.precision import Precision

_MODULES = {PlanRuntime.TENSORRT: ("tensorrt", "gpu"), PlanRuntime.RTX: ("tensorrt_rtx", "rtx")}
_LEAST_CAPABILITY = {
    Precision.FP8: (89, "Ada, Hopper or later", "--int8"),
    Precision.BF16: (80, "Ampere or later", "--fp16"),
}


@dataclass(frozen=True)
class Toolchain:
    runtime: PlanRuntime
    module: str
    version: str
    capabilities: tuple[int, ...]
    gpu: Gpu | None  # This machine's first GPU, if the engine will run on it.

    @property
    def timing_cache(self) -> Path:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        words = [self.runtime, self.version, *map(str, self.capabilities), *([self.gpu.name] if self.gpu else [])]
        return home / "repotool" / "timings" / re.sub(r"[^\w.]+", "-", " ".join(words))

    def check_release(self, name: str, version_compatible: bool) -> str:
        """What to tell the user about this Triton and the plan. Raises if it is known not to load it."""
        held, own = find_release(name).tensorrt, f"{self.runtime.label} {self.version}"
        if self.runtime is PlanRuntime.RTX:
            raise RepotoolError(f"Triton {name} has no runtime for a plan of {own}.", "Use --runtime tensorrt.")
        if held is None:
            return (
                f"Which TensorRT Triton {name} has is not known, and this is {own}. "
                f"`docker run --rm nvcr.io/nvidia/tritonserver:{name}-py3 printenv TRT_VERSION` prints it."
            )
        if loads_plan(held, self.version, version_compatible):
            return f"Triton {name} has TensorRT {held}, which loads a plan of {own}."
        major, minor = map(int, held.split("."))
        cuda = cuda_major() if (major, minor) >= (10, 13) else 12  # The first with a package for CUDA 13.
        raise RepotoolError(
            f"Triton {name} has TensorRT {held}, which can't load a plan of {own}.",
            f"In an environment with no other TensorRT, run `pip install 'tensorrt-cu{cuda}=={held}.*'`."
            if major >= 10
            else "build-engine needs TensorRT 10, so use Triton 24.05 or later.",
        )


def choose_toolchain(runtime: PlanRuntime, targets: Sequence[str], precisions: Iterable[Precision]) -> Toolchain:
    """`targets` are the values of `--sm`. Loads no CUDA context: without a driver, that can crash the process."""
    gpu = next(iter(visible_gpus()), None)
    capabilities = _choose_capabilities(runtime, _parse_capabilities(targets), gpu)
    for precision in precisions:
        least, generation, other = _LEAST_CAPABILITY.get(precision, (0, "", ""))
        if min(capabilities) < least:
            card = f"{gpu.name} is" if gpu and not targets else "the target is"
            raise RepotoolError(
                f"{precision.label} needs SM {least} ({generation}), but {card} SM {min(capabilities)}.",
                f"Use {other}, or build for a newer GPU.",
            )
    module, extra = _MODULES[runtime]
    trt = require(module, extra, f"Building a {runtime.label} engine")
    if runtime is PlanRuntime.RTX:
        _check_rtx_targets(capabilities, trt.ComputeCapability.__members__)
    elif int(trt.__version__.partition(".")[0]) < 10:
        raise RepotoolError(f"TensorRT {trt.__version__} is too old.", "Install TensorRT 10 or later.")
    runs_here = gpu is not None and gpu.compute_capability in capabilities
    return Toolchain(runtime, module, trt.__version__, capabilities, gpu if runs_here else None)


def _parse_capabilities(targets: Sequence[str]) -> tuple[int, ...]:
    capabilities = set()
    for word in (word for target in targets for word in target.split(",")):
        match = re.fullmatch(r"(?:sm)?_?(\d{1,2})\.?(\d)", word.strip(), re.IGNORECASE)
        if not match:
            raise RepotoolError(f"--sm {word!r} is not understood.", "Give a compute capability, such as 89 or 8.9.")
        capabilities.add(int(match[1] + match[2]))
    return tuple(sorted(capabilities))


def _choose_capabilities(runtime: PlanRuntime, asked: tuple[int, ...], gpu: Gpu | None) -> tuple[int, ...]:
    if runtime is PlanRuntime.RTX and asked:
        return asked
    if gpu is None and runtime is PlanRuntime.RTX:
        raise RepotoolError(
            "No NVIDIA GPU and driver were found, so the GPU to build for is unknown.",
            "Name it with --sm, such as --sm 89 for the RTX 40 series.",
        )
    if gpu is None:
        raise RepotoolError(
            "TensorRT builds on the kind of GPU that will run the engine, and no NVIDIA GPU and driver were found.",
            "Run this on such a machine. Here, `repotool quantize` makes and checks the quantized ONNX file, and "
            "`--runtime rtx --sm 89` builds a TensorRT-RTX engine.",
        )
    if asked not in ((), (gpu.compute_capability,)):
        raise RepotoolError(
            f"TensorRT builds only for the GPU at hand, and {gpu.name} is SM {gpu.compute_capability}.",
            "Leave out --sm, choose another card with CUDA_VISIBLE_DEVICES, or use --runtime rtx.",
        )
    return (gpu.compute_capability,)


def _check_rtx_targets(capabilities: Sequence[int], members: Iterable[str]) -> None:
    known = sorted(int(name.removeprefix("SM")) for name in members if name.startswith("SM"))
    for capability in capabilities:
        if capability not in known:
            raise RepotoolError(
                f"TensorRT-RTX can't build for SM {capability}; its targets are {', '.join(map(str, known))}.",
                "Give one of those to --sm, or use --runtime tensorrt on a machine with that GPU.",
            )
