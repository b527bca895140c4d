"""The steps of a drill, and taking them."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from analyzer.checks.result import Check
from analyzer.drill.findings import DrillStep, StepEvents, check_step
from analyzer.drill.rollout import Rollout
from analyzer.drill.watch import PROBE_INTERVAL_S, Watch
from analyzer.targets.local import LocalTarget
from perf.clients.base import RefusedError, UnreachableError
from repotool.errors import RepotoolError
from repotool.output.progress import Progress
from repotool.units import format_duration

POLL_S = 1
_SETTLE_S = 0.7


@dataclass(frozen=True)
class Drill:
    target: LocalTarget
    entry: str  # The model that gets the traffic.
    rollout: Rollout
    watch: Watch
    polls: bool
    timeout_s: float
    progress: Progress

    def run(self) -> Iterator[Check]:
        started = time.monotonic()
        for step in self._steps():
            with self.progress.step(f"Step: {step.name}"):
                check, started = self._take(step, started)
            yield check

    def _steps(self) -> list[DrillStep]:
        """Each fault is undone before the next, so that what is seen belongs to one of them."""
        rollout = self.rollout
        serves_good, serves_original = self._serves(rollout.good), self._serves(rollout.original)
        good, original = (f"version {each} of {rollout.name} serves" for each in (rollout.good, rollout.original))
        refused = f"version {rollout.corrupt} was refused"
        return [
            DrillStep("steady load", recovers=False),
            DrillStep("good version", rollout.add_good_version, serves_good, good),
            DrillStep("bad config", rollout.break_config, recovers=False, is_unseen=True),
            DrillStep("config mended", rollout.fix_config, serves_good, is_unseen=True),  # Scripts read this name.
            DrillStep("corrupt version", rollout.add_corrupt_version, self._refused_corrupt, refused, recovers=False),
            DrillStep("corrupt version withdrawn", rollout.roll_back, serves_good, is_unseen=True),
            DrillStep("roll back", rollout.roll_back, lambda: serves_original() and not serves_good(), original),
            DrillStep("restart", None, serves_original, original, restarts=True),
        ]

    def _act(self, step: DrillStep) -> None:
        if step.restarts:
            self.target.stop()
            self.target.start()
            self.target.wait_until_live()
        elif step.change:
            step.change()
            if not self.polls:
                self.target.client.load(self.rollout.name)

    def _serves(self, version: int) -> Callable[[], bool]:
        client = self.target.client
        return lambda: client.is_model_ready(self.rollout.name, str(version)) and client.is_model_ready(self.entry)

    def _refused_corrupt(self) -> bool:
        wanted = {"name": self.rollout.name, "version": str(self.rollout.corrupt), "state": "UNAVAILABLE"}
        return any(wanted.items() <= entry.items() for entry in self.target.client.repository_index())

    def _take(self, step: DrillStep, started: float) -> tuple[Check, float]:
        """Steps abut, so that every reply belongs to one. Returns when this one ended."""
        notes, acted = [], time.monotonic()
        try:
            self._act(step)
        except RefusedError as error:
            notes.append(f"The load call was refused: {error.cause[:300]}")
        except RepotoolError as error:
            notes.append(error.cause)
        done = self._wait(step.is_done)
        if done is None:
            waited = f"{format_duration(self.timeout_s)} passed, and not yet: {step.outcome or 'the model serves'}."
            notes.append(self.target.death_notice() or waited)
        else:
            time.sleep(_SETTLE_S + (2 * POLL_S if self.polls and step.is_unseen else 0))
            if step.recovers:
                self._wait(lambda: self.target.client.is_ready() or self._is_at_rest())
            self._wait_for_news()
        ended = time.monotonic()
        replies = [reply for reply in self.watch.replies if started < reply.at <= ended]
        probes = [probe for probe in self.watch.probes if started < probe.at <= ended]
        return check_step(self.entry, step, StepEvents(acted, done, replies, probes, notes)), ended

    def _is_at_rest(self) -> bool:
        return not any(each.get("state") in ("LOADING", "UNLOADING") for each in self.target.client.repository_index())

    def _wait_for_news(self) -> None:
        """So that a step's last reply and last probe show how it ended."""
        now, watch = time.monotonic(), self.watch
        self._wait(lambda: any(reply.at - reply.latency_s > now for reply in watch.replies[-1:]))
        self._wait(lambda: any(probe.at > now for probe in watch.probes[-1:]))

    def _wait(self, condition: Callable[[], bool]) -> float | None:
        deadline = time.monotonic() + self.timeout_s
        while time.monotonic() < deadline:
            with suppress(RefusedError, UnreachableError):
                if condition():
                    return time.monotonic()
            if self.target.death_notice():
                break
            time.sleep(PROBE_INTERVAL_S)
        return None
