"""`repotool inspect`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from repotool.authoring.missing_configs import is_model_in_folder_form
from repotool.cloud import local_repository
from repotool.formats.reading import read_signature
from repotool.inspection.files import describe_file, file_lines, printable
from repotool.inspection.models import describe_model, model_lines
from repotool.output.formats import Format, TextOrJson
from repotool.repository import LoadOptions
from repotool.validate import load_repository

FORMAT_VERSION = 1


def inspect(
    path: Annotated[str, typer.Argument(help="A model file, a model's folder, or a repository, by path or URL.")],
    output_format: TextOrJson = Format.TEXT,
    model: Annotated[str | None, typer.Option(help="Show only this model of the repository.")] = None,
    config_name: Annotated[
        str | None, typer.Option("--model-config-name", metavar="NAME", help="Prefer configs/NAME.pbtxt, as in Triton.")
    ] = None,
    configs: Annotated[
        bool, typer.Option("--configs", help="Print each completed config in full, as is done for a single model.")
    ] = False,
) -> None:
    """Show a model file's signature, or a repository as Triton will see it. No weight is loaded and no code is run."""
    with local_repository(path, lazy=True) as local:
        _show(local, output_format, model, config_name, configs)


def _show(path: Path, output_format: Format, model: str | None, config_name: str | None, configs: bool) -> None:
    if not path.is_dir() or is_model_in_folder_form(path):
        signature = read_signature(path)
        if output_format is Format.JSON:
            _print_json({"kind": "file", **describe_file(signature)})
        else:
            print(*file_lines(signature), sep="\n")
        return
    repository = load_repository(path, LoadOptions(config_name=config_name))
    models = list(repository.models.values()) if model is None else [repository.choose(model)]
    errors: dict[str | None, list[str]] = {}
    for diagnostic in repository.diagnostics:
        if diagnostic.severity == "error":
            owner = diagnostic.model if diagnostic.model in repository.models else None
            errors.setdefault(owner, []).append(diagnostic.message)
    if output_format is Format.JSON:
        described = [describe_model(each, errors.get(each.name, [])) for each in models]
        _print_json({"kind": "repository", "path": str(path), "models": described, "errors": errors.get(None, [])})
        return
    for each in models:
        print(*model_lines(each, errors.get(each.name, []), with_config=configs or len(models) == 1), "", sep="\n")
    for message in errors.get(None, []):
        print(f"error: {printable(message)}")
    if errors:
        print("`repotool validate` shows each error at its line, with the fix.")


def _print_json(description: dict[str, Any]) -> None:
    print(json.dumps({"format_version": FORMAT_VERSION, **description}, indent=2))
