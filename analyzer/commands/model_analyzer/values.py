"""The several ways in which Model Analyzer's file may write one value."""

import itertools
import math
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import yaml

from analyzer.commands.model_analyzer.keys import (
    OF_A_MODEL,
)
from analyzer.fields import MOST_COMBINATIONS
from repotool.errors import RepotoolError
from repotool.files import open_text
from repotool.spelling import did_you_mean


def load_yaml(path: Path, notes: list[str]) -> object:
    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
            keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            for key, later in itertools.combinations(keys, 2):
                if key.value == later.value:
                    notes.append(f"line {key.start_mark.line + 1}: {key.value} has no effect: it is given again.")
            return super().construct_mapping(node, deep)

    try:
        with open_text(path) as file:
            return yaml.load(file.read(), Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise RepotoolError(f"It is not valid YAML: {' '.join(str(error).split())}", "Correct that line.") from error


def read_mapping(value: object, where: str, keys: Sequence[str] = ()) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise RepotoolError(f"{where} is not a mapping.", "Write `KEY: VALUE` on each of its lines.")
    block = {str(key): each for key, each in (value or {}).items()}
    for key in block if keys else ():
        if key not in keys:
            raise RepotoolError(f"{where} has an unknown key '{key}'.", did_you_mean(key, keys))
    return block


def read_models(value: object, where: str) -> dict[str, dict[str, Any]]:
    """Names between commas, a mapping of names to blocks, or a list of either."""
    models: dict[str, dict[str, Any]] = {}
    for item in value if isinstance(value, list) else [value]:
        named = item if isinstance(item, dict) else dict.fromkeys(_split(item))
        models |= {str(name): read_mapping(block, f"{where}: {name}", OF_A_MODEL) for name, block in named.items()}
    return models


def read_objectives(value: object) -> dict[str, float]:
    named = value if isinstance(value, dict) else dict.fromkeys(_split(value) or ["perf_throughput"], 1)
    for name in map(str, named):
        if not name.startswith(("perf_", "gpu_", "cpu_", "time_to_first_token", "inter_token", "output_token")):
            raise RepotoolError(f"objectives names {name!r}, which is no metric.", "Use one such as perf_throughput.")
    weights = {
        name: read_number(weight, f"objectives: {name}") for name, weight in named.items() or [("perf_throughput", 1)]
    }
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}


def take_choice(block: dict[str, Any], key: str, *choices: str) -> str | None:
    if (value := block.pop(key, None)) is not None and value not in choices:
        raise RepotoolError(f"{key} is {value!r}.", did_you_mean(str(value), choices))
    return value and str(value)


def read_numbers(value: object, where: str) -> list[float]:
    """One number, several in a list or between commas, or a range."""
    if not isinstance(value, dict):
        return list(dict.fromkeys(read_number(each, where) for each in _split(value)))
    ends = {"step": 1} | read_mapping(value, where, ("start", "stop", "step"))
    start, stop, step = (read_count(ends.get(key), f"{where}: {key}") for key in ("start", "stop", "step"))
    if not 0 < len(numbers := range(start, stop + 1, step)) <= MOST_COMBINATIONS:
        raise RepotoolError(f"{where} has {len(numbers):,} values.", "Give another start, stop or step.")
    return list(numbers)


def read_number(value: object, where: str) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = 0.0
    if not 0 < number < math.inf:
        raise RepotoolError(f"{where} is {value!r}.", "Write a positive number.")
    return number


def read_count(value: object, where: str) -> int:
    if (number := read_number(value, where)) != int(number) or number >= 1 << 16:
        raise RepotoolError(f"{where} is {value!r}.", "Write a whole number under 65,536.")
    return int(number)


def read_texts(value: object) -> list[str]:
    return [str(each) for each in (value if isinstance(value, list) else [value]) if each is not None]


def _split(value: object) -> list[str]:
    return [part.strip() for text in read_texts(value) for part in text.split(",") if part.strip()]
