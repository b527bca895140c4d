"""What one step of a drill did to clients."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from analyzer.checks.result import Check, CheckStatus
from analyzer.drill.watch import Probe, Reply
from perf.figures import figure
from repotool.units import format_duration

_READY, _NOT_READY = "ready", "not ready"
_TURNED_UNREADY = (
    "A readiness probe on the server would now take every replica that reads this repository out of service, though "
    "they all still answer. Probe the model's own readiness, or start the server with --strict-readiness=false."
)
_STAYS_UNREADY = "The server goes on counting the failed version against its readiness, though its files are gone."
_ERRORS_SHOWN = 3


@dataclass(frozen=True)
class DrillStep:
    name: str
    change: Callable[[], None] | None = None  # To the repository.
    is_done: Callable[[], bool] = lambda: True
    outcome: str = ""  # What `is_done` shows.
    recovers: bool = True  # It should leave the server well.
    is_unseen: bool = False  # Nothing shows when a polling server has noticed it.
    restarts: bool = False  # Only this may lose requests.


@dataclass(frozen=True)
class StepEvents:
    acted_at: float
    done_at: float | None
    replies: Sequence[Reply]
    probes: Sequence[Probe]
    notes: Sequence[str]


def check_step(model: str, step: DrillStep, events: StepEvents) -> Check:
    """Readiness is reported and never fails a step, since it follows from the server's flags and not the model."""
    replies, is_done = events.replies, events.done_at is not None
    lost = Counter(reply.error for reply in replies if reply.error is not None)
    server = _course(probe.server_ready for probe in events.probes)
    own = _course(probe.model_ready for probe in events.probes)
    answering = bool(replies) and replies[-1].error is None
    is_well = is_done and answering and server[-1:] == own[-1:] == [_READY]
    recovery_s = _recovery_s(step, events) if step.recovers and is_well else None
    slowest_ms = max((reply.latency_s * 1e3 for reply in replies if reply.error is None), default=None)
    parts = [step.outcome] if step.outcome and is_done else []
    parts += [f"lost {lost.total():,} of {len(replies):,} requests", f"slowest {figure(slowest_ms, 'ms')}"]
    parts += [f"server {', then '.join(server)}", f"model {', then '.join(own)}"]
    if recovery_s or (step.recovers and not is_well):
        parts.append(f"all well after {format_duration(recovery_s)}" if recovery_s else "not recovered")
    notes = [*events.notes, *(f"{count:,} failed: {error}" for error, count in lost.most_common(_ERRORS_SHOWN))]
    if answering and server[-1:] == [_NOT_READY]:
        notes.append(_STAYS_UNREADY if step.recovers else _TURNED_UNREADY)
    figures = {
        "requests": len(replies),
        "lost": lost.total(),
        "server_readiness": server,
        "model_readiness": own,
        "recovery_s": recovery_s,
        "slowest_ms": slowest_ms,
    }
    status = CheckStatus.PASSED if is_done and answering and (step.restarts or not lost) else CheckStatus.FAILED
    return Check(model, step.name, status, "; ".join(parts), notes, figures)


def _recovery_s(step: DrillStep, events: StepEvents) -> float:
    """From the change until its outcome showed, and no more requests or probes failed."""
    moments = [events.acted_at, *([events.done_at] if events.done_at and step.outcome else [])]
    moments += [reply.at for reply in events.replies if reply.error is not None]
    moments += [probe.at for probe in events.probes if not (probe.server_ready and probe.model_ready)]
    return max(moments) - events.acted_at


def _course(readings: Iterable[bool]) -> list[str]:
    return [_READY if ready else _NOT_READY for ready, _ in itertools.groupby(readings)]
