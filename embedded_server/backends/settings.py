"""What every backend reads from a config: its `parameters`, and the name of the model's file."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from embedded_server.backends.interface import ModelSource, Placement
from repotool.backends.spec import leading_integer
from repotool.config import ModelConfig
from repotool.errors import RepotoolError
from repotool.gpus import visible_gpus

T = TypeVar("T")
_FLAGS = {"true": True, "on": True, "1": True, "yes": True, "false": False, "off": False, "0": False, "no": False}


class ConfigParameters:
    """A config's `parameters`, which are all strings, as typed values."""

    def __init__(self, config: ModelConfig) -> None:
        self._model = config.name
        self.values = {key: str(value.string_value) for key, value in config.parameters.items()}

    def integer(self, key: str, default: int) -> int:
        return self._read(key, default, leading_integer, "a whole number")

    def number(self, key: str, default: float) -> float:
        return self._read(key, default, float, "a number")

    def flag(self, key: str, default: bool) -> bool:
        return self._read(key, default, lambda text: _FLAGS[text.lower()], "true or false")

    def choice(self, key: str, default: T, choices: Mapping[str, T]) -> T:
        return self._read(key, default, choices.__getitem__, f"one of {', '.join(choices)}")

    def _read(self, key: str, default: T, parse: Callable[[str], T | None], expected: str) -> T:
        if key not in self.values:
            return default
        with suppress(KeyError, ValueError):
            if (value := parse(self.values[key].strip())) is not None:
                return value
        raise RepotoolError(
            f"The parameter {key} of model '{self._model}' is {self.values[key]!r}.", f"Make it {expected}."
        )


def gpu_of(placement: Placement) -> int | None:
    return placement.gpu if placement.kind == "GPU" else None


def model_file(source: ModelSource, default_name: str, gpu: int | None = None) -> Path:
    """The file that the config names, for this GPU's compute capability if it names one for that."""
    name = source.config.default_model_filename or default_name
    if gpu is not None and source.config.cc_model_filenames and gpu < len(gpus := visible_gpus()):
        major, minor = divmod(gpus[gpu].compute_capability, 10)
        name = source.config.cc_model_filenames.get(f"{major}.{minor}", name)
    path = source.version_folder / name
    if not path.exists():
        raise RepotoolError(f"{path} does not exist.", "Put the model there, or name it in default_model_filename.")
    return path
