"""The record of what one of Triton's backends expects. The defaults are what is assumed of an unknown backend."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from repotool.backends.releases import TritonImage
from repotool.config import FieldPath, ModelConfig
from repotool.formats.signature import ModelFormat, Signature

# The name that a backend looks for in a version's folder, and the format to read it as. None where there is none.
ChosenFile = tuple[str | None, ModelFormat | None]


class ModelKind(NamedTuple):
    """One kind of model file that a backend loads."""

    backend: str
    filename: str
    format: ModelFormat | None = None  # None where repotool doesn't read it.
    platform: str = ""
    stored_as: Literal["file", "folder", "either"] = "file"  # What Triton's auto-complete takes for it.
    since: str = ""  # The first release that loads it.


class ParameterValues(NamedTuple):
    pattern: str
    description: str


WHOLE_NUMBER = ParameterValues(r"\s*[+-]?\d+.*", "a whole number")
SWITCH = ParameterValues(r"(?i:true|false|on|off|1|0)", "true or false")


def leading_integer(text: str) -> int | None:
    """As C++'s stoi, with which backends read a number: it ignores what follows."""
    match = re.match(r"\s*[+-]?[0-9]{1,30}", text)
    return int(match[0]) if match else None


class ConfigFault(NamedTuple):
    """What a backend's own check found. `validate` reports it under the rule of this code."""

    code: str
    where: FieldPath
    message: str
    help: str


class EngineArguments(NamedTuple):
    """The file of a language model engine's arguments, in a version's folder, and the keys of its limits."""

    filename: str
    max_sequences: str
    max_batched_tokens: str
    max_length: str
    chunks_prefill: bool  # Where `enable_chunked_prefill` is left out.


class EngineSpec(NamedTuple):
    """A language model engine, which batches requests and takes GPUs by itself."""

    arguments: EngineArguments
    package: str  # That a Python model imports to run it.
    gpus_parameter: str
    follows_instance_group: bool = False  # As KIND_GPU, an instance keeps to the GPU that Triton gives it.
    reserves_memory: bool = False  # It takes its whole share of a GPU, however little it needs.


@dataclass(frozen=True, eq=False)
class BackendSpec:
    name: str
    title: str = ""  # As prose names it.
    aliases: tuple[str, ...] = ()  # What people write by mistake.

    # Files
    kinds: tuple[ModelKind, ...] = ()  # The first is the default.
    choose_file: Callable[[ModelConfig], ChosenFile] | None = None  # Where more than `platform` decides.
    read_file: Callable[[Path, ModelConfig, str | None], Signature] | None = None  # Where config or release matter.
    is_inferred: bool = False  # Triton's core chooses this backend by a platform or a file's name.
    needs_platform: bool = False
    runs_script: bool = False  # The model is the user's own Python code, with a process for each instance.
    has_python_runtime: bool = False  # `runtime: "model.py"`
    engine: EngineSpec | None = None

    # Checks
    is_checked: bool = False  # Otherwise `validate` notes that it left the files and parameters unchecked.
    parameters: Mapping[str, ParameterValues] = field(default_factory=dict)
    check_config: Callable[[ModelConfig, str | None], Iterable[ConfigFault]] | None = None  # Is given the release.
    refuses_repeated_inputs: bool = False
    needs_exact_inputs: bool = False  # A request must hold the graph's inputs and controls, and no others.

    # Auto-complete
    needs_config: bool = False  # It completes nothing.
    complete: Callable[[ModelConfig, Signature, int], None] | None = None  # Is given the default max_batch_size.
    depends_on_file: Callable[[ModelConfig], bool] | None = None  # Whether completing this config can change a verdict.
    fills_only_blanks: bool = False  # It extends no list of tensors, and raises no max_batch_size.
    completes_tensors: bool = True  # A listed tensor may leave out its type and dims.
    always_adds_batcher: bool = False  # Even to a config that is complete.
    file_fixes_max_batch: bool = False

    # Devices
    instance_kinds: tuple[str, ...] = ("KIND_GPU", "KIND_CPU", "KIND_MODEL")  # The first is the one to advise.
    default_cpu_instances: int = 1
    thread_parameter: str | None = None  # Sets the threads of one CPU instance.
    computes_on_gpu: bool = True  # When it is placed on one.
    needs_gpu: bool = False
    embedded_optimizations: tuple[str, ...] = ()  # The fields of `optimization` that `serve` applies.

    # Releases and deployment
    images: tuple[TritonImage, ...] = ()  # Those of NVIDIA's that hold it.
    dropped_in: str = ""  # The first release without it.
    built_for_one_release: bool = False
    uses_shared_memory: bool = False

    def kind_of(self, config: ModelConfig) -> ModelKind | None:
        return next((kind for kind in self.kinds if kind.platform == config.platform), next(iter(self.kinds), None))

    def model_file(self, config: ModelConfig) -> ChosenFile:
        if config.runtime == "model.py" and self.is_inferred and not self.runs_script:
            return None, None  # A Python runtime makes its own choice of file.
        if self.choose_file:
            return self.choose_file(config)
        if (kind := self.kind_of(config)) is None:
            return None, None
        return config.default_model_filename or kind.filename, None if self.dropped_in else kind.format

    def completes_from_file(self, config: ModelConfig) -> bool:
        return self.depends_on_file is not None and self.depends_on_file(config)
