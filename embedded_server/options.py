"""Everything that the command line decides."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from repotool.gpus import Device


class ControlMode(StrEnum):
    NONE = "none"
    POLL = "poll"
    EXPLICIT = "explicit"


class GrpcTransport(StrEnum):
    CORE = "core"
    AIO = "aio"


@dataclass(frozen=True)
class ListenAddress:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Limits:
    request_bytes: int  # Any one request, as it arrives.
    input_bytes: int  # JSON, and anything after decompression.
    queued_bytes: int  # The unanswered requests of one model version.


@dataclass(frozen=True)
class ServerOptions:
    repositories: tuple[Path, ...]
    endpoints: dict[str, ListenAddress]  # Those that are on, of "http", "grpc" and "metrics".
    limits: Limits
    control_mode: ControlMode
    startup_models: tuple[str, ...]
    poll_seconds: float
    device: Device
    config_name: str | None
    auto_complete: bool
    exit_on_error: bool
    strict_readiness: bool
    exit_timeout_seconds: float
    exit_with_stdin: bool
    cache_bytes: int
    allow_shared_memory: bool
    grpc_transport: GrpcTransport
