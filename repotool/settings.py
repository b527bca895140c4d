"""`repotool.toml`, at a repository's root: its tables, their keys, and how a flag takes the place of a key."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args, get_origin

from repotool.errors import RepotoolError
from repotool.files import open_text
from repotool.spelling import did_you_mean, is_typo

SETTINGS_FILE = "repotool.toml"
FORMAT_VERSION = 1
_MAX_BYTES = 1 << 20
_MEANT_AS_TOML = ("toml", "tml", "toml.txt", "toml.toml")
_TYPE_NAMES = {str: "text in quotes", bool: "true or false", int: "a whole number", float: "a number", dict: "a table"}
_TABLE: Any = dict  # Whose keys are checked in their turn.
_LOAD_KEYS = {**dict.fromkeys(["slo_p50", "slo_p95", "slo_p99", "budget", "input_data"], str), "shapes": list[str]}
# Those of a `[gate.models.NAME]`.
_MODEL_KEYS = {**_LOAD_KEYS, "rate": float, "duration": str, "max_slowdown": str}
TABLES: dict[str, dict[str, Any]] = {
    "validate": {
        **dict.fromkeys(["ignore", "exclude", "backends"], list[str]),
        **dict.fromkeys(["triton_release", "gpu"], str),
        "strict": bool,
    },
    "analyze": {
        **_LOAD_KEYS,
        **dict.fromkeys(["max_gpu_memory", "headroom"], str),
        **dict.fromkeys(["instances", "threads", "max_batch_sizes"], list[int]),
        "queue_delays": list[str],
        "preferred_sizes": list[list[int]],
        **dict.fromkeys(["slo_ttft_p95", "slo_ttft_p99", "slo_itl_p95", "slo_itl_p99"], str),
        **dict.fromkeys(["prompt_tokens", "output_tokens", "tokenizer", "extra"], str),
        **dict.fromkeys(["max_sequences", "max_batched_tokens"], list[int]),
    },
    "gate": {
        **_MODEL_KEYS,
        "baseline": str,
        "max_gpu_memory": str,
        **dict.fromkeys(["skip", "removed"], list[str]),
        "models": dict[str, _TABLE],
    },
}


@dataclass(frozen=True)
class Settings:
    """One table of the file, and the flags that were typed for its keys. A flag comes first."""

    root: Path
    table: str
    stored: Mapping[str, Any]
    flags: Mapping[str, Any] = field(default_factory=dict)

    def __contains__(self, key: str) -> bool:
        return key in self.flags or key in self.stored

    def get(self, key: str, default: Any = None) -> Any:
        assert key in TABLES[self.table], key
        return self.flags.get(key, self.stored.get(key, default))

    def as_list(self, key: str) -> list[Any]:
        """For a flag that may be repeated, where the file has one value."""
        value = self.get(key, [])
        return list(value) if isinstance(value, list | tuple) else [value]

    def combined(self, key: str) -> list[Any]:
        """For a list that its flag adds to."""
        return [*self.flags.get(key, ()), *self.stored.get(key, ())]

    def folder(self, key: str) -> Path:
        """Where a path starts: a flag's in the working directory, and the file's at the repository's root."""
        return Path() if key in self.flags else self.root

    def path(self, key: str) -> Path | None:
        return self.folder(key) / text if (text := self.get(key)) else None

    def source(self, key: str) -> str:
        """Where the value was given, for an error about it."""
        if key in self.stored and key not in self.flags:
            return f"{self.root / SETTINGS_FILE}: [{self.table}] {key}"
        return "--shape" if key == "shapes" else f"--{key.replace('_', '-')}"

    def for_model(self, name: str) -> "Settings":
        """A model's own table comes after the flags, and before the general one."""
        return replace(self, stored={**self.stored, **self.stored.get("models", {}).get(name, {})})


def read_settings(root: Path, table: str, **flags: Any) -> Settings:
    """`flags` go by the table's keys. One that was not typed is None, False or an empty list."""
    assert flags.keys() <= TABLES[table].keys(), flags
    path = root / SETTINGS_FILE
    content = _read(path) if _is_present(path) else {}
    check_format_version(content, FORMAT_VERSION, path)
    check_keys(content, {"format_version": int, **dict.fromkeys(TABLES, dict)}, str(path))
    stored = content.get(table, {})
    check_keys(stored, TABLES[table], f"{path}: [{table}]")
    for name, entry in stored.get("models", {}).items():
        check_keys(entry, _MODEL_KEYS, f"{path}: [{table}.models.{name}]")
    typed = {key: value for key, value in flags.items() if value is not False and value not in (None, [], ())}
    return Settings(root, table, stored, typed)


def check_format_version(content: Mapping[str, Any], newest: int, path: Path) -> None:
    version = content.get("format_version", newest)
    if isinstance(version, int) and version > newest:
        raise RepotoolError(
            f"{path} has format_version {version}, and this repotool reads {newest}.", "Upgrade repotool."
        )


def check_keys(settings: Mapping[str, Any], keys: Mapping[str, Any], where: str) -> None:
    """Refuse unknown keys and wrong types, so that a typo never passes for a default."""
    for key, value in settings.items():
        if key not in keys:
            raise RepotoolError(f"{where} has an unknown key '{key}'.", did_you_mean(key, keys))
        if not _has_type(value, keys[key]):
            raise RepotoolError(f"{where} gives {key} = {value!r}.", f"Write {_describe(keys[key])}.")


def _is_present(path: Path) -> bool:
    """Settings that were meant to apply and can't be read must not pass for none."""
    if path.is_file():
        return True
    if path.exists() or path.is_symlink():
        raise RepotoolError(f"{path} is a folder or a broken link, so no settings can be read.", "Make it a file.")
    for other in path.parent.glob("*.[tT]*[lL]*"):
        stem, _, ending = other.name.lower().lstrip(".").partition(".")
        if is_typo(stem.replace("-", ""), path.stem) and ending in _MEANT_AS_TOML and other.is_file():
            raise RepotoolError(f"{other} is not read, because of its name.", f"Name it {SETTINGS_FILE}.")
    return False


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_BYTES:
        raise RepotoolError(f"{path} is larger than 1 MiB.", "It should hold a few settings; is it the right file?")
    try:
        with open_text(path) as file:
            return tomllib.loads(file.read())
    except (ValueError, RecursionError) as error:
        raise RepotoolError(f"{path} is not valid TOML: {error}.", 'Settings look like: key = "value".') from error


def _has_type(value: Any, kind: Any) -> bool:
    if get_origin(kind) is list:
        return isinstance(value, list) and all(_has_type(item, get_args(kind)[0]) for item in value)
    if get_origin(kind) is dict:
        return isinstance(value, dict) and all(_has_type(item, get_args(kind)[1]) for item in value.values())
    return type(value) is kind or (kind is float and type(value) is int)


def _describe(kind: Any) -> str:
    if get_origin(kind) in (list, dict):
        container = "list" if get_origin(kind) is list else "table"
        return f"a {container}, each entry {_describe(get_args(kind)[-1])}"
    return _TYPE_NAMES[kind]
