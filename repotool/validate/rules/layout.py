"""Folders, versions, and the files that a config names."""

import re
from pathlib import Path

from repotool.backends import INFERRED_KINDS
from repotool.repository.diagnostics import CreateFile
from repotool.repository.folders import Listing, exists, list_folder, version_number, version_numbers
from repotool.repository.model import CONFIG_FILE, Model, Version
from repotool.spelling import near_miss
from repotool.validate.rule import ERROR, WARNING, Diagnostics, Rule, quoted, setting

STRAY_FOLDER = Rule(
    "stray-folder",
    ERROR,
    "Triton takes every folder in the repository for a model, `.git` and `.ipynb_checkpoints` included, and won't "
    "start if one fails.",
    "Move it out of the repository. If it is never deployed, list it under `exclude` in repotool.toml.",
)
UNREADABLE_PATH = Rule(
    "unreadable-path",
    ERROR,
    "A file or folder can't be read: a link leads nowhere or in a circle, or the rights are missing.",
    "Fix or remove the link, or grant the right to read.",
)
NAME_MISMATCH = Rule(
    "name-mismatch",
    ERROR,
    "The config's `name` differs from its folder's.",
    "Make them equal, or leave `name` out.",
    fixable=True,
)
MISNAMED_CONFIG = Rule(
    "misnamed-config",
    WARNING,
    "There is no `config.pbtxt`, but a file nearly so named, or one in a version's folder. Triton ignores it.",
    "Name it `config.pbtxt`, in the model's own folder.",
)
MISSING_CONFIG = Rule(
    "missing-config",
    ERROR,
    "The model has no `config.pbtxt`, and Triton can't complete one for this kind of model.",
    "Write one with `repotool init`.",
)
NO_VERSION = Rule(
    "no-version",
    ERROR,
    "No version would be served. Each is a folder named by a plain number. An ensemble needs one too, though it is "
    "empty, and git drops empty folders.",
    "Put the model's file in `MODEL/1/`. For an ensemble, add `MODEL/1/.gitkeep` with a line of text.",
    fixable=True,
)
MISSING_VERSION = Rule(
    "missing-version",
    WARNING,
    "`version_policy` names a version that has no folder. Triton serves the others.",
    "Add the folder, or remove the number.",
)
IGNORED_VERSION = Rule(
    "ignored-version",
    WARNING,
    "A folder such as `v2`, `02` or `2_old` looks like a version, but Triton never serves what is in it.",
    "Name it by a plain number, or move it out.",
)
MISSING_MODEL_FILE = Rule(
    "missing-model-file",
    ERROR,
    "A served version lacks the file that its backend looks for.",
    "Give the file the expected name, or set `default_model_filename` to the name it has.",
)
MISSING_GPU_FILE = Rule(
    "missing-gpu-file",
    WARNING,
    "A file that `cc_model_filenames` names is missing, so the model fails on GPUs of that compute capability.",
    "Add the file, or remove the entry.",
)
_LOOKS_LIKE_VERSION = re.compile(r"(?:v|ver|version)?[ _.-]?\d+(?:\D.*)?", re.IGNORECASE)
_MODEL_SUFFIXES = (*(Path(kind.filename).suffix for kind in INFERRED_KINDS), ".engine", ".trt", ".pth", ".ubj", ".pb")


def check_listing(model: Model, listing: Listing) -> Diagnostics:
    if listing.failure:
        yield UNREADABLE_PATH.at(model, model.folder, f"The folder can't be read: {listing.failure}.")
    for name in listing.broken:
        yield UNREADABLE_PATH.at(model, model.folder / name, f"'{name}' is a link that leads nowhere, or in a circle.")


def is_stray(model: Model, listing: Listing) -> bool:
    """Nothing in the folder suggests that it was meant as a model."""
    if model.config_path or model.name.startswith("."):
        return model.config_path is None and not version_numbers(listing)
    has_versions = any(_LOOKS_LIKE_VERSION.fullmatch(name) and len(name) < 10 for name in listing.folders)
    return not (has_versions or any(name.endswith(_MODEL_SUFFIXES) for name in listing.files) or _near_config(listing))


def stray_folder(model: Model, listing: Listing) -> Diagnostics:
    nested = [name for name in listing.folders if exists(model.folder / name / CONFIG_FILE)]
    help = f"Models must lie directly in the repository: move {quoted(nested[:3])} up one level." if nested else None
    message = f"Triton takes '{model.name}' for a model, and fails to load it."
    yield STRAY_FOLDER.at(model, model.folder, message, help)


def check_config_file(model: Model, listing: Listing) -> Diagnostics:
    """For a model that has no config."""
    misplaced = (f"{name}/{CONFIG_FILE}" for name in listing.folders if exists(model.folder / name / CONFIG_FILE))
    near = _near_config(listing) or next(misplaced, None)
    rename = f"Rename {near} to {model.name}/{CONFIG_FILE}." if near else None
    completes = model.options.auto_complete and not model.spec.needs_config
    if not completes or (near and not model.backend):
        message = f"'{model.name}' has no {CONFIG_FILE}, and Triton can't complete one for it."
        yield MISSING_CONFIG.at(model, model.folder / (near or ""), message, rename)
    elif near:
        message = f"Triton reads only {CONFIG_FILE} in the model's folder, so it ignores {near}."
        yield MISNAMED_CONFIG.at(model, model.folder / near, message, rename)


def _near_config(listing: Listing) -> str | None:
    by_suffix = (name for name in listing.files if name.lower().endswith(".pbtxt"))
    others = [name for name in listing.files if not name.endswith((".json", ".yaml", ".yml", ".py", ".toml"))]
    return near_miss(CONFIG_FILE, others, least=0.72) or next(by_suffix, None)


