"""`repotool init`."""

import shlex
from collections.abc import Iterable
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from repotool.authoring import missing_configs
from repotool.authoring.adding import Addition, prepare
from repotool.authoring.drafting import Draft, check_name, checkpoint_name, default_name
from repotool.authoring.hints import Hints, parse_tensors
from repotool.authoring.hub.download import names_checkpoint
from repotool.authoring.hub.tasks import Task
from repotool.authoring.layout import Contents, contents_of, install
from repotool.authoring.llm.options import LlmOptions, parse_settings
from repotool.authoring.llm.placeholders import holds_templates
from repotool.cloud import refuse_url
from repotool.commands import init_llm
from repotool.errors import ExitStatus, RepotoolError
from repotool.output.console import stderr, stdout
from repotool.output.progress import show_progress, show_step
from repotool.repository.model import CONFIG_FILE
from repotool.validate.reports import printable

DEFAULT_REPOSITORY = Path("model_repository")
_TENSOR_HELP = "An {} that the file doesn't describe, without its batch axis. Repeat for each."


class Scaffold(StrEnum):
    PYTHON = "python"
    SEQUENCE = "sequence"
    BLS = "bls"
    ENSEMBLE = "ensemble"


def init(
    path: Annotated[
        Path | None,
        typer.Argument(
            help="A model file, a Hugging Face name or folder, or a repository whose missing configs to write.",
            show_default=False,
        ),
    ] = None,
    repo: Annotated[
        Path | None, typer.Option(metavar="DIR", help=f"The repository to add to. [default: {DEFAULT_REPOSITORY}]")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The model's name. [default: the file's]")] = None,
    max_batch_size: Annotated[
        int | None, typer.Option(min=0, max=2**31 - 1, metavar="N", help="The most rows in a batch; 0 for no batching.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite files that differ.")] = False,
    new_version: Annotated[
        bool, typer.Option("--new-version", help="Add the file as the model's next version, and keep its config.")
    ] = False,
    model_version: Annotated[
        int | None, typer.Option(min=0, max=2**63 - 1, metavar="N", help="Like --new-version, with this number.")
    ] = None,
    inputs: Annotated[
        list[str] | None, typer.Option("--input", metavar="NAME:TYPE:DIMS", help=_TENSOR_HELP.format("input"))
    ] = None,
    outputs: Annotated[
        list[str] | None, typer.Option("--output", metavar="NAME:TYPE:DIMS", help=_TENSOR_HELP.format("output"))
    ] = None,
    example: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="A batch of each such tensor, under its name.")
    ] = None,
    trial_run: Annotated[
        bool, typer.Option("--trial-run", help="Find a PyTorch model's outputs by running it. Runs the file's code.")
    ] = False,
    may_compile: Annotated[
        bool, typer.Option("--compile", help="Compile a torch.export program for Triton. Runs the file's code.")
    ] = False,
    ragged: Annotated[
        bool, typer.Option("--ragged", help="Pad inside an ONNX text encoder, so that any lengths share a batch.")
    ] = False,
    pad_batch: Annotated[
        bool, typer.Option("--pad-batch", help="Let a file of a fixed batch size take smaller batches.")
    ] = False,
    task: Annotated[Task | None, typer.Option(help="Of a checkpoint. [default: what its files say]")] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub. [default: main]")] = None,
    scaffold: Annotated[Scaffold | None, typer.Option(help="Write a model to start from, in place of a file.")] = None,
    steps: Annotated[
        list[str] | None, typer.Option("--step", metavar="MODEL", help="A step of an ensemble or BLS model, in order.")
    ] = None,
    connections: Annotated[
        list[str] | None,
        typer.Option("--connect", metavar="STEP.INPUT=STEP.OUTPUT", help="Wire what names and types don't settle."),
    ] = None,
    backend: init_llm.BackendOption = None,
    precision: init_llm.WeightPrecision = None,
    kv_precision: init_llm.CachePrecision = None,
    tensor_parallel: init_llm.TensorParallel = None,
    max_length: init_llm.MaxLength = None,
    tokenizer: init_llm.Tokenizer = None,
    checkout: init_llm.Checkout = None,
    engine: init_llm.Engine = None,
    settings: init_llm.Settings = None,
) -> None:
    """Lay out a model and write its config.pbtxt.

    \b
    repotool init cross-encoder/ms-marco-MiniLM-L6-v2 --repo models --name rerank
    repotool init model.onnx --repo models
    repotool init retrained.onnx --repo models --name model --new-version
    repotool init models
    repotool init --scaffold python --repo models --name tokenizer
    repotool init --scaffold ensemble --repo models --name all --step tokenizer --step model
    repotool init HuggingFaceTB/SmolLM2-135M-Instruct --backend vllm --repo models
    """
    for place in filter(None, (path, repo)):
        refuse_url(place, "init")
    tensors = parse_tensors(inputs or (), "--input"), parse_tensors(outputs or (), "--output")
    hints = Hints(max_batch_size, *tensors, example, trial_run)
    file_flags = {"--new-version": new_version, "--model-version": model_version is not None, "--compile": may_compile}
    file_flags |= {"--ragged": ragged, "--pad-batch": pad_batch}
    if ragged:
        _refuse({"--pad-batch": pad_batch}, "with --ragged")
    if scaffold not in (Scaffold.BLS, Scaffold.ENSEMBLE):
        _refuse({"--step": steps, "--connect": connections}, "without --scaffold ensemble or --scaffold bls")
    options = LlmOptions(
        precision, kv_precision, tensor_parallel, max_length, max_batch_size, tokenizer, parse_settings(settings or ())
    )
    asked = bool(checkout or engine) or replace(options, max_sequences=None) != LlmOptions()
    has_templates = not scaffold and path is not None and holds_templates(path, any_kind=asked or bool(backend))
    tensor_flags = {"--input": inputs, "--output": outputs, "--example": example, "--trial-run": trial_run}
    if not has_templates:
        _refuse({"--engine": engine}, "without a folder of ${...} templates")
    if not (backend or has_templates):
        _refuse({"An option for language models": asked}, "without --backend")
    is_checkpoint = path is not None and not (backend or scaffold or has_templates) and names_checkpoint(path)
    if not is_checkpoint:
        _refuse({"--task": task, "--revision": revision}, "except for a pipeline from a Hugging Face name or folder")
    if path and is_checkpoint:
        _refuse({**file_flags, **tensor_flags, "--ragged": False}, "on a checkpoint")
        _add_pipeline(path, repo or DEFAULT_REPOSITORY, name, revision, task, max_batch_size, force)
    elif path and has_templates:
        _refuse({**file_flags, **tensor_flags, "--name": name, "--checkout": checkout}, "on templates")
        _install(*init_llm.filled_copy(path, repo, options, engine), repo or path, force or repo is None)
    elif path and backend:
        _refuse({**file_flags, **tensor_flags, "--scaffold": scaffold}, "with --backend")
        repository = repo or DEFAULT_REPOSITORY
        with show_step("Reading the checkpoint"):
            files, notes = init_llm.new_model(path, backend, repository, name, options, checkout)
        _install(files, notes, repository, force)
    elif scaffold:
        _refuse({**file_flags, "--example": example, "--trial-run": trial_run}, "with --scaffold")
        _refuse({"A model file": path and (repo or path.is_file())}, "with --scaffold")
        repository = repo or path or DEFAULT_REPOSITORY
        draft = _draft_scaffold(scaffold, repository, name, hints, steps or [], connections or [])
        _install(contents_of(draft, repository), draft.notes, repository, force)
    elif path is None:
        raise RepotoolError("init needs a model file, a repository or --scaffold.", "See `repotool init --help`.")
    elif repo is None and path.is_dir() and not missing_configs.is_model_in_folder_form(path):
        _refuse({**file_flags, "--name": name}, "on a repository")
        _complete(path, hints)
    else:
        repository = repo or DEFAULT_REPOSITORY
        name = default_name(path) if name is None else name
        addition = Addition(
            path, repository, name, hints, new_version, model_version, may_compile, force, ragged, pad_batch
        )
        step = "Compiling, which can take some minutes" if may_compile else "Reading the model"
        with TemporaryDirectory() as scratch:
            with show_step(step, log=may_compile):
                contents, notes = prepare(addition, Path(scratch))
            _install(contents, notes, repository, force)


