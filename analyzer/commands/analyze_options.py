"""From the options of `analyze`, each given by its flag or else by `[analyze]` in repotool.toml, to typed values."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import replace

import typer

from analyzer.candidate import Fields
from analyzer.commands.analyze_job import Job
from analyzer.experiment import StreamOptions, TensorOptions
from analyzer.fields import combined, parse_sweep
from analyzer.question import Question
from analyzer.subject import Subject
from analyzer.tuning.context import SearchOptions
from analyzer.tuning.engine import LimitChoices
from analyzer.tuning.space import Narrowing
from perf.commands.prompt_options import parse_prompt_choice, refuse_flags
from perf.slo import parse_objectives
from perf.workload import InputChoice
from repotool.data.synthetic import parse_shape_ranges
from repotool.errors import RepotoolError
from repotool.settings import Settings
from repotool.units import parse_duration, parse_percentage, parse_size

_TOKEN_LIMITS = ("slo_ttft_p95", "slo_ttft_p99", "slo_itl_p95", "slo_itl_p99")
_PROMPT_KEYS = ("prompt_tokens", "output_tokens", "tokenizer", "extra")
_SWEPT = ("instances", "threads", "max_batch_sizes", "queue_delays", "preferred_sizes")
_ONLY_FOR_TENSORS = (*_SWEPT, "shapes")
_ONLY_FOR_TOKENS = (*_TOKEN_LIMITS, *_PROMPT_KEYS, "max_sequences", "max_batched_tokens")


def for_kind(settings: Settings, of_tokens: bool) -> Settings:
    """One repotool.toml may serve both kinds of model, so what is for the other kind is refused only as a flag."""
    foreign = _ONLY_FOR_TENSORS if of_tokens else _ONLY_FOR_TOKENS
    reason = "a language model's engine batches by itself" if of_tokens else "this is no language model"
    refuse_flags({settings.source(key): settings.flags.get(key) for key in foreign}, reason)
    return replace(settings, stored={key: value for key, value in settings.stored.items() if key not in foreign})


def read_question(settings: Settings, names: Sequence[str], shares: Sequence[str], rate: float | None) -> Question:
    keys = ("slo_p50", "slo_p95", "slo_p99", *_TOKEN_LIMITS)
    limits = {key.removeprefix("slo_").replace("_", "-"): settings.as_list(key) for key in keys}
    if rate is not None and not 0 < rate < math.inf:
        raise RepotoolError(f"--rate {rate} is not a rate.", "Give the requests per second to carry, such as 500.")
    cap = settings.get("max_gpu_memory")
    cap_mib = parse_size(cap, settings.source("max_gpu_memory")) / (1 << 20) if cap else None
    return Question(_parse_shares(shares, names), parse_objectives(limits, names), rate, cap_mib)


def read_tensor_options(settings: Settings, subject: Subject, job: Job) -> TensorOptions:
    """Where several models get traffic, each takes the shapes of its own inputs, and `NAME=FILE` for its data."""
    entries = subject.entries
    if job.choices or job.bounds != Narrowing():  # A file that was named comes before repotool.toml.
        settings = replace(settings, stored={key: value for key, value in settings.stored.items() if key not in _SWEPT})
    shapes, names = parse_shape_ranges(settings.as_list("shapes")), [entry.name for entry in entries]
    base, files = settings.folder("input_data"), dict[str, list[str]]()
    for text in settings.as_list("input_data"):
        name, _, path = text.partition("=")
        name, path = (name, path) if name in names and path else ("", text)
        files.setdefault(name, []).append(path)
    known = {tensor.name for entry in entries for tensor in entry.config.input}
    inputs = {}
    for entry in entries:
        others = known - {tensor.name for tensor in entry.config.input}
        own = {name: shape for name, shape in shapes.items() if name not in others}
        inputs[entry.name] = InputChoice(None, own, job.rows or 1, seed=job.seed).with_sources(
            files.get(entry.name) or files.get("", []), base
        )
    delays = [part.strip() for text in settings.as_list("queue_delays") for part in text.split(",")]
    narrowing = Narrowing(
        instances=_counts(settings, "instances") or job.bounds.instances,
        threads=_counts(settings, "threads"),
        max_batch_sizes=_counts(settings, "max_batch_sizes") or job.bounds.max_batch_sizes,
        queue_delays_us=[
            0 if text == "0" else round(parse_duration(text, settings.source("queue_delays")) * 1e6) for text in delays
        ],
        preferred_sizes=[
            () if str(sizes).lower() == "none" else _parse_counts(sizes, settings.source("preferred_sizes"))
            for sizes in settings.as_list("preferred_sizes")
        ],
    )
    return TensorOptions(inputs, narrowing, _read_choices(job, subject))


def _read_choices(job: Job, subject: Subject) -> dict[str, list[Fields]]:
    """`NAME:FIELD=...` is for one model, and without a name it is for each."""
    names = [model.name for model in subject.models if not model.is_ensemble]
    for name in (name for name, choices in job.choices.items() if any(choices) and name not in names):
        raise RepotoolError(
            f"model_config_parameters are given for {name!r}, which is not tuned.",
            f"Give them for {', '.join(names)}; for an ensemble's members, under ensemble_composing_models.",
        )
    axes = {name: {"": list(choices)} for name, choices in job.choices.items()}
    if not axes and job.bounds != Narrowing() and _is_exhaustive(job, subject):
        axes[names[0]] = {}  # Model Analyzer's brute search varies only what it has bounds for.
    for text in job.sweeps:
        name, _, path = text.partition("=")[0].rpartition(":")
        if name and name not in names:
            raise RepotoolError(f"--sweep names {name!r}, which is not tuned.", f"Name one of: {', '.join(names)}.")
        for each in [name] if name else names:
            axes.setdefault(each, {}).setdefault(path, []).extend(parse_sweep(text.removeprefix(f"{name}:")))
    return {name: combined(list(own.values()), "--sweep") for name, own in axes.items()}


def _is_exhaustive(job: Job, subject: Subject) -> bool:
    """As in Model Analyzer, the bounds of several models are searched, since their grid is too large."""
    is_pipeline = sum(not model.is_ensemble for model in subject.models) > 1
    return job.search == "exhaustive" and not (is_pipeline and job.bounds != Narrowing() and not job.choices)


def read_stream_options(settings: Settings, model: str, seed: int) -> StreamOptions:
    texts = [text.removeprefix(f"{model}=") for text in settings.as_list("input_data")]
    refuse_flags({"A second --input-data": texts[1:]}, "prompts come from one file")
    path = next((settings.folder("input_data") / text for text in texts), None)
    prompt, output, tokenizer, extra = map(settings.get, _PROMPT_KEYS)
    # Real prompts from a flag take the place of the made-up ones of repotool.toml.
    prompt = settings.flags.get("prompt_tokens") if "input_data" in settings.flags else prompt
    limits = LimitChoices(_counts(settings, "max_sequences"), _counts(settings, "max_batched_tokens", most=1 << 24))
    return StreamOptions(parse_prompt_choice(path, prompt, output, tokenizer, extra, seed), limits)


def read_search_options(
    settings: Settings, load: TensorOptions | StreamOptions, question: Question, subject: Subject, job: Job
) -> SearchOptions:
    exhaustive = _is_exhaustive(job, subject)
    if isinstance(load, TensorOptions):
        only_given = (
            bool(load.choices and job.search != "guided")
            or load.narrowing.is_whole_grid
            or (question.wants_lowest_latency and any(vars(load.narrowing).values()))
        )
    else:
        only_given = bool(load.limits.sequences and load.limits.batched_tokens)
        exhaustive = exhaustive and job.bounds == Narrowing() and not job.choices  # Those say nothing of an engine.
    options = SearchOptions(exhaustive=exhaustive, only_given=only_given, seed=job.seed, concurrency=job.concurrency)
    if (text := settings.get("headroom")) is None:
        return options
    if (headroom := parse_percentage(text, settings.source("headroom"))) >= 1:
        raise RepotoolError(f"{settings.source('headroom')} {text} leaves no rate.", "Give less, such as 10%.")
    if not question.objectives:
        refuse_flags({"--headroom": settings.flags.get("headroom")}, "there is no SLO whose limit it would keep under")
    return replace(options, headroom=headroom)


def typed_command(context: typer.Context) -> str:
    """For the report, which is passed around, so without the options that may hold credentials."""
    words = ["repotool", "analyze"]
    for parameter in context.command.params:
        value = context.params.get(parameter.name or "")
        if value in (None, (), [], parameter.default):
            continue
        flag = [] if parameter.param_type_name == "argument" else [max(parameter.opts, key=len)]
        for each in value if isinstance(value, list | tuple) else [value]:
            text = (
                "HIDDEN"
                if parameter.name in ("header", "storage")
                else f"{each:g}"
                if isinstance(each, float)
                else str(each)
            )
            words += flag if each is True else [*flag, text]
    return shlex.join(words)


def _counts(settings: Settings, key: str, most: int = 1 << 16) -> tuple[int, ...]:
    return _parse_counts(settings.get(key, []), settings.source(key), most)


def _parse_counts(value: str | list[int], source: str, most: int = 1 << 16) -> tuple[int, ...]:
    parts = [part.strip() for part in value.split(",")] if isinstance(value, str) else list(map(str, value))
    if not all(part.isdecimal() and 0 < int(part) < most for part in parts):
        raise RepotoolError(f"{source} {value!r} is not understood.", "Write positive whole numbers, such as 1,2,4.")
    return tuple(sorted({int(part) for part in parts}))


def _parse_shares(texts: Sequence[str], names: Sequence[str]) -> dict[str, float]:
    weights = dict.fromkeys(names, 1.0)
    for text in texts:
        name, _, number = text.rpartition("=")
        try:
            weight = float(number.removesuffix("%"))
        except ValueError:
            weight = 0.0
        if name not in weights or not 0 < weight < math.inf:
            raise RepotoolError(f"--share {text!r} is not understood.", f"Write {names[0]}=3, naming a --model.")
        weights[name] = weight
    if texts and len({text.rpartition("=")[0] for text in texts}) < len(names):
        raise RepotoolError("--share is given for some models only.", f"Give one for each of: {', '.join(names)}.")
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}
