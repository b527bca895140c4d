"""One worker's part of one run. Latency counts from when a request was due, whatever held it up."""

import asyncio
import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Sequence

import numpy as np

from perf.clients import open_sender
from perf.endpoint import Endpoint
from perf.generator.alarm import Alarm
from perf.generator.answer_sample import AnswerSample
from perf.generator.messages import Records, RunPlan, Script
from perf.generator.stream_sender import StreamSender

# Further requests wait in the generator, with their clocks running. This stays below the usual limit on open files.
MAX_IN_FLIGHT = 900
_OPEN_LOOP_CONNECTIONS = 64
_WATCH_INTERVAL_S = 0.02


class _Cursor:
    """A place in a script."""

    def __init__(self, script: Script, position: int) -> None:
        self._script = script
        self._position = position % len(script.payloads)

    def take(self) -> bytes:
        payload = self._script.payloads[self._position]
        self._position = (self._position + 1) % len(self._script.payloads)
        return payload

    @property
    def place(self) -> int:
        return self._script.first + self._position

    @property
    def is_in_sequence(self) -> bool:
        ends = self._script.sequence_ends
        return bool(ends) and self._position != 0 and self._position - 1 not in ends

    def closing_payload(self) -> bytes:
        """The request that ends the open sequence, which would otherwise hold its slot until it times out."""
        return self._script.payloads[next(end for end in self._script.sequence_ends if end >= self._position)]


def _permits(scripts: Sequence[Script], in_flight: int, start: int) -> deque[_Cursor]:
    """A request takes one of these to be sent, and returns it with its answer."""
    if scripts[0].sequence_ends:
        return deque(_Cursor(script, 0) for script in scripts)
    return deque([_Cursor(scripts[0], start)] * in_flight)


class Driver:
    def __init__(self, endpoint: Endpoint, scripts: Sequence[Sequence[Script]], plan: RunPlan) -> None:
        self._plan = plan
        form = scripts[0][0].stream_format
        self._streams = StreamSender(endpoint, form, self._on_answer) if form else None
        self._sender = self._streams or open_sender(endpoint, self._on_answer)
        random = np.random.default_rng(plan.seed)
        in_flight = plan.concurrency or MAX_IN_FLIGHT // len(scripts)
        self._free = [_permits(each, in_flight, int(random.integers(1 << 30))) for each in scripts]
        self._held_back: list[deque[int]] = [deque() for _ in scripts]
        self._choices = itertools.cycle(random.choice(len(scripts), 10_007, p=plan.shares).tolist())
        self._arrivals: deque[float] = deque([] if plan.arrivals is None else plan.arrivals.tolist())
        self._due: list[float] = []
        self._lag: list[float] = []
        self._finished: list[float] = []
        self._model: list[int] = []
        self._failed: list[int] = []
        self._errors: Counter[str] = Counter()
        self._in_flight: dict[int, _Cursor] = {}
        self._sample = AnswerSample(plan.sampled_answers) if plan.sampled_answers else None
        self._closing_sequences = 0
        self._oldest = 0
        self._abandoned = False
        self._start = 0.0

    async def connect(self) -> None:
        await self._sender.connect(self._plan.concurrency or _OPEN_LOOP_CONNECTIONS)

    async def run(self, start: float) -> Records:
        self._start = start
        while (early := start - time.monotonic()) > 0:  # The loop's timers round to a millisecond, either way.
            await asyncio.sleep(early)
        cpu_before = time.process_time()
        self._alarm = Alarm(self._on_alarm)
        try:
            for _ in range(self._plan.concurrency):
                self._take_up(self._now(), 0.0)
            self._on_alarm()
            await self._watch()
            cpu_share = (time.process_time() - cpu_before) / max(self._now(), 1e-3)
            await self._end_sequences()
        finally:
            self._alarm.close()
            await self._sender.close()
        return self._records(cpu_share)

    def _now(self) -> float:
        return time.monotonic() - self._start

    def _on_alarm(self) -> None:
        arrivals, now = self._arrivals, self._now()
        while arrivals and arrivals[0] <= now:
            due = arrivals.popleft()
            self._take_up(due, self._now() - due)
        if arrivals:
            self._alarm.set(self._start + arrivals[0])
        else:
            self._alarm.close()

    def _take_up(self, due: float, lag: float) -> None:
        number, model = len(self._due), next(self._choices)
        self._due.append(due)
        self._lag.append(lag)
        self._finished.append(math.nan)
        self._model.append(model)
        if self._free[model]:
            self._send(number, self._free[model].popleft())
        else:
            self._held_back[model].append(number)

    def _send(self, number: int, cursor: _Cursor) -> None:
        self._in_flight[number] = cursor
        keep = self._sample.place_for(number, cursor.place) if self._sample else None
        self._sender.send(number, cursor.take(), keep)

    def _on_answer(self, number: int, error: str | None) -> None:
        if number < 0:
            self._closing_sequences -= 1
            return
        now = self._finished[number] = self._now()
        if error is not None:
            self._failed.append(number)
            self._errors[error] += 1
        elif self._sample:
            self._sample.on_answer(number)
        model, cursor = self._model[number], self._in_flight.pop(number)
        if self._held_back[model]:
            self._send(self._held_back[model].popleft(), cursor)
        elif cursor.is_in_sequence:
            # Open sequences take turns ahead of new ones, so that at a low rate none idles until it expires.
            self._free[model].insert(sum(other.is_in_sequence for other in self._free[model]), cursor)
        else:
            self._free[model].append(cursor)
        if self._plan.concurrency and now < self._plan.duration and not self._abandoned:
            self._take_up(now, 0.0)

    async def _watch(self) -> None:
        """Return when every request has its answer, or when the oldest has waited past the timeout."""
        while True:
            while self._oldest < len(self._due) and not math.isnan(self._finished[self._oldest]):
                self._oldest += 1
            if self._oldest == len(self._due) and not self._arrivals:
                return
            waited = self._now() - self._due[self._oldest] if self._oldest < len(self._due) else 0.0
            if waited > self._plan.timeout:
                self._abandoned = True
                return
            if waited > self._plan.abandon_after or (self._failed and math.isfinite(self._plan.abandon_after)):
                self._abandoned = True
                self._arrivals.clear()
            await asyncio.sleep(_WATCH_INTERVAL_S)

    async def _end_sequences(self) -> None:
        for cursor in itertools.chain(*self._free):
            if cursor.is_in_sequence:
                self._closing_sequences += 1
                self._sender.send(-self._closing_sequences, cursor.closing_payload())
        deadline = self._now() + self._plan.timeout
        while self._closing_sequences and self._now() < deadline:
            await asyncio.sleep(_WATCH_INTERVAL_S)

    def _records(self, cpu_share: float) -> Records:
        finished = np.array(self._finished, float)
        failed = np.isnan(finished)
        if unanswered := int(failed.sum()):
            self._errors[f"unanswered when a request had waited {self._plan.timeout:g} s"] += unanswered
        finished[failed] = self._now()
        failed[self._failed] = True
        due, lag, model = np.array(self._due, float), np.array(self._lag, float), np.array(self._model, np.int64)
        generations = list(map(self._streams.generations.get, range(len(due)))) if self._streams else []
        answers = self._sample.answers(set(np.flatnonzero(failed).tolist())) if self._sample else []
        columns = due, lag, finished, failed, model
        return Records(*columns, self._errors, self._abandoned, cpu_share, self._start, generations, answers)