def _refuse(flags: dict[str, object], where: str) -> None:
    if given := next((flag for flag, value in flags.items() if value), None):
        raise RepotoolError(f"{given} has no meaning {where}.", "See `repotool init --help`.")


def _add_pipeline(
    path: Path,
    repository: Path,
    name: str | None,
    revision: str | None,
    task: Task | None,
    size: int | None,
    force: bool,
) -> None:
    from repotool.authoring.hub.pipeline import PipelineOptions, draft_from_checkpoint

    options = PipelineOptions(checkpoint_name(path) if name is None else name, revision, task, size)
    with TemporaryDirectory(prefix="repotool-") as scratch:
        with show_progress() as progress:
            drafts = draft_from_checkpoint(path, options, Path(scratch), progress)
        contents = {place: source for draft in drafts for place, source in contents_of(draft, repository).items()}
        _install(contents, drafts[-1].notes, repository, force)


def _draft_scaffold(
    scaffold: Scaffold, repository: Path, name: str | None, hints: Hints, steps: list[str], connections: list[str]
) -> Draft:
    from repotool.authoring import pipelines, scaffolds

    if name is None:
        raise RepotoolError("A scaffold needs a name.", "Give --name NAME.")
    check_name(name)
    if scaffold is Scaffold.PYTHON:
        return scaffolds.python_scaffold(name, hints)
    if scaffold is Scaffold.SEQUENCE:
        return scaffolds.sequence_scaffold(name, hints)
    _refuse({"--input": hints.inputs, "--output": hints.outputs}, "here: the steps decide the tensors")
    pairs = dict(connection.partition("=")[::2] for connection in connections)
    if not all(pairs.values()):
        raise RepotoolError("--connect needs two sides.", "Write --connect STEP.INPUT=STEP.OUTPUT.")
    draft = pipelines.ensemble_scaffold if scaffold is Scaffold.ENSEMBLE else pipelines.bls_scaffold
    return draft(name, pipelines.load_steps(repository, steps, name), pairs, hints.max_batch_size)


