"""The counters of one model version, which the statistics routes and the metrics both show. Loop thread only."""

import time
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from embedded_server.messages import Request

FailureReason = Literal["REJECTED", "CANCELED", "BACKEND", "OTHER"]
COMPUTE_PHASES = ("compute_input", "compute_infer", "compute_output")
_PHASES = ("success", "fail", "queue", *COMPUTE_PHASES, "cache_hit", "cache_miss")


@dataclass(slots=True)
class Duration:
    count: int = 0
    ns: int = 0

    def add(self, ns: int, count: int = 1) -> None:
        self.count += count
        self.ns += ns


@dataclass
class Statistics:
    phases: dict[str, Duration] = field(default_factory=lambda: {phase: Duration() for phase in _PHASES})
    batches: dict[int, list[Duration]] = field(default_factory=dict)  # By rows, then by compute phase.
    failures: Counter[FailureReason] = field(default_factory=Counter)
    rows: int = 0
    executions: int = 0
    last_inference_ms: int = 0

    def record_execution(self, rows: int, compute_ns: tuple[int, int, int]) -> None:
        self.executions += 1
        durations = self.batches.get(rows) or self.batches.setdefault(rows, [Duration() for _ in COMPUTE_PHASES])
        for duration, ns in zip(durations, compute_ns, strict=True):
            duration.add(ns)

    def record_successes(self, requests: list[Request], started_ns: int, compute_ns: tuple[int, int, int]) -> None:
        """As in Triton, each request is charged the compute time of its whole batch."""
        count = len(requests)
        queued_ns = 0
        for request in requests:
            queued_ns += request.queued_ns
            self.rows += request.rows
        self.phases["success"].add(count * time.monotonic_ns() - queued_ns, count)
        self.phases["queue"].add(count * started_ns - queued_ns, count)
        for phase, ns in zip(COMPUTE_PHASES, compute_ns, strict=True):
            self.phases[phase].add(count * ns, count)
        self._touch()

    def record_failure(self, request: Request, reason: FailureReason) -> None:
        self.phases["fail"].add(time.monotonic_ns() - request.queued_ns)
        self.failures[reason] += 1

    def record_cache_hit(self, lookup_ns: int) -> None:
        self.phases["success"].add(lookup_ns)
        self.phases["queue"].add(0)
        self.phases["cache_hit"].add(lookup_ns)
        self._touch()

    def describe(self) -> dict[str, Any]:
        """The fields of the protocol's `ModelStatistics`, but for the name and version."""
        return {
            "last_inference": self.last_inference_ms,
            "inference_count": self.rows,
            "execution_count": self.executions,
            "inference_stats": {phase: asdict(duration) for phase, duration in self.phases.items()},
            "response_stats": {},
            "batch_stats": [
                {"batch_size": rows, **{p: asdict(each) for p, each in zip(COMPUTE_PHASES, durations, strict=True)}}
                for rows, durations in sorted(self.batches.items())
            ],
            "memory_usage": [],
        }

    def _touch(self) -> None:
        self.last_inference_ms = time.time_ns() // 1_000_000
