"""What each release of Triton's container holds, from NVIDIA's compatibility tables and release notes."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from repotool.errors import RepotoolError

OLDEST, NEWEST = "23.01", "26.09"


class TritonImage(NamedTuple):
    """One of NVIDIA's images, and the releases in which repotool knows it."""

    suffix: str
    packages: frozenset[str]  # That a Python model can count on, beside numpy.
    first: str
    last: str


_LLM_PACKAGES = frozenset({"torch", "transformers", "tokenizers", "yaml"})
GENERAL_IMAGE = TritonImage("py3", frozenset(), "23.04", NEWEST)  # The first with latency summaries, which alerts need.
VLLM_IMAGE = TritonImage("vllm-python-py3", _LLM_PACKAGES | {"vllm"}, "24.04", NEWEST)
TENSORRT_LLM_IMAGE = TritonImage("trtllm-python-py3", _LLM_PACKAGES | {"tensorrt_llm"}, "24.04", "26.07")
IMAGES = (GENERAL_IMAGE, VLLM_IMAGE, TENSORRT_LLM_IMAGE)

# The first release whose config has the field, by the schema in that release's tritonclient.
FIELDS_SINCE = {
    "iterative_sequence": "23.11",
    "use_growable_memory": "23.11",
    "use_same_buffer_for_input_output": "23.11",
    "runtime": "24.01",
    "is_non_linear_format_io": "24.08",
    "model_metrics": "24.11",
    "max_inflight_requests": "25.11",
}
# By docs/introduction/compatibility.md in Triton's server repository, which starts at 24.04, and its build.py before.
# Each entry holds from its release until the next entry.
_ONNX_RUNTIME = {
    OLDEST: None,
    "23.12": "1.16",
    "24.01": None,
    "24.04": "1.17",
    "24.05": "1.18",
    "24.09": "1.19",
    "24.12": "1.20",
    "25.03": "1.21",
    "25.05": "1.22",
    "25.08": "1.23",
    "26.02": "1.24",
    "26.07": "1.27",
    "26.08": "1.28",
    "26.09": "1.30",
}
# The newest IR version and default-domain opset that each ONNX Runtime loads: by its compatibility table up to 1.18,
# and from there by loading models in its wheels.
_ONNX_LIMITS = {
    "1.16": (9, 19),
    "1.17": (9, 20),
    "1.18": (10, 21),
    "1.19": (10, 21),
    "1.20": (10, 21),
    "1.21": (10, 22),
    "1.22": (10, 22),
    "1.23": (11, 23),
    "1.24": (13, 25),
    "1.27": (13, 26),
    "1.28": (13, 26),
    "1.30": (13, 26),
}
_ONNX_ML_OPSETS = {"1.10": 2, "1.16": 3, "1.17": 4}  # Later ones read 5.
_ONNX_FLOOR = (8, 15)  # ONNX Runtime 1.10, which Triton had long before OLDEST.
# Only the releases for which NVIDIA states it. An image for TensorRT-LLM may have an older one.
_TENSORRT = {
    **{f"23.{month:02}": "8.6" for month in range(4, 13)},
    **{f"24.{month:02}": "8.6" for month in range(1, 5)},
    "24.05": "10.0",
    "24.07": "10.2",
    "24.08": "10.3",
    "24.09": "10.4",
    "24.11": "10.6",
    "24.12": "10.7",
    "25.01": "10.8",
    "25.03": "10.9",
    "25.06": "10.11",
    "25.10": "10.13",
    "25.12": "10.14",
}


@dataclass(frozen=True)
class Release:
    """None stands for what this version of repotool doesn't know."""

    name: str
    onnx_runtime: str | None
    onnx_limits: tuple[int, int]  # Where the runtime is not known, what it reads at the least.
    tensorrt: str | None
    least_onnx_runtime: str  # Its own, or else the last one that is known before it.

    @property
    def onnx_ml_opset(self) -> int:
        return _ONNX_ML_OPSETS.get(self.least_onnx_runtime, 5)


def version_key(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def loads_plan(tensorrt: str, built_by: str, version_compatible: bool) -> bool:
    """A version-compatible plan also loads in the later versions of its major one."""
    held, built = ([int(part) for part in re.findall(r"\d+", each)[:2]] for each in (tensorrt, built_by))
    return held == built or (version_compatible and held[:1] == built[:1] and held > built)


def parse_release(text: str) -> str:
    """`25.01`, from that or from an image tag such as `25.01-py3`."""
    match = re.fullmatch(r"(?:.*:)?r?(\d\d\.(?:0[1-9]|1[0-2]))(?:-.*)?", text.strip())
    if not match:
        raise RepotoolError(f"'{text}' is not a Triton release.", "Give the container's year and month, such as 25.01.")
    if match[1] < OLDEST:
        raise RepotoolError(f"Triton {match[1]} is older than repotool knows.", f"Give {OLDEST} or later.")
    return match[1]


def find_release(name: str) -> Release:
    so_far = [runtime for first, runtime in _ONNX_RUNTIME.items() if first <= name]
    limits = max((_ONNX_LIMITS[runtime] for runtime in so_far if runtime), default=_ONNX_FLOOR)
    least = next(filter(None, reversed(so_far)), "1.10")
    return Release(name, so_far[-1] if OLDEST <= name <= NEWEST else None, limits, _TENSORRT.get(name), least)
