"""`repotool estimate`."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from repotool.errors import ExitStatus, RepotoolError
from repotool.llm.cards import Card, find_card, local_card
from repotool.llm.checkpoint import CONFIG
from repotool.llm.estimate import Estimate, MemoryFit, Serving
from repotool.llm.sizing import estimate_model, estimate_source
from repotool.llm.tenancy import tenants_by_gpu
from repotool.output.console import labelled, show
from repotool.output.formats import Format, TextOrJson
from repotool.output.progress import show_step
from repotool.precision import Precision
from repotool.units import format_size
from repotool.validate import load_repository

FORMAT_VERSION = 1
_LISTED = (Precision.FP32, Precision.FP16, Precision.FP8, Precision.INT8, Precision.INT4)


def estimate(
    model: Annotated[
        str, Argument(help="A Hugging Face name or folder, a model file, a repository, or a count such as 7B.")
    ],
    precision: Annotated[Precision | None, Option(case_sensitive=False, help="[default: as stored]")] = None,
    kv_precision: Annotated[
        Precision | None, Option(case_sensitive=False, help="[default: that of the weights; fp16 if quantized]")
    ] = None,
    gpu: Annotated[
        str | None, Option(metavar="NAME|SIZE", help="Such as L4, A100-80GB or 24GiB. [default: this machine's]")
    ] = None,
    tensor_parallel: Annotated[int | None, Option(min=1, max=1024, metavar="N", help="GPUs to split it over.")] = None,
    max_length: Annotated[
        int | None, Option(min=1, metavar="TOKENS", help="Of a sequence, prompt and answer. [default: up to 4096]")
    ] = None,
    memory_share: Annotated[
        float | None, Option(min=0.01, max=1, metavar="0.9", help="Of the GPU, that the engine may use.")
    ] = None,
    output_format: TextOrJson = Format.TEXT,
) -> None:
    """Work out a model's parameters, weights and KV cache, and how many sequences fit on a GPU.

    No weights are downloaded or loaded. The exit status is 1 where it doesn't fit the GPU, and 3 where that
    can't be told.
    """
    card = find_card(gpu) if gpu else local_card()
    serving = Serving(precision, kv_precision, max_length, tensor_parallel, None, memory_share)
    path = Path(model).expanduser()
    with show_step("Reading the weights' headers"):
        if path.is_dir() and not (path / CONFIG).exists():
            content, parts = _of_repository(path, serving, card)
        else:
            one = estimate_source(model, serving)
            content, parts = _as_json(one, card), _as_text(one, card)
    if output_format is Format.JSON:
        print(json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2))
    else:
        show(*parts)
    if card and content["fits"] is None:
        raise typer.Exit(ExitStatus.INCONCLUSIVE)
    raise typer.Exit(ExitStatus.FAILED if content["fits"] is False else ExitStatus.OK)


def _of_repository(path: Path, serving: Serving, card: Card | None) -> tuple[dict[str, Any], list[Text | Table]]:
    models = load_repository(path).models.values()
    sized = [(model, found) for model in models if (found := estimate_model(model, serving))]
    if not sized:
        raise RepotoolError(
            f"{path} holds no {CONFIG}, and no model whose weights can be read.",
            "Give a Hugging Face folder or a model repository; `repotool validate` says what is wrong with one.",
        )
    entries = [_as_json(each, card) for _, each in sized]
    unsized = [model.name for model in models if not model.is_ensemble and all(model is not each for each, _ in sized)]
    tenants = tenants_by_gpu(sized, card) if card else {}
    used = {gpu: sum(tenant.size_bytes for tenant in each) for gpu, each in tenants.items()}
    parts = [part for _, each in sized for part in (*_as_text(each, card), Text())]
    if unsized:
        parts.append(Text(f"Not counted, since their weights can't be read: {', '.join(unsized)}."))
    for gpu, size in used.items() if card else ():
        names = ", ".join(dict.fromkeys(tenant.model.name for tenant in tenants[gpu]))
        outcome = "fit" if card and size <= card.memory_bytes else "do not fit"
        parts.append(Text(f"On GPU {gpu}, the instances of {names} take {format_size(size)}, and {outcome}.", "bold"))
    sums = {
        key: [entry[key] for entry in entries] for key in ("parameters", "weights_bytes", "kv_cache_bytes_per_token")
    }
    verdicts = {entry["fits"] for entry in entries} | {card and max(used.values(), default=0) <= card.memory_bytes}
    content = {
        "model": str(path),
        "parameters": None if None in sums["parameters"] else sum(sums["parameters"]),
        "weights_bytes": sum(sums["weights_bytes"]),
        "kv_cache_bytes_per_token": sum(filter(None, sums["kv_cache_bytes_per_token"])) or None,
        "fits": False not in verdicts and (None not in verdicts or None),
        "bytes_by_gpu": used if card else None,
        "models": entries,
        "not_counted": unsized,
    }
    return content, parts


def _as_json(found: Estimate, card: Card | None) -> dict[str, Any]:
    fit = found.fit(card) if card else None
    return {
        "model": found.name,
        "parameters": found.weights.parameters,
        "active_parameters": found.active_parameters,
        "precision": found.precision,
        "weights_bytes": found.weights_bytes,
        "weights_bytes_by_precision": {each.value: found.bytes_in(each) for each in Precision},
        "kv_precision": found.cache_precision if found.has_cache else None,
        "kv_cache_bytes_per_token": found.cache_bytes(1),
        "max_length": found.length if found.has_cache else None,
        "kv_cache_bytes_per_sequence": found.cache_bytes(found.length),
        "fits": fit and fit.fits,
        "fit": fit and asdict(fit),
        "computed": list(found.computed()),
        "assumed": list(found.assumed(card)),
    }


def _as_text(found: Estimate, card: Card | None) -> list[Text | Table]:
    table = labelled(_figures(found, card))
    for label, lines in (("Computed", found.computed()), ("Assumed", found.assumed(card))):
        for index, line in enumerate(lines):
            table.add_row("" if index else label, Text(line, "dim"))
    return [Text(found.name, "bold"), table]


def _figures(found: Estimate, card: Card | None) -> Iterator[tuple[str, str]]:
    if parameters := found.weights.parameters:
        active = found.active_parameters
        yield "Parameters", f"{parameters:,}" + (f", of which {active:,} run for each token" if active else "")
    stored = f" in {found.precision}" if found.precision else ""
    yield "Weights", f"{_decimal(found.weights_bytes)}{stored} ({format_size(found.weights_bytes)})"
    if parameters:
        yield "", ", ".join(f"{each} {_decimal(found.bytes_in(each) or 0)}" for each in _LISTED)
    if token := found.cache_bytes(1):
        sequence = format_size(found.cache_bytes(found.length) or 0)
        yield "KV cache", f"{token:,} bytes for a token; {sequence} for a sequence of {found.length:,}"
    if card:
        yield from _fit_figures(found, found.fit(card))
    elif token:
        yield "Sequences", "give --gpu, such as --gpu L4, for how many fit"


def _fit_figures(found: Estimate, fit: MemoryFit) -> Iterator[tuple[str, str]]:
    cards = fit.gpu if fit.gpus == 1 else f"{fit.gpus} \N{MULTIPLICATION SIGN} {fit.gpu}"
    shares = {"weights": fit.weights_bytes, "working memory": fit.working_bytes, "cache": fit.kv_cache_bytes}
    split = ", ".join(f"{format_size(size)} of {what}" for what, size in shares.items() if size)
    yield "GPU", f"{cards}: {format_size(fit.usable_bytes)} usable{' on each' if fit.gpus > 1 else ''}, for {split}"
    if fit.fits is None:
        yield (
            "Fits",
            "not known: the weights do, but repotool doesn't recognise this model, so its cache is not counted",
        )
    elif not fit.fits:
        advice = "Try a lower --precision, --tensor-parallel, or a shorter --max-length."
        yield "Fits", f"no: it needs {format_size(found.least_bytes)}. {advice}"
    elif fit.sequences is None:
        yield "Fits", "yes, by the weights alone"
    else:
        yield "Fits", f"{fit.sequences:,} sequences of {found.length:,} tokens at once"


def _decimal(size: int) -> str:
    return f"{size / 1e9:.4g} GB" if size >= 1e9 else f"{size / 1e6:.4g} MB"
