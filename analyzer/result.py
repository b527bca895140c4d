"""The saved result of an analysis, which every report renders. Whatever was not measured is None."""

import difflib
import json
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from analyzer.candidate import Candidate, EngineLimits, Setting
from analyzer.question import Question
from perf.hardware import Hardware
from perf.measurement import Measurement, StreamFigures
from perf.pairs import Ratio
from repotool.errors import RepotoolError
from repotool.precision import Precision
from repotool.quantize.measures import TaskAccuracy

FORMAT_VERSION = 1
RESULT_FILE = "result.json"
LOG_HEADING = "The output of a server that repotool started:\n"  # By which a later run knows the file.
RESULTS_FOLDER = "repotool-results"
ORIGINAL = "original"  # The name of the build that the user has.


class Origin(StrEnum):
    """Why a config was measured."""

    OWN = "yours"
    UNBATCHED = "unbatched"
    SIMULATOR = "simulator"
    OPTUNA = "optuna"
    GRID = "grid"


class Outcome(StrEnum):
    CONFIRMED = "confirmed"
    UNCONFIRMED = "unconfirmed"
    NOT_MET = "not_met"


@dataclass(frozen=True)
class Trial:
    """One config. Its figures are those of its best run within the SLO, or of its lightest where none was."""

    number: int
    origin: Origin
    settings: dict[str, Setting]
    runs: list[Measurement]
    simulated_rate_rps: float | None = None  # Its limit by the corrected cost table.
    interpolated_rate_rps: float | None = None  # The same, as its own runs adjust it.
    max_rate_rps: float | None = None  # The highest that one of its short runs held.
    throughput_rps: float | None = None
    p95_ms: float | None = None
    mean_batch_size: float | None = None
    gpu_memory_mib: float | None = None
    failure: str | None = None  # Why it could not be measured.
    excluded: str | None = None  # Why it may not win.
    limits: EngineLimits | None = None  # A language model has these in place of `settings`.
    stream: StreamFigures | None = None
    interpolation_error: float | None = None  # Only results without a sweep have these two.
    undisturbed_rate_rps: float | None = None
    host_memory_mib: float | None = None

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.settings, self.limits)


@dataclass(frozen=True)
class BatchCosts:
    """Of one model, with a given number of threads for each instance."""

    model: str
    threads: int | None
    batch_ms: dict[int, float]  # By rows, on an instance that runs alone.
    # By the number of instances, and then by rows: the part of a batch that they run side by side. They take turns
    # for the rest, as on one GPU, or on too few cores.
    overlap_ms: dict[int, dict[int, float]] = field(default_factory=dict)
    # Where requests differ in length, the times are those of the median. By rows: the share that grows with length.
    length_share: dict[int, float] = field(default_factory=dict)
    padding_share: float | None = None  # 1 where each row costs as much as its batch's longest, and 0 where its own.


@dataclass(frozen=True)
class SweepPoint:
    """One config at the sweep's rate. A pipeline's batch size, queue time and busy share are its busiest model's."""

    trial: int
    settings: dict[str, Setting]
    limits: EngineLimits | None = None
    p50_ms: float | None = None
    p95_ms: float | None = None
    p99_ms: float | None = None
    throughput_rps: float | None = None
    mean_batch_size: float | None = None
    queue_ms: float | None = None
    busy_share: float | None = None
    host_memory_mib: float | None = None
    gpu_memory_mib: float | None = None
    samples: int | None = None
    errors: int | None = None
    overloaded: bool = False  # Then its latencies are those of a queue that was still growing.
    meets_slo: bool | None = None
    tied: bool = False  # With the winner, within the noise.
    stream: StreamFigures | None = None


@dataclass(frozen=True)
class SweepResult:
    rate: float | None  # None where each config was saturated.
    points: list[SweepPoint]
    seconds: float  # Of each point.
    baselines: list[SweepPoint]  # The user's config and batching off, where they are outside the values asked for.
    skipped: list[str]  # For lack of time.


@dataclass(frozen=True)
class Confirmation:
    runs: list[Measurement]  # The fresh ones, at falling rates. The last decides.
    asked_headroom: float | None = None
    headroom: float | None = None  # Of the first of them.
    batch_time_swing: float | None = None  # By what share the server's batches took longer in slow spells.


