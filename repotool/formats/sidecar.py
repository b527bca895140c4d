"""What `build-engine` records beside a plan, since a plan can be opened only on a GPU like the one it was built for."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from repotool.files import file_sha256
from repotool.formats.errors import SignatureUnavailableError
from repotool.formats.signature import ModelTensor, Profile, ShapeRange
from repotool.tensors.datatypes import DataType

FORMAT_VERSION = 1
_REBUILD = "Build the engine again with `repotool build-engine`."


class PlanRuntime(StrEnum):
    TENSORRT = "tensorrt"
    RTX = "rtx"

    @property
    def label(self) -> str:
        return "TensorRT-RTX" if self is PlanRuntime.RTX else "TensorRT"


class SidecarError(SignatureUnavailableError):
    """The sidecar is unreadable, too new, or was written for another plan."""


@dataclass(frozen=True)
class SourceFile:
    path: str  # Relative to the plan's folder, with forward slashes.
    sha256: str


@dataclass(frozen=True)
class Sidecar:
    plan_sha256: str
    runtime: PlanRuntime
    tensorrt_version: str  # Such as "10.13.3.9".
    gpu: str | None  # The card that built it; None for a build on the CPU.
    compute_capabilities: tuple[int, ...]  # 89 for SM 8.9.
    precision: str
    inputs: tuple[ModelTensor, ...]
    outputs: tuple[ModelTensor, ...]
    profiles: tuple[Profile, ...]
    sources: tuple[SourceFile, ...]  # The model file, then its external data.
    fingerprint: str  # Of all that went into the build: an equal one means that nothing need be rebuilt.
    quantization: Mapping[str, Any] | None = None  # With the accuracy of the graph; see docs/build-engine.md.
    engine_check: Mapping[str, Any] | None = None  # The engine's own accuracy and speed; None if it has not run.
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_version_compatible(self) -> bool:
        return isinstance(self.settings, dict) and bool(self.settings.get("version_compatible"))

    def changed_sources(self, plan: Path) -> list[Path]:
        """The source files whose content is no longer what was built. One that is not on this machine isn't listed."""
        files = ((plan.parent / source.path, source.sha256) for source in self.sources)
        return [path.resolve() for path, sha256 in files if path.is_file() and file_sha256(path) != sha256]

    def to_json(self) -> str:
        fields = {"format_version": FORMAT_VERSION, **asdict(self)}
        for side in ("inputs", "outputs"):
            fields[side] = [{key: each[key] for key in ("name", "datatype", "shape")} for each in fields[side]]
        return json.dumps(fields, indent=2, allow_nan=False) + "\n"


def sidecar_path(plan: Path) -> Path:
    return plan.with_name(f"{plan.name}.json")


def read_sidecar(plan: Path) -> Sidecar | None:
    """None if the plan has no sidecar. Raises SidecarError if it has one that can't be trusted."""
    path = sidecar_path(plan)
    if not path.is_file():
        return None
    try:
        fields = json.loads(path.read_bytes())
        if fields["format_version"] > FORMAT_VERSION:
            fault = f"has format_version {fields['format_version']}, and this repotool reads up to {FORMAT_VERSION}."
            raise SidecarError(path, fault, "Upgrade repotool.")
        sidecar = _from_fields(fields)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise SidecarError(path, f"is not a readable sidecar ({type(error).__name__}: {error}).", _REBUILD) from error
    if not plan.is_file() or file_sha256(plan) != sidecar.plan_sha256:
        fault = f"was written for another plan: the hash of {plan.name} differs."
        raise SidecarError(path, fault, f"{_REBUILD} If the plan was replaced on purpose, delete {path.name}.")
    return sidecar


def _from_fields(fields: dict[str, Any]) -> Sidecar:
    return Sidecar(
        plan_sha256=fields["plan_sha256"],
        runtime=PlanRuntime(fields["runtime"]),
        tensorrt_version=str(fields["tensorrt_version"]),
        gpu=fields["gpu"],
        compute_capabilities=tuple(map(int, fields["compute_capabilities"])),
        precision=str(fields["precision"]),
        inputs=tuple(map(tensor_from_json, fields["inputs"])),
        outputs=tuple(map(tensor_from_json, fields["outputs"])),
        profiles=tuple({name: _range(each) for name, each in profile.items()} for profile in fields["profiles"]),
        sources=tuple(SourceFile(str(source["path"]), source["sha256"]) for source in fields["sources"]),
        fingerprint=fields["fingerprint"],
        quantization=fields.get("quantization"),
        engine_check=fields.get("engine_check"),
        settings=fields.get("settings", {}),
    )


def tensor_from_json(fields: dict[str, Any]) -> ModelTensor:
    return ModelTensor(str(fields["name"]), DataType(fields["datatype"]), tuple(map(int, fields["shape"])))


def _range(fields: dict[str, Any]) -> ShapeRange:
    return ShapeRange(*(tuple(map(int, fields[bound])) for bound in ("minimum", "optimum", "maximum")))
