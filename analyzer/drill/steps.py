"""The steps of a drill, and what each did to clients."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from analyzer.checks.result import Check, OnStatus, Status
from analyzer.drill.rollout import Rollout
from analyzer.drill.watch import PROBE_INTERVAL_S, Probe, Reply, Watch
from analyzer.targets.local import LocalTarget
from perf.clients.base import RefusedError, UnreachableError
from perf.figures import figure
from repotool.errors import RepotoolError
from repotool.units import format_duration

POLL_S = 1
_SETTLE_S = 0.7
_NOT_READY = (
    "While the server is not ready, Kubernetes takes every replica that sees this repository out of service, though "
    "they still answer. Probe the model's own readiness, or start Triton with --strict-readiness=false."
)


@dataclass(frozen=True)
class Step:
    name: str
    act: Callable[[], object]
    is_done: Callable[[], bool] = lambda: True
    outcome: str = ""  # What `is_done` shows.
    recovers: bool = True  # It should leave the server well, so its time to recover means something.
    lingers_s: float = _SETTLE_S
    may_lose: bool = False


@dataclass(frozen=True)
class Drill:
    target: LocalTarget
    entry: str  # The model that gets the traffic.
    rollout: Rollout
    watch: Watch
    polls: bool
    timeout_s: float
    on_status: OnStatus

    def run(self) -> Iterator[Check]:
        started = time.monotonic()
        for step in self._steps():
            self.on_status(f"Step: {step.name}")
            check, started = self._take(step, started)
            yield check

    def _steps(self) -> list[Step]:
        """Each fault is undone before the next, so that what is seen belongs to one of them."""
        rollout = self.rollout
        # A refused config leaves no trace to wait for, so a polling server is given time for two looks.
        unseen_s = _SETTLE_S + 2 * POLL_S * self.polls

        def serving(version: int) -> str:
            return f"version {version} of {rollout.name} serves"

        return [
            Step("steady load", lambda: None, recovers=False),
            Step(
                "good version",
                self._then_load(rollout.add_good_version),
                self._serves(rollout.good),
                serving(rollout.good),
            ),
            Step("bad config", self._then_load(rollout.break_config), recovers=False, lingers_s=unseen_s),
            Step("config mended", self._then_load(rollout.mend_config), self._serves(rollout.good), lingers_s=unseen_s),
            Step(
                "corrupt version",
                self._then_load(rollout.add_corrupt_version),
                self._has_refused_corrupt,
                f"version {rollout.corrupt} was refused",
                recovers=False,
            ),
            Step(
                "corrupt version withdrawn",
                self._then_load(rollout.roll_back),
                self._serves(rollout.good),
                lingers_s=unseen_s,
            ),
            Step("roll back", self._then_load(rollout.roll_back), self._has_rolled_back, serving(rollout.original)),
            Step("restart", self._restart, self._serves(rollout.original), serving(rollout.original), may_lose=True),
        ]

    def _then_load(self, change: Callable[[], None]) -> Callable[[], None]:
        def act() -> None:
            change()
            if not self.polls:
                self.target.client.load(self.rollout.name)

        return act

    def _restart(self) -> None:
        self.target.stop()
        self.target.start()
        self.target.wait_until_live()

    def _serves(self, version: int) -> Callable[[], bool]:
        client = self.target.client
        return lambda: client.is_model_ready(self.rollout.name, str(version)) and client.is_model_ready(self.entry)

    def _has_rolled_back(self) -> bool:
        return self._serves(self.rollout.original)() and not self._serves(self.rollout.good)()

    def _has_refused_corrupt(self) -> bool:
        wanted = {"name": self.rollout.name, "version": str(self.rollout.corrupt), "state": "UNAVAILABLE"}
        return any(wanted.items() <= entry.items() for entry in self.target.client.repository_index())

    def _take(self, step: Step, started: float) -> tuple[Check, float]:
        """Steps abut, so that every reply belongs to one. Returns when this one ended."""
        notes, acted = [], time.monotonic()
        try:
            step.act()
        except RefusedError as error:
            notes.append(f"The load call was refused: {error.cause[:300]}")
        except RepotoolError as error:
            notes.append(error.cause)
        done = self._wait(step.is_done)
        if done is not None:
            time.sleep(step.lingers_s)
            self._wait(lambda: any(reply.at - reply.latency_s > done for reply in self.watch.replies[-1:]))
        ended = time.monotonic()
        replies = [reply for reply in self.watch.replies if started < reply.at <= ended]
        probes = [probe for probe in self.watch.probes if started < probe.at <= ended]
        return self._judge(step, replies, probes, (acted, done), notes), ended

    def _wait(self, condition: Callable[[], bool]) -> float | None:
        deadline = time.monotonic() + self.timeout_s
        while time.monotonic() < deadline:
            try:
                if condition():
                    return time.monotonic()
            except (RefusedError, UnreachableError):
                pass
            if self.target.death_notice():
                break
            time.sleep(PROBE_INTERVAL_S)
        return None

    def _judge(
        self,
        step: Step,
        replies: Sequence[Reply],
        probes: Sequence[Probe],
        times: tuple[float, float | None],
        notes: list[str],
    ) -> Check:
        (acted, done), lost = times, Counter(reply.error for reply in replies if reply.error is not None)
        server, model = (
            _course([getattr(probe, each) for probe in probes]) for each in ("server_ready", "model_ready")
        )
        troubles = [reply.at for reply in replies if reply.error is not None]
        troubles += [probe.at for probe in probes if not (probe.server_ready and probe.model_ready)]
        answering = bool(replies) and replies[-1].error is None
        well = answering and server[-1:] == model[-1:] == ["ready"]
        recovery_s = max([done, *troubles]) - acted if done is not None and step.recovers and well else None
        slowest_ms = max((reply.latency_s * 1e3 for reply in replies if reply.error is None), default=None)
        parts = [step.outcome] if step.outcome and done is not None else []
        parts += [f"lost {lost.total():,} of {len(replies):,} requests", f"server {' > '.join(server)}"]
        parts += [f"model {' > '.join(model)}", f"slowest answer {figure(slowest_ms, 'ms')}"]
        if step.recovers:
            parts.append("did not recover" if recovery_s is None else f"well after {format_duration(recovery_s)}")
        notes += [f"{count:,} failed: {error}" for error, count in lost.most_common(3)]
        if done is None:
            waited = (
                f"After {format_duration(self.timeout_s)}, it was not so that {step.outcome or 'the model serves'}."
            )
            notes.append(self.target.death_notice() or waited)
        elif answering and server[-1:] == ["not ready"] and not step.recovers:
            notes.append(_NOT_READY)
        sound = done is not None and answering and (step.may_lose or not lost)
        figures = {
            "requests": len(replies),
            "lost": lost.total(),
            "server_readiness": server,
            "model_readiness": model,
            "recovery_s": recovery_s,
            "slowest_ms": slowest_ms,
        }
        return Check(self.entry, step.name, Status.PASSED if sound else Status.FAILED, "; ".join(parts), notes, figures)


def _course(readings: Sequence[bool]) -> list[str]:
    return ["ready" if ready else "not ready" for ready, _ in itertools.groupby(readings)]
