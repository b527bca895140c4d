"""From the user's options to a plan: which models, image, size and storage."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from analyzer.export import evidence
from analyzer.export.image import Image, choose_image
from analyzer.export.metrics import has_percentiles, is_timed, metric_notes
from analyzer.export.plan import DeploymentPlan
from analyzer.export.sizing import SizeOptions, choose_size, count_gpus, sizing_notes
from analyzer.export.storage import choose_storage, find_source, outside_paths, storage_notes
from analyzer.result import Result, load_result
from analyzer.subject import with_callees
from perf.slo import Metric, Objective, parse_objectives
from repotool.cloud.urls import CloudUrl
from repotool.errors import RepotoolError
from repotool.repository import LoadOptions, Model
from repotool.repository.discovery import EXPECTED_TREE, locate
from repotool.repository.folders import list_folder
from repotool.validate import load_repository
from repotool.validate.review import Scope, with_settings

_LABEL = re.compile(r"[a-z]([-a-z0-9]*[a-z0-9])?")
_LONGEST_NAME = 40  # KServe builds host names of at most 63 characters from it and the namespace.
_CACHE_BYTES = 256 << 20


@dataclass(frozen=True)
class ExportOptions:
    repo: str  # As the user wrote it.
    models: Sequence[str] = ()
    analysis: Path | None = None
    sizing: SizeOptions = field(default_factory=SizeOptions)
    slo: Mapping[str, Sequence[str]] = field(default_factory=dict)
    name: str | None = None
    namespace: str | None = None
    image: str | None = None
    release: str | None = None
    storage: str | None = None
    force: bool = False


def make_plan(path: Path, options: ExportOptions) -> DeploymentPlan:
    """`path` is the repository, or its local copy."""
    root, lone = locate(path)
    entries = list(dict.fromkeys(options.models)) or ([lone] if lone else [])
    models, image = _load(root, entries, options)
    only = [model.name for model in models] if lone or len(models) < len(list_folder(root).folders) else []
    source = find_source(options.repo, root, lone)
    name = _check_name(options.name, "--name", _LONGEST_NAME) or _default_name(entries, models, source)
    storage = choose_storage(options.storage, source, name)

    notes = list(image.notes)
    found = _find_analysis(options, models, source, notes)
    gpus = count_gpus(models, options.sizing, found)
    result = _trusted(found, models, gpus, options, notes)
    objectives = _objectives(options, entries, models, found)
    size = choose_size(models, options.sizing, gpus, result, objectives)
    notes += sizing_notes(models, options.sizing, size, result)
    flags = ["--metrics-config=summary_latencies=true"]  # The alerts' percentiles, which are off by default.
    if any(model.config.response_cache.enable for model in models):
        flags.append(f"--cache-config=local,size={_CACHE_BYTES}")  # Without it, Triton caches nothing.
    unwatched = {model.name for model in models if not has_percentiles(model)}
    plan = DeploymentPlan(
        name=name,
        namespace=_check_name(options.namespace, "--namespace", 63),
        image=image.reference,
        source=source,
        storage=storage,
        only=only,
        flags=flags,
        size=size,
        objectives=[each for each in objectives if each.metric is Metric.LATENCY and each.model not in unwatched],
        measured_models=list(result.question.shares) if result else [],
        queues={model.name: is_timed(model) and not model.is_ensemble for model in models},
        counts_failures=any(map(is_timed, models)),
        requirements=image.requirements,
        outside_paths=outside_paths(models),
        uses_shared_memory=any(model.spec.uses_shared_memory for model in models),
        has_sequences=any(model.config.HasField("sequence_batching") for model in models),
    )
    notes += [*metric_notes(plan, models, objectives), *storage_notes(plan, models, bool(options.storage))]
    if plan.has_sequences and size.max_replicas > 1:
        notes.append(
            "A sequence lives in one replica. The Service keeps a client's address on one; an ingress must do so too."
        )
    return replace(plan, notes=notes)


def _load(root: Path, entries: Sequence[str], options: ExportOptions) -> tuple[list[Model], Image]:
    """The models choose the release, and must then load in it."""
    load_options = with_settings(Scope(root, LoadOptions(triton_release=options.release))).options
    models = _models(root, entries, load_options)
    _require_loadable([model for model in models if not model.spec.dropped_in])  # Older releases have that.
    image = choose_image(models, load_options.triton_release, options.image)
    if image.release != load_options.triton_release:
        models = _models(root, entries, replace(load_options, triton_release=image.release))
    _require_loadable(models)
    return models, image


def _models(root: Path, entries: Sequence[str], load_options: LoadOptions) -> list[Model]:
    repository = load_repository(root, load_options, entries or None)
    if not repository.models:
        raise RepotoolError(f"{root} holds no models.", EXPECTED_TREE)
    return with_callees(list(repository.models.values()), repository)


def _require_loadable(models: Sequence[Model]) -> None:
    for model in models:
        model.require_loadable()
        if not model.name.isprintable():
            raise RepotoolError(f"The model name {model.name!r} has characters that can't be printed.", "Rename it.")


def _check_name(name: str | None, flag: str, longest: int) -> str | None:
    if name is not None and not (_LABEL.fullmatch(name) and len(name) <= longest):
        raise RepotoolError(
            f"{flag} {name!r} is not a name that Kubernetes takes.",
            f"Use at most {longest} lower-case letters, digits and hyphens, beginning with a letter.",
        )
    return name


def _default_name(entries: Sequence[str], models: Sequence[Model], source: str | CloudUrl) -> str:
    served = entries or _uncalled(models)
    text = served[0] if len(served) == 1 else f"triton-{Path(str(source)).name}"
    label = re.sub("[^a-z0-9]+", "-", text.lower()).strip("-")
    return (label if label[:1].isalpha() else f"triton-{label}")[:_LONGEST_NAME].strip("-")


def _uncalled(models: Sequence[Model]) -> list[str]:
    members = {name for model in models for name in model.member_names}
    return [model.name for model in models if model.name not in members]


def _find_analysis(
    options: ExportOptions, models: Sequence[Model], source: str | CloudUrl, notes: list[str]
) -> Result | None:
    if options.analysis:
        found = {options.analysis: load_result(options.analysis)}
    else:
        found = evidence.find_analyses(models, [Path(), *([Path(source).parent] if isinstance(source, str) else [])])
    if len(found) == 1:
        [(path, result)] = found.items()
        evidence.require_same_models(result, path, models)
        notes.append(f"The analysis is {path}, of {result.created}.")
        return result
    if found:
        cause = f"There are {len(found)} analyses, and rates measured apart don't add up: {', '.join(map(str, found))}."
        fault = RepotoolError(cause, "Choose one with --analysis, or analyze the models together.")
    else:
        fault = RepotoolError(
            "No analysis was found, so what a replica can carry is not known.",
            "Run `repotool analyze`, give its folder with --analysis, or set --replicas.",
        )
    if options.sizing.rate_rps:
        raise fault
    notes.append(str(fault))
    return None


def _trusted(
    result: Result | None, models: Sequence[Model], gpus: int, options: ExportOptions, notes: list[str]
) -> Result | None:
    """An analysis that can't size the deployment is an error where a rate rests on it, and else is set aside."""
    if result is None:
        return None
    objection = next(evidence.objections(result, models, gpus, options.force), None)
    if objection and (options.sizing.rate_rps or (options.analysis and result.question.rate_rps)):
        raise objection
    if objection:
        notes.append(f"Nothing was sized from it. {objection}")
        return None
    notes += [f"Used under --force: {each.cause}" for each in evidence.objections(result, models, gpus, force=False)]
    return result


def _objectives(
    options: ExportOptions, entries: Sequence[str], models: Sequence[Model], result: Result | None
) -> list[Objective]:
    named = list(entries or (result.question.shares if result else _uncalled(models)))
    given = parse_objectives(options.slo, named)
    measured = result.question.objectives if result else []
    by_figure = {_figure(each): each for each in measured}
    stricter = [
        each for each in given if _figure(each) not in by_figure or each.limit_ms < by_figure[_figure(each)].limit_ms
    ]
    if stricter and options.sizing.rate_rps and not options.force:
        raise RepotoolError(
            f"The analysis did not measure the rate at which '{stricter[0].model}' keeps {stricter[0]}.",
            "Analyze with that SLO, or add --force.",
        )
    return list((by_figure | {_figure(each): each for each in given}).values())


def _figure(objective: Objective) -> tuple[str, str, Metric]:
    return objective.model, objective.percentile, objective.metric
