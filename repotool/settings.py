"""`repotool.toml`, at a repository's root: one table for each command."""

import codecs
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

from repotool.errors import RepotoolError
from repotool.spelling import did_you_mean

SETTINGS_FILE = "repotool.toml"
FORMAT_VERSION = 1
TABLES = ("validate", "analyze", "gate")
_MAX_BYTES = 1 << 20
_TYPE_NAMES = {str: "text in quotes", bool: "true or false", int: "a whole number", float: "a number", dict: "a table"}


def read_table(root: Path, table: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    """One command's settings; empty without the file. `keys` gives each key's type, such as `list[str]`."""
    path = root / SETTINGS_FILE
    if not path.is_file():
        return {}
    content = _read(path)
    version = content.get("format_version", FORMAT_VERSION)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise RepotoolError(
            f"{path} has format_version {version}, and this repotool reads {FORMAT_VERSION}.", "Upgrade repotool."
        )
    check_keys(content, {"format_version": int, **dict.fromkeys(TABLES, dict)}, str(path))
    settings: dict[str, Any] = content.get(table, {})
    check_keys(settings, keys, f"{path}: [{table}]")
    return settings


def check_keys(settings: Mapping[str, Any], keys: Mapping[str, Any], where: str) -> None:
    """Refuse unknown keys and wrong types, so that a typo never passes for a default."""
    for key, value in settings.items():
        if key not in keys:
            raise RepotoolError(f"{where} has an unknown key '{key}'.", did_you_mean(key, keys))
        if not _has_type(value, keys[key]):
            raise RepotoolError(f"{where} gives {key} = {value!r}.", f"Write {_describe(keys[key])}.")


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_BYTES:
        raise RepotoolError(f"{path} is larger than 1 MiB.", "It should hold a few settings; is it the right file?")
    data = path.read_bytes()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return tomllib.loads(data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError as error:
        raise RepotoolError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from error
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
