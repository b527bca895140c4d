"""A model as the loader found it: what the rules examine, and what the other commands work from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from repotool.backends import ENSEMBLE, backend_spec, tensorrtllm
from repotool.backends.spec import BackendSpec, EngineArguments, EngineSpec
from repotool.config import FieldPath, ModelConfig
from repotool.config.document import Document
from repotool.config.schema import ConfigTensor
from repotool.config.text import Span
from repotool.errors import RepotoolError
from repotool.formats.signature import Signature
from repotool.repository.diagnostics import Diagnostic, Place, Severity

CONFIG_FILE = "config.pbtxt"
# Of the .gitkeep in a version's folder that holds nothing else.
KEEP_TEXT = "Triton needs this folder. Git drops empty folders, and KServe drops empty files.\n"


@dataclass(frozen=True)
class LoadOptions:
    """How the Triton that will load the repository is set up."""

    config_name: str | None = None  # --model-config-name
    triton_release: str | None = None  # Such as "25.01". None stands for the newest.
    auto_complete: bool = True
    default_max_batch_size: int = 4
    custom_backends: tuple[str, ...] = ()  # And repository agents, installed beside Triton's own.
    # Text to take in place of what a config file holds, to see what a change would do.
    texts: Mapping[Path, str] = field(default_factory=dict)


@dataclass
class Version:
    number: int
    folder: Path
    config: ModelConfig  # Triton completes the config for each version, from that version's file.
    file: Path | None = None  # None for an ensemble, or where it is missing.
    signature: Signature | None = None


@dataclass
class Model:
    name: str
    folder: Path
    options: LoadOptions
    config_path: Path | None = None
    document: Document = field(default_factory=lambda: Document(""))
    # As Triton completes it for the newest served version. The instance groups depend on the machine, and are
    # left as written: see `with_instance_groups`.
    config: ModelConfig = field(default_factory=ModelConfig)
    versions: list[Version] = field(default_factory=list)  # Those that are served, oldest first.
    open_ended: bool = False  # Loading may complete the config in ways that can't be seen from here.
    diagnostics: list[Diagnostic] = field(default_factory=list)

    @property
    def text(self) -> str:
        return self.document.text

    @property
    def written(self) -> ModelConfig:
        return self.document.config

    @property
    def spec(self) -> BackendSpec:
        return ENSEMBLE if self.is_ensemble else backend_spec(self.config.backend)

    @property
    def engine(self) -> EngineSpec | None:
        """The language model engine that it runs. TensorRT-LLM's also runs under the Python backend."""
        uses_llm_api = any(tensorrtllm.uses_llm_api(self.config, version.folder) for version in self.versions)
        return tensorrtllm.ENGINE if uses_llm_api or tensorrtllm.runs_engine(self.config) else self.spec.engine

    @property
    def engine_arguments(self) -> EngineArguments | None:
        """None also for a built engine, whose limits are built in."""
        engine = self.engine
        return engine.arguments if engine and not tensorrtllm.runs_engine(self.config) else None

    @property
    def backend(self) -> str:
        """Empty where Triton could not tell."""
        return self.spec.name

    @property
    def is_ensemble(self) -> bool:
        return self.config.platform == ENSEMBLE.name or self.config.HasField("ensemble_scheduling")

    def may_gain(self, field_name: str) -> bool:
        """Whether loading may still add to `input` or `output`, or raise `max_batch_size`."""
        return self.open_ended and not (self.spec.fills_only_blanks and getattr(self.written, field_name))

    @property
    def member_names(self) -> list[str]:
        steps = self.config.ensemble_scheduling.step
        return list(dict.fromkeys(step.model_name for step in steps if step.model_name))

    @property
    def errors(self) -> list[Diagnostic]:
        return [diagnostic for diagnostic in self.diagnostics if diagnostic.severity is Severity.ERROR]

    def require_loadable(self) -> None:
        if self.errors:
            listed = "".join(f"\n  {error}" for error in self.errors)
            help = f"`repotool validate {self.folder}` shows each fault at its line."
            raise RepotoolError(f"Triton would refuse to load '{self.name}':{listed}", help)

    def tensors(self) -> Iterator[tuple[FieldPath, ConfigTensor]]:
        """Inputs, then outputs, each with its path in the config."""
        for side in ("input", "output"):
            for index, tensor in enumerate(getattr(self.config, side)):
                yield (side, index), tensor

    def place(self, where: FieldPath | Span) -> Place:
        """A field that is not written is placed at the block that lacks it."""
        if self.config_path is None:
            return Place(self.folder)
        span, lines = where if isinstance(where, Span) else self.document.span(where), self.document.lines
        line, column = self.document.position(span.start)
        width = max(1, min(span.end - span.start, len(lines[line - 1]) - column + 1))
        return Place(self.config_path, line, column, width, lines)
