"""Which builds are made for a device, which of them keep their accuracy, and which are worth tuning."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from analyzer.builds.making import BUCKET_PARAMETER, Layout, Made, Maker
from analyzer.builds.original import Original
from analyzer.builds.repository import subject_with
from analyzer.builds.runner import BuildRunner, time_in_turns
from analyzer.result import ORIGINAL, Build
from analyzer.subject import Subject
from analyzer.tuning.constants import MOST_TUNED_BUILDS, TIE
from repotool.errors import RepotoolError
from repotool.formats.ragged import is_ragged
from repotool.graphs.packing import is_packed
from repotool.output.progress import Progress
from repotool.precision import Precision
from repotool.quantize.measures import LEAST_FOR_A_VERDICT, Verdict
from repotool.quantize.options import DEFAULT_THRESHOLDS
from repotool.quantize.source import model_files
from repotool.units import counted

_CLOSE = 0.85  # A build that is timed within this share of the fastest may beat it when tuned.


@dataclass(frozen=True)
class BuildCandidate:
    build: Build
    made: Made | None = None
    subject: Subject | None = None  # With the build in the original's place.

    @property
    def speed(self) -> float:
        return 1 / min(self.build.request_ms.values(), default=math.inf)


@dataclass(frozen=True)
class _Recipe:
    name: str
    precision: Precision
    make: Callable[[Maker, Layout], Made]
    layout: Layout

    @property
    def title(self) -> str:
        return ", ".join(filter(None, (self.name, self.layout)))


@dataclass
class Shortlist:
    original: Original
    on_gpu: bool
    most_batch_ms: float
    scratch: Path
    progress: Progress
    has_time: Callable[[], bool]
    candidates: list[BuildCandidate] = field(default_factory=list)  # The original first.

    def make_all(self) -> Iterator[Build]:
        """The layouts come first, since each precision then takes the fastest of them."""
        original, signature = self.original, self.original.model.versions[-1].signature
        assert signature is not None
        size = sum(file.stat().st_size for file in model_files(signature))
        self.candidates.append(BuildCandidate(Build(ORIGINAL, original.precision, size), subject=original.subject))
        has_buckets = original.tokenizer and BUCKET_PARAMETER in original.tokenizer.config.parameters
        inside = Layout.UNPADDED if is_packed(original.graph) else Layout.PADDED
        layouts = [inside if is_ragged(signature) else Layout.BUCKETS if has_buckets else Layout.AS_SENT]
        for layout in [each for each in self._layouts() if each not in layouts]:
            layouts.append(layout)
            yield self._add(_Recipe("", original.precision, Maker.as_it_is, layout)).build
        if layouts[1:]:
            self._time()
        speeds = {layout: each.speed for layout, each in zip(layouts, self.candidates, strict=True)}
        fastest = max(speeds, key=speeds.__getitem__)
        # No layout does less arithmetic than the one without padding, so a narrow lead over it is likelier noise.
        if speeds.get(Layout.UNPADDED, 0.0) > _CLOSE * speeds[fastest]:
            fastest = Layout.UNPADDED
        for recipe in self._recipes(fastest):
            yield self._add(recipe).build
        self._time()

    def _time(self) -> None:
        chosen = [n for n, each in enumerate(self.candidates) if not each.build.dropped]
        with self.progress.step("Timing the builds"), ExitStack() as stack:
            subjects = filter(None, (self.candidates[n].subject for n in chosen))
            runners = [stack.enter_context(closing(BuildRunner(self.original, each, self.on_gpu))) for each in subjects]
            costs = time_in_turns(runners, runners[0].requests_worth_timing(), self.most_batch_ms)
        for n, own in zip(chosen, costs, strict=True):
            self.candidates[n] = replace(self.candidates[n], build=replace(self.candidates[n].build, request_ms=own))

    def worth_tuning(self) -> list[BuildCandidate]:
        """The others are marked with why they are not."""
        original, *others = self.candidates
        ranked = sorted((each for each in others if each.speed), key=lambda each: -each.speed)
        bar = max([(1 + TIE) * original.speed, *(_CLOSE * each.speed for each in ranked[:1])])
        chosen = [each for each in ranked if each.speed >= bar][:MOST_TUNED_BUILDS]
        for each in (each for each in ranked if each not in chosen):
            rival = f", and the fastest at {chosen[0].speed / original.speed:.2f}" if chosen else ""
            reason = f"Not tuned: it runs at {each.speed / original.speed:.2f} times the original's speed{rival}."
            self.candidates[self.candidates.index(each)] = replace(each, build=replace(each.build, dropped=reason))
        return chosen

    def _layouts(self) -> list[Layout]:
        if not self.original.padding:
            return []
        if is_packed(self.original.graph):
            return [Layout.UNPADDED]
        return [Layout.UNPADDED, Layout.PADDED, *([Layout.BUCKETS] if self.original.tokenizer else [])]

    def _recipes(self, layout: Layout) -> list[_Recipe]:
        """The likeliest to win first. Only ONNX Runtime's backend takes the padding inside a graph."""
        fixed = Layout.BUCKETS if self.original.tokenizer else Layout.AS_SENT
        if not self.on_gpu:
            return [
                _Recipe("int8-dynamic", Precision.INT8, Maker.dynamic_int8, layout),
                _Recipe("int8-static", Precision.INT8, Maker.static_int8, layout),
                _Recipe("openvino", self.original.precision, Maker.openvino, fixed),
            ]
        precisions = Precision.FP16, Precision.FP8, Precision.INT8
        engines = (
            _Recipe(f"tensorrt-{each}", each, partial(Maker.tensorrt, precision=each), fixed) for each in precisions
        )
        return [_Recipe("fp16", Precision.FP16, Maker.fp16, layout), *engines]

    def _add(self, recipe: _Recipe) -> BuildCandidate:
        build = Build(recipe.title, recipe.precision)
        try:
            candidate = self._try(recipe, build)
        except RepotoolError as error:
            candidate = BuildCandidate(replace(build, dropped=str(error)[:1].upper() + str(error)[1:]))
        self.candidates.append(candidate)
        return candidate

    def _try(self, recipe: _Recipe, build: Build) -> BuildCandidate:
        original, folder = self.original, self.scratch / f"build-{len(self.candidates)}"
        is_lossy = recipe.precision is not original.precision
        if is_lossy and original.precision.is_quantized:
            raise RepotoolError("The model is quantized already.")
        if is_lossy and original.samples.is_synthetic:
            raise RepotoolError("Inconclusive: made-up inputs prove no accuracy.", "Give --input-data.")
        if is_lossy and len(original.singles) < LEAST_FOR_A_VERDICT:
            held_out = counted(len({id(each.samples[0]) for each in original.singles}), "sample")
            raise RepotoolError(f"Inconclusive: only {held_out} can be held out.", "Give a few hundred.")
        if not self.has_time():
            raise RepotoolError("There was no time to make it.", "Give a larger --budget.")
        folder.mkdir()
        with self.progress.step(f"Making the build {build.name}"):
            made = recipe.make(Maker(original, folder, self.progress), recipe.layout)
            subject = subject_with(made, original.subject, original.model, folder / "repository")
        limits = DEFAULT_THRESHOLDS[recipe.precision]
        with (
            self.progress.step(f"Checking the build {build.name}"),
            closing(BuildRunner(original, subject, self.on_gpu)) as runner,
        ):
            accuracy = runner.accuracy()
            task = None if original.samples.is_synthetic else accuracy.task(limits)
            cosines = [each.cosine for each in accuracy.outputs if each.cosine is not None]
            size = sum(file.stat().st_size for file in made.files.values())
            build = replace(build, size_bytes=size, cosine=min(cosines, default=None), task=task)
            faults = accuracy.faults(limits) + ([task.reason] if task and task.verdict is Verdict.FAILED else [])
            if faults:
                return BuildCandidate(replace(build, dropped=f"It loses accuracy: {faults[0]}."))
            if is_lossy and task and task.verdict is Verdict.INCONCLUSIVE:
                return BuildCandidate(replace(build, dropped=f"Inconclusive: {task.reason}. Give more."))
            return BuildCandidate(build, made, subject)
