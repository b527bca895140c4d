"""From the options of `perf` to the runs that it makes."""

from dataclasses import dataclass, replace
from pathlib import Path

from perf.arrivals import Schedule, read_replay
from perf.commands.levels import parse_levels
from perf.meter import Load
from repotool.errors import RepotoolError
from repotool.units import parse_duration

# The duration of a run and the timeout of a request, in seconds.
_TENSOR_DEFAULTS = 10.0, 30.0
_STREAM_DEFAULTS = 30.0, 300.0
_STREAM_SEARCH_S = 600.0


@dataclass(frozen=True)
class LoadFlags:
    rate: str | None
    concurrency: str | None
    schedule: Schedule
    replay: Path | None
    duration: str | None
    warmup: str | None
    timeout: str | None
    seed: int
    intervals: Path | None = None  # Between arrivals, in place of `replay`.

    def loads(self, has_slo: bool, streams: bool) -> tuple[Load, list[Load]]:
        """What all the runs have in common, and the runs: none where the rate is to be searched for."""
        if self.replay and self.intervals:
            raise RepotoolError("--replay and --request-intervals both give the arrivals.", "Keep one.")
        path = self.replay or self.intervals
        recorded = read_replay(path, of_intervals=bool(self.intervals)) if path else None
        rate = self.rate or (str(recorded.rate) if recorded else None)
        if rate and self.concurrency:
            raise RepotoolError(
                "A run has either a rate or a concurrency.", "Drop --concurrency, or --rate and --replay."
            )
        searches = has_slo and not (rate or self.concurrency)
        duration, timeout = _STREAM_DEFAULTS if streams else _TENSOR_DEFAULTS
        duration = recorded.duration if recorded else _STREAM_SEARCH_S if streams and searches else duration
        duration = parse_duration(self.duration, "--duration") if self.duration else duration
        timeout = parse_duration(self.timeout, "--timeout") if self.timeout else timeout
        if not (duration and timeout):
            raise RepotoolError("--duration and --timeout can't be zero.", "Give a time such as 10s.")
        warmup = 0.0 if recorded else duration / 10 if streams else min(duration / 10, 2.0)
        warmup = parse_duration(self.warmup, "--warmup") if self.warmup else warmup
        template = Load(duration, warmup=warmup, seed=self.seed, schedule=recorded or self.schedule, timeout=timeout)
        if rate:
            return template, [replace(template, rate=level) for level in parse_levels(rate, "--rate")]
        return template, [] if searches else [replace(template, concurrency=level) for level in self._concurrencies()]

    def _concurrencies(self) -> list[int]:
        levels = parse_levels(self.concurrency or "1", "--concurrency")
        if any(level != int(level) or level > 10_000 for level in levels):
            raise RepotoolError(f"--concurrency {self.concurrency} is out of range.", "Use whole numbers up to 10,000.")
        return [int(level) for level in levels]
