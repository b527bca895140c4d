"""Where a container finds the repository and the weights outside it, and what would not arrive there."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from analyzer.export.plan import MOUNT, DeploymentPlan, Volume
from repotool.backends import vllm
from repotool.cloud.urls import CloudUrl, is_url, parse_url
from repotool.config.schema import parameter
from repotool.errors import RepotoolError
from repotool.llm.engine_file import read_engine_file
from repotool.repository import Model

_PATH_PARAMETERS = ("gpt_model_path", "encoder_model_path", "tokenizer_dir", "EXECUTION_ENV_PATH")
_PATH_ARGUMENTS = ("model", "tokenizer", "hf_config_path")


def find_source(repo: str, root: Path, lone: str | None) -> str | CloudUrl:
    if not is_url(repo):
        return str(root.resolve())
    url = parse_url(repo)
    key = url.key.removesuffix("/config.pbtxt").rpartition("/")[0] if lone else url.key
    if not key:
        raise RepotoolError(f"The bucket {url} is one model, not a repository.", "Move it into a folder of its name.")
    endpoint = urlsplit(os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", ""))
    if url.scheme == "s3" and not url.host and endpoint.hostname:  # Triton takes the endpoint from the URL.
        port = endpoint.port or (443 if endpoint.scheme == "https" else 80)
        return parse_url(f"s3://{endpoint.scheme}://{endpoint.hostname}:{port}/{key}")
    return url._replace(key=key)


def choose_storage(given: str | None, source: str | CloudUrl, name: str) -> Volume | CloudUrl:
    if given is None:
        return source if isinstance(source, CloudUrl) else Volume(f"{name}-models")
    if is_url(given) and not given.startswith("pvc://"):
        return parse_url(given)
    match = re.fullmatch(r"pvc://([a-z0-9](?:[-a-z0-9.]*[a-z0-9])?)(/.*)?", given)
    if not match or ".." in given.split("/"):
        help = "Write pvc://CLAIM, pvc://CLAIM/FOLDER, or an s3://, gs:// or as:// URL."
        raise RepotoolError(f"--storage {given!r} is no place that a cluster can read.", help)
    return Volume(match[1], (match[2] or "").strip("/"))


def outside_paths(models: Sequence[Model]) -> list[str]:
    """What the models name by an absolute path."""
    named: list[object] = []
    for model in models:
        named += [parameter(model.config, key) for key in _PATH_PARAMETERS]
        for version in model.versions:
            with suppress(RepotoolError):  # Most models have neither file.
                if arguments := model.engine_arguments:
                    named += map(read_engine_file(version.folder / arguments.filename).values.get, _PATH_ARGUMENTS)
                    named += read_engine_file(version.folder / vllm.ADAPTERS_FILE).values.values()
    paths = {Path(each) for each in named if isinstance(each, str) and each.startswith("/")}
    paths = {path for path in paths if not path.is_relative_to(MOUNT)}
    # A snapshot in Hugging Face's cache is all links, into another folder.
    links = [entry for path in paths if path.is_dir() for entry in path.iterdir() if entry.is_symlink()]
    paths |= {link.resolve().parent for link in links if link.exists()}
    return sorted(str(path) for path in paths if paths.isdisjoint(path.parents))


def storage_notes(plan: DeploymentPlan, models: Sequence[Model], is_given: bool) -> Iterator[str]:
    if isinstance(plan.storage, Volume) and not is_given:
        yield f"A cluster reads the repository from the claim {plan.storage.claim}: copy it there, or give --storage."
    if isinstance(plan.source, str) and (link := next(_links_out(plan, models), None)):
        yield f"{link} is a link that won't lead anywhere in a container. Put the file itself in its place."
    if plan.outside_paths:
        yield (
            f"The models read {', '.join(plan.outside_paths)}, outside the repository. Docker mounts what exists here. "
            "On a cluster they won't load unless the image, or a volume that you add, has the same path."
        )
    if isinstance(plan.source, CloudUrl) and re.search(r"//(localhost|127\.[\d.]+):", plan.source.host or ""):
        yield f"In a container, {plan.source.host} is the container itself. Give the store's address on the network."
    if isinstance(plan.storage, CloudUrl):
        folders = (version.folder for model in models for version in model.versions)
        if empty := [each for each in folders if not any(f.is_file() and f.stat().st_size for f in each.rglob("*"))]:
            names = ", ".join(f"{folder.parent.name}/{folder.name}" for folder in empty)
            yield f"KServe may drop an empty folder or file, and Triton then won't start. Put some text in {names}."


def _links_out(plan: DeploymentPlan, models: Sequence[Model]) -> Iterator[Path]:
    for model in models:
        mounted = (model.folder if plan.only else model.folder.parent).resolve()
        for path in [*([] if plan.only else [model.folder]), *model.folder.rglob("*")]:
            if path.is_symlink() and (path.readlink().is_absolute() or not path.resolve().is_relative_to(mounted)):
                yield path
