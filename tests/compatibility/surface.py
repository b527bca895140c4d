"""Describes what a version offers to other programs. Run as a script, it prints that as JSON."""

import json
import subprocess
import sys
from pathlib import Path

import typer.main

from repotool import cli

RELEASED = Path(__file__).parent / "released"


def commands():
    """For each command, its arguments in order, and each spelling of each flag."""
    described = {}
    for name, *_ in cli.COMMANDS:
        root = typer.main.get_command(cli._build_app(name))
        command = root.commands[name]
        for child, leaf in getattr(command, "commands", {"": command}).items():
            described[f"{name} {child}".strip()] = _parameters(leaf)
    return {"": _parameters(root), **described}


def _parameters(command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    options = [each for each in command.params if each not in arguments]
    return {
        "arguments": [{"name": each.name, "required": each.required} for each in arguments],
        "flags": {flag: _flag(each) for each in options for flag in (*each.opts, *each.secondary_opts)},
    }


def _flag(option):
    traits = {
        "takes_value": not (option.is_flag or option.count),
        "repeats": option.multiple,
        "required": option.required,
        "choices": [str(each) for each in getattr(option.type, "choices", ())],
        "any_case": not getattr(option.type, "case_sensitive", True),
    }
    return {name: value for name, value in traits.items() if value}


def rules():
    """Each code with its severity."""
    listing = subprocess.check_output([sys.executable, "-m", "repotool", "explain"], text=True)
    return dict(line.split()[:2] for line in listing.splitlines())


def json_keys(value, path=""):
    """The path of every key, such as `trials[].runs[].p95_ms`."""
    if isinstance(value, list):
        return {key for item in value for key in json_keys(item, f"{path}[]")}
    if not isinstance(value, dict):
        return set()
    # A number is data, such as the size of a batch, and differs from run to run.
    inner = [(f"{path}.{'N' if name.isdecimal() else name}".lstrip("."), item) for name, item in value.items()]
    return {key for name, item in inner for key in (name, *json_keys(item, name))}


if __name__ == "__main__":
    print(json.dumps({"commands": commands(), "rules": rules()}, indent=1))