def check_name(model: Model) -> Diagnostics:
    if model.config.name != model.name:
        message = f"The config names the model '{model.config.name}', but its folder is '{model.name}'."
        help = f'Write name: "{model.name}", or rename the folder.'
        is_shared = model.config_path is not None and model.config_path.is_symlink()
        yield NAME_MISMATCH.at(
            model, ("name",), message, help, fix=None if is_shared else setting(("name",), model.name)
        )


def check_versions(model: Model, listing: Listing) -> Diagnostics:
    present = version_numbers(listing)
    if not present:
        yield from _no_version_folder(model, listing)
        return
    policy = model.config.version_policy
    if not model.versions:
        message = f"version_policy selects none of the versions there are: {', '.join(map(str, present))}."
        help = "Name one of them, or write version_policy { latest { num_versions: 1 } }."
        yield NO_VERSION.at(model, ("version_policy",), message, help)
        return
    for index, wanted in enumerate(policy.specific.versions):
        if wanted not in present:
            where = ("version_policy", "specific", "versions", index)
            yield MISSING_VERSION.at(model, where, f"Version {wanted} has no folder.")
    lacking = {version.number for version in model.versions if version.folder.name not in listing.folders}
    for name in listing.folders:
        number = version_number(name)
        if str(number) != name and number not in lacking and _LOOKS_LIKE_VERSION.fullmatch(name):
            yield IGNORED_VERSION.at(model, model.folder / name, f"Triton never serves what is in '{name}'.")


def _no_version_folder(model: Model, listing: Listing) -> Diagnostics:
    misnamed = next((name for name in listing.folders if _LOOKS_LIKE_VERSION.fullmatch(name)), None)
    loose = next((name for name in listing.files if name.endswith(_MODEL_SUFFIXES)), None)
    if model.is_ensemble and not misnamed and not exists(model.folder / "1"):
        message = "The ensemble has no version folder. It needs one, though empty, and git drops empty folders."
        keep = model.folder / "1" / ".gitkeep"
        yield NO_VERSION.at(model, model.folder, message, f"Create {keep}.", fix=CreateFile(keep))
    elif misnamed:
        message = f"'{misnamed}' is not a version: its name must be a plain number, without leading zeros."
        yield NO_VERSION.at(model, model.folder / misnamed, message, f"Rename it. {_expected_tree(model, 1, loose)}")
    else:
        message = f"'{model.name}' has no version folder" + (f": {loose} lies one level too high." if loose else ".")
        yield NO_VERSION.at(model, model.folder / (loose or ""), message, _expected_tree(model, 1, loose))


def _expected_tree(model: Model, number: int, loose: str | None = None) -> str:
    by_suffix = (kind.filename for kind in INFERRED_KINDS if loose and loose.endswith(Path(kind.filename).suffix))
    name = ".gitkeep" if model.is_ensemble else model.spec.model_file(model.config)[0] or next(by_suffix, "model.onnx")
    return f"Triton expects:\n  {model.name}/\n    {CONFIG_FILE}\n    {number}/\n      {name}"


def missing_model_file(model: Model, version: Version, name: str, listing: Listing) -> Diagnostics:
    alias = next((each for each in listing.folders if version_number(each) == version.number), "")
    if version.folder.name not in listing.folders:
        message = f"Triton takes '{alias}' for version {version.number}, and then seeks its files in {version.number}/."
        help = f"Move '{alias}' out of the model's folder, or rename it to {version.number}."
        yield MISSING_MODEL_FILE.at(model, model.folder / alias, message, help)
        return
    content = list_folder(version.folder)
    if content.failure or name in content.broken:
        fault = (
            f"can't be read: {content.failure}" if content.failure else "is a link that leads nowhere, or in a circle"
        )
        yield UNREADABLE_PATH.at(model, version.folder / name, f"{version.number}/{name} {fault}.")
        return
    message = f"Version {version.number} has no {name}, which the {model.backend} backend looks for."
    yield MISSING_MODEL_FILE.at(model, version.folder, message, _find_misplaced(model, version, name, content, listing))


def _find_misplaced(model: Model, version: Version, name: str, content: Listing, listing: Listing) -> str:
    nested = next((folder for folder in content.folders if exists(version.folder / folder / name)), None)
    if nested or name in listing:
        found = f"one level too deep, in {nested}/" if nested else "one level too high"
        return f"It lies {found}. {_expected_tree(model, version.number)}"
    names = content.files + content.folders
    if other := next((kind for kind in INFERRED_KINDS if kind.filename in names and kind.filename != name), None):
        if other == model.spec.kind_of(model.config):
            return f"It has {other.filename}: for that file, remove default_model_filename."
        field = f'platform: "{other.platform}"' if other.platform else f'backend: "{other.backend}"'
        return f"It has {other.filename}: for that file, write {field} in place of the backend and platform."
    if not set(names).isdisjoint(model.config.cc_model_filenames.values()):
        return f"An instance on the CPU takes none of cc_model_filenames. Add {name}, or write kind: KIND_GPU."
    alike = (each for each in names if Path(each).suffix.lower() == Path(name).suffix)
    if (
        near := next(alike, None)
        or near_miss(name, names)
        or next((n for n in names if n.endswith(_MODEL_SUFFIXES)), None)
    ):
        return f'Rename {near} to {name}, or write default_model_filename: "{near}".'
    return _expected_tree(model, version.number)


def check_gpu_files(model: Model) -> Diagnostics:
    for version in (each for each in model.versions if each.file and model.config.cc_model_filenames):
        for capability, name in model.config.cc_model_filenames.items():
            if not exists(version.folder / name):
                message = f"Version {version.number} has no {name}, for compute capability {capability}."
                yield MISSING_GPU_FILE.at(model, ("cc_model_filenames", capability, "value"), message)