def _install(contents: Contents, notes: Iterable[str], repository: Path, force: bool) -> None:
    with show_step("Copying files"):
        written = install(contents, force=force)
    for target in contents:
        stdout.print(f"{'wrote' if target in written else 'unchanged'} {target}")
    for note in notes:
        stdout.print(f"note: {note}")
    stderr.print(f"Next: repotool validate {shlex.quote(str(repository))}")


def _complete(repository: Path, hints: Hints) -> None:
    folders = missing_configs.visible_models(repository)
    lacking = [folder for folder in folders if not (folder / CONFIG_FILE).exists()]
    if lacking[1:]:
        flags = {"--input": hints.inputs, "--output": hints.outputs, "--example": hints.example}
        _refuse(dict(flags), "for several models at once: name one model's folder")
    if not lacking:
        stdout.print(f"Every model in {repository} has a config, and nothing was changed.")
    failures = 0
    for folder in lacking:
        try:
            with show_step(f"Reading {printable(folder.name)}"):
                draft = missing_configs.draft_missing_config(folder, hints, one_of_many=len(folders) > 1)
            install({folder / CONFIG_FILE: draft.config_text})
        except RepotoolError as error:
            stderr.print(f"error: {error.cause}\n{error.help}")
            failures += 1
            continue
        stdout.print(f"wrote {folder / CONFIG_FILE}")
        for note in draft.notes:
            stdout.print(f"note: {folder.name}: {note}")
    if failures:
        raise typer.Exit(ExitStatus.COULD_NOT_RUN)
