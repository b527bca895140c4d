"""One analysis as it was asked for, by flags or by a file, before any repository is opened."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from analyzer.candidate import Fields
from analyzer.tuning.space import Narrowing
from perf.endpoint import Protocol, Tls
from repotool.gpus import Device


@dataclass(frozen=True)
class Job:
    """What was not given is None or empty."""

    source: str | None = None
    models: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)  # By the keys of `[analyze]` in repotool.toml.
    rate: float | None = None
    rows: int | None = None
    search: str | None = None
    sweeps: Sequence[str] = ()
    shares: Sequence[str] = ()
    variants: Sequence[str] = ()
    target: str | None = None
    protocol: Protocol | None = None
    device: Device | None = None
    headers: Sequence[str] = ()
    tls: Tls = field(default_factory=Tls)
    metrics_url: str | None = None
    out: Path | None = None
    apply: bool = False
    force: bool = False
    seed: int = 0
    storage: str | None = None

    # Only a file gives these.
    choices: Mapping[str, Sequence[Fields]] = field(default_factory=dict)  # By model.
    bounds: Narrowing = field(default_factory=Narrowing)
    concurrency: int | None = None
    least_throughput: float | None = None  # Rows a second.
    subfolder: Path = Path()  # Of the results, where a file asks for several analyses.
