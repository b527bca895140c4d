"""What each release of Triton's container holds, from NVIDIA's compatibility tables and release notes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from repotool.errors import RepotoolError

_Fact = TypeVar("_Fact")
OLDEST, NEWEST = "23.01", "26.09"
TENSORFLOW_DROPPED = "25.03"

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
# Each entry holds from its release until the next entry.
_ONNX_RUNTIME = {
    "23.01": "1.13",
    "23.03": "1.14",
    "23.05": "1.15",
    "23.10": "1.16",
    "24.03": "1.17",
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
# The newest IR version and default-domain opset that each ONNX Runtime loads.
_ONNX_LIMITS = {
    "1.13": (8, 17),
    "1.14": (8, 18),
    "1.15": (9, 19),
    "1.16": (9, 19),
    "1.17": (9, 20),
    "1.18": (10, 21),
    "1.19": (10, 21),
    "1.20": (10, 21),
    "1.21": (10, 22),
    "1.22": (10, 22),
    "1.23": (11, 23),
    "1.24": (13, 25),
}
_TENSORRT = {
    "23.01": "8.5",
    "23.04": "8.6",
    "24.05": "10.0",
    "24.06": "10.1",
    "24.07": "10.2",
    "24.08": "10.3",
    "24.09": "10.4",
    "24.10": "10.5",
    "24.11": "10.6",
    "24.12": "10.7",
    "25.01": "10.8",
    "25.03": "10.9",
    "25.05": "10.10",
    "25.06": "10.11",
    "25.08": "10.13",
    "25.11": "10.14",
    "26.02": None,
}


@dataclass(frozen=True)
class Release:
    """None stands for what this version of repotool doesn't know."""

    name: str
    onnx_runtime: str | None
    onnx_limits: tuple[int, int] | None
    tensorrt: str | None


def parse_release(text: str) -> str:
    """`25.01`, from that or from an image tag such as `25.01-py3`."""
    match = re.fullmatch(r"(?:.*:)?r?(\d\d\.(?:0[1-9]|1[0-2]))(?:-.*)?", text.strip())
    if not match:
        raise RepotoolError(f"'{text}' is not a Triton release.", "Give the container's year and month, such as 25.01.")
    if match[1] < OLDEST:
        raise RepotoolError(f"Triton {match[1]} is older than repotool knows.", f"Give {OLDEST} or later.")
    return match[1]


def newest_known_onnx_limits() -> tuple[int, int]:
    """What a release too new for the table reads at the least."""
    return max(_ONNX_LIMITS.values())


def find_release(name: str) -> Release:
    runtime = _held_by(name, _ONNX_RUNTIME)
    return Release(name, runtime, _ONNX_LIMITS.get(runtime or ""), _held_by(name, _TENSORRT))


def _held_by(name: str, table: Mapping[str, _Fact]) -> _Fact | None:
    return table[max(first for first in table if first <= name)] if OLDEST <= name <= NEWEST else None