@dataclass(frozen=True)
class ConfigChange:
    text: str
    diff: str  # Against the user's; empty where theirs is the best.
    files: dict[str, str] = field(default_factory=dict)  # An engine's arguments, by their place in the model's folder.


def unified_diff(before: str, after: str, path: str) -> str:
    lines = difflib.unified_diff(before.splitlines(), after.splitlines(), f"a/{path}", f"b/{path}", lineterm="", n=2)
    return "".join(f"{line}\n" for line in lines)


@dataclass(frozen=True)
class Best:
    trial: int
    settings: dict[str, Setting]
    max_rate_rps: float
    p95_ms: float | None
    gpu_memory_mib: float | None
    replicas: int | None  # That the question's rate needs.
    run: Measurement  # The one that the figures above come from.
    curve: list[Measurement]  # Every run of this config, by rising rate.
    configs: dict[str, ConfigChange]
    limits: EngineLimits | None = None

    @property
    def label(self) -> str:
        return str(Candidate(self.settings, self.limits))


@dataclass(frozen=True)
class Build:
    """One row of `--variant auto`."""

    name: str
    precision: Precision
    size_bytes: int | None = None
    cosine: float | None = None  # With the original's outputs, on held-out samples. The least of them.
    task: TaskAccuracy | None = None
    request_ms: dict[int, float] = field(default_factory=dict)  # Its cost for each request, by the most in a batch.
    max_rate_rps: float | None = None  # These four are of its best config, if it was tuned.
    p95_ms: float | None = None
    host_memory_mib: float | None = None
    gpu_memory_mib: float | None = None
    dropped: str | None = None  # Why it can't win.
    rate_ratio: Ratio | None = None  # Of its best config's limit to the original's, as they took turns.


@dataclass(frozen=True)
class Setup:
    target: str
    server: str
    protocol: str
    device: str
    hardware: Hardware  # Of the machine that sent the load, which for a local target also served it.
    inputs: dict[str, str]
    rows_per_request: int


@dataclass(frozen=True)
class Result:
    format_version: int
    repotool_version: str
    created: str
    model: str
    outcome: Outcome
    best: Best | None
    question: Question
    setup: Setup
    budget_s: float | None
    elapsed_s: float
    idle_latency_ms: float | None
    resumed_trials: int
    findings: list[str]
    trials: list[Trial]
    variants: list["Result"] = field(default_factory=list)
    # The first release's results lack these.
    sweep: SweepResult | None = None
    confirmation: Confirmation | None = None
    cost_tables: list[BatchCosts] = field(default_factory=list)
    command: str | None = None
    sha256: dict[str, str] = field(default_factory=dict)  # Of each model file and input file.
    files: dict[str, list[str]] = field(default_factory=dict)  # Those beside it, each with the hashes that it may have.
    build: str | None = None  # Which of `builds` this is the analysis of.
    builds: list[Build] = field(default_factory=list)  # The original first.

    @property
    def title(self) -> str:
        return f"{self.model} ({self.build})" if self.build else self.model

    @property
    def is_of_streams(self) -> bool:
        return any(trial.limits for trial in self.trials)

    @property
    def was_tuned(self) -> bool:
        measured = [point.samples for point in self.sweep.points] if self.sweep else [each.runs for each in self.trials]
        return sum(map(bool, measured)) > 1

    def trial_from(self, origin: Origin) -> Trial | None:
        return next((trial for trial in self.trials if trial.origin is origin), None)


_ADAPTER = TypeAdapter(Result)


def result_json(result: Result) -> bytes:
    return _ADAPTER.dump_json(result, indent=1) + b"\n"


def load_result(path: Path) -> Result:
    """`path` is a result file, or the folder that holds one."""
    path = path / RESULT_FILE if path.is_dir() else path
    help = f"Give the {RESULT_FILE} that `repotool analyze` wrote, or its folder."
    if not path.is_file():
        raise RepotoolError(f"{path} does not exist.", help)
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise RepotoolError(f"{path} is not JSON: {error}.", help) from error
    version = document.get("format_version") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise RepotoolError(
            f"{path} has format_version {version}, and this repotool reads {FORMAT_VERSION}.", "Upgrade repotool."
        )
    try:
        return _ADAPTER.validate_python(document)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"])) or "its content"
        raise RepotoolError(f"{path} is not an analysis ({where}: {fault['msg']}).", help) from error
