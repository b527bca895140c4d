"""A gate from start to end, cheapest check first."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from analyzer.checks.result import Check, CheckStatus
from analyzer.checks.server import ModelServer, Served, open_server
from analyzer.gate.baseline import Baseline
from analyzer.gate.options import GateCheck, GateOptions
from analyzer.gate.regression import Side, check_regression
from analyzer.gate.removals import check_removals
from analyzer.gate.slo import check_slo
from analyzer.gate.under_load import LoadedAnswers
from analyzer.golden.checking import (
    CONTRACT,
    SERVER,
    GoldenOptions,
    check_callee,
    check_goldens,
    checker_for,
    left_out,
    no_goldens,
    try_to_serve,
)
from analyzer.golden.reading import GoldenFile
from analyzer.subject import table_sizes
from perf.clients.base import StuckModelError
from perf.gpu_telemetry import gpu_use, sampling
from perf.measurement import GpuUse
from perf.meter import Load, Meter, MeterOptions
from perf.workload import InputChoice, Workload, build_workload
from repotool.errors import RepotoolError
from repotool.output.progress import Progress
from repotool.repository import Severity
from repotool.units import format_size
from repotool.validate.reports import summary
from repotool.validate.review import Scope, review, with_settings

_ASKED = "skipped, as asked"
_SATURATION_S = 2.0
_MOST_IN_FLIGHT = 512
_SAMPLED_ANSWERS = 2000
_SAMPLED_IN_A_TURN = 16


def check_validity(path: Path, names: list[str]) -> Check:
    scope = with_settings(Scope(path, only=tuple(names) or None))
    result = review(scope)
    faults = [str(each) for each in result.diagnostics if each.severity in (Severity.ERROR, Severity.WARNING)]
    counts = summary(result.diagnostics, len(result.models)).partition(". ")[0].rstrip(".")
    return Check("", GateCheck.VALIDATE, CheckStatus.PASSED if result.passed else CheckStatus.FAILED, counts, faults)


@dataclass(frozen=True)
class GateRun:
    server: ModelServer
    options: GateOptions
    goldens: Mapping[str, GoldenFile | None]
    baseline: Baseline | None
    scratch: Path
    progress: Progress
    _loaded: dict[str, LoadedAnswers] = field(default_factory=dict)

    def run(self) -> Iterator[Check]:
        sound: dict[str, Served] = {}
        selection = self.server.selection
        yield from left_out(selection)
        if self.baseline and GateCheck.CONTRACT not in self.options.skip:
            yield from check_removals(self.baseline, self.server, self.options.removed)
        caps_memory = self.options.max_gpu_memory is not None and GateCheck.GPU_MEMORY not in self.options.skip
        # The baseline starts only after this, since it would share the GPU.
        with sampling(self.server.target.gpu_probe if caps_memory else None) as samples:
            for model in selection.models:
                if model.name in self.options.models or self.goldens[model.name]:
                    with self.progress.step(f"Checking {model.name!r}"):
                        yield from self._check_answers(model.name, sound)
            for model in selection.models if GateCheck.GOLDENS not in self.options.skip else ():
                if not (model.name in self.options.models or self.goldens[model.name]):
                    yield check_callee(self.server, model)
            measured = [sound[name] for name in self.options.models if name in sound]
            for served in measured:
                yield self._check_slo(served)
            doubts = [doubt for served in measured if caps_memory and samples and (doubt := self._saturate(served))]
        doubts += [f"{name!r} was not put under load." for name in self.options.models if name not in sound]
        yield self._check_memory(samples, doubts)
        yield from self._check_regressions(measured)
        yield from (answers.check() for answers in self._loaded.values() if answers.was_loaded)

    def _check_answers(self, name: str, sound: dict[str, Served]) -> Iterator[Check]:
        """Adds the model to `sound` if it can be put under load."""
        ready, served = try_to_serve(self.server, name)
        yield ready
        if served is None:
            return
        sound[name], skip, file = served, self.options.skip, self.goldens[name]
        yield from (
            Check(name, part, CheckStatus.SKIPPED, _ASKED)
            for part in (GateCheck.CONTRACT, GateCheck.GOLDENS)
            if part in skip
        )
        if file is None:
            if GateCheck.GOLDENS not in skip:
                yield no_goldens(name)
            return
        wanted = GoldenOptions(
            check_contract=GateCheck.CONTRACT not in skip, check_answers=GateCheck.GOLDENS not in skip
        )
        is_right = wanted.check_answers
        for check in check_goldens(self.server, served, file, wanted):
            is_right &= check.status is not CheckStatus.FAILED
            if check.status is CheckStatus.FAILED and (check.name in (CONTRACT, SERVER) or not served.client.is_live()):
                sound.pop(name, None)
            yield check
        if is_right:
            goldens = file.read(served.interface)
            self._loaded[name] = LoadedAnswers(served, goldens.for_load, checker_for(goldens, served, wanted))

    def _check_slo(self, served: Served) -> Check:
        name, options = served.name, self.options.models[served.name]
        if GateCheck.SLO in self.options.skip or not options.objectives:
            return Check(name, GateCheck.SLO, CheckStatus.SKIPPED, _ASKED if options.objectives else "none is set")
        step = self.progress.step(f"Measuring {name!r} at {options.rate:g} requests/s")
        try:
            with step, self._meter(self.server, served, _SAMPLED_ANSWERS) as meter:
                return check_slo(name, meter, options)
        except RepotoolError as error:
            return self._unmeasured(name, GateCheck.SLO, error)

    def _saturate(self, served: Served) -> str | None:
        """Memory peaks with the largest batch. Returns why that could not be brought about, if so."""
        try:
            with (
                self.progress.step(f"Saturating {served.name!r}"),
                self._meter(self.server, served, _SAMPLED_ANSWERS) as meter,
            ):
                instances = max((group.count for each in served.configs for group in each.instance_group), default=1)
                concurrency = 2 * max(1, instances) * (served.interface.max_batch_size or 1)
                run = meter.measure(Load(_SATURATION_S, concurrency=min(concurrency, _MOST_IN_FLIGHT)))
        except RepotoolError as error:
            return f"{served.name!r} was not put under load: {error}"
        return f"{served.name!r} failed under load: {next(iter(run.error_messages))}" if run.errors else None

    def _check_memory(self, samples: list[GpuUse], doubts: list[str]) -> Check:
        cap, use = self.options.max_gpu_memory, gpu_use(samples)
        if cap is None or GateCheck.GPU_MEMORY in self.options.skip:
            return Check("", GateCheck.GPU_MEMORY, CheckStatus.SKIPPED, "no cap is set" if cap is None else _ASKED)
        if use is None or use.memory_mib is None:
            help = "Run it on a GPU, give a running server's --metrics-url, or add --skip gpu-memory."
            return Check("", GateCheck.GPU_MEMORY, CheckStatus.INCONCLUSIVE, "no GPU memory could be measured", [help])
        peak = use.memory_mib * (1 << 20)
        status = CheckStatus.FAILED if peak > cap else CheckStatus.INCONCLUSIVE if doubts else CheckStatus.PASSED
        text = f"the peak is {format_size(peak)} ({use.memory_source}), and the cap is {format_size(cap)}"
        return Check("", GateCheck.GPU_MEMORY, status, text, doubts, {"gpu_memory_mib": use.memory_mib})

    def _check_regressions(self, measured: list[Served]) -> Iterator[Check]:
        baseline = self.baseline
        if baseline is None:
            yield Check(
                "", GateCheck.REGRESSION, CheckStatus.SKIPPED, _ASKED if self.options.baseline else "no baseline is set"
            )
            return
        with ExitStack() as stack:
            other: ModelServer | None = None
            for served in measured:
                name = served.name
                if baseline.selection is None or name not in baseline.selection.needs:
                    yield Check(name, GateCheck.REGRESSION, CheckStatus.SKIPPED, f"it is new since {baseline.name}")
                elif served.interface.decoupled:
                    yield Check(name, GateCheck.REGRESSION, CheckStatus.SKIPPED, "streams are not timed")
                else:
                    log = self.scratch / "baseline.log"
                    other = other or stack.enter_context(open_server(baseline.target, baseline.selection, log))
                    yield self._check_regression(served, other, baseline.name)

    def _check_regression(self, served: Served, other: ModelServer, against: str) -> Check:
        name = served.name
        with self.progress.step(f"Measuring {name!r} and its baseline in turns"), ExitStack() as meters:

            def side(server: ModelServer) -> Side:
                server.serve(name)
                # One process each, since a second on one side only would tilt the comparison.
                meter = meters.enter_context(self._meter(server, served, _SAMPLED_IN_A_TURN, processes=1))
                return Side(meter, partial(server.restart, name))

            try:
                candidate = side(self.server)
                try:
                    baseline = side(other)
                except RepotoolError as error:
                    raise RepotoolError(f"In {against}: {error.cause}", error.help) from error
                return check_regression(served.interface, baseline, candidate, self.options.models[name], against)
            except RepotoolError as error:
                return self._unmeasured(name, GateCheck.REGRESSION, error)

    @contextmanager
    def _meter(
        self, server: ModelServer, served: Served, sampled: int, processes: int | None = None
    ) -> Iterator[Meter]:
        """A baseline's answers are sampled too, so that both sides cost the generator the same."""
        answers = self._loaded.get(served.name)
        options = MeterOptions(processes, sampled_answers=sampled if answers else 0)
        if answers and server is self.server:
            options = replace(options, on_sample=answers.add)
        with Meter(server.target.endpoint, [self._workload(served)], options) as meter:
            yield meter
        if answers and server is self.server:
            answers.ask_again()

    def _unmeasured(self, name: str, part: GateCheck, error: RepotoolError) -> Check:
        if notice := self.server.target.death_notice():
            return Check(name, part, CheckStatus.FAILED, notice)
        if isinstance(error, StuckModelError):
            return Check(name, part, CheckStatus.FAILED, error.cause)
        return Check(name, part, CheckStatus.INCONCLUSIVE, "it could not be measured", [str(error)])

    def _workload(self, served: Served) -> Workload:
        """The goldens' inputs, unless the settings give others."""
        model, choice, file = served.interface, self.options.models[served.name].inputs, self.goldens[served.name]
        cases = file.read(model).for_load if file and choice is None and not model.decoupled else []
        if not cases:
            needed = self.server.selection.needs[model.name]
            limits = {} if any(each.errors for each in needed) else table_sizes(needed[0], needed)
            return build_workload(model, choice or InputChoice(), limits)
        sequences = [[step.inputs for step in case.steps] for case in cases]
        return Workload(model, sequences if model.stateful else [[steps[0] for steps in sequences]], "the goldens")
