"""What the user asks of a language model's engine, and the checks that are the same for every engine."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from repotool.errors import RepotoolError
from repotool.llm.checkpoint import Checkpoint, is_hub_name
from repotool.llm.weights import stored_quantization
from repotool.precision import Precision


@dataclass(frozen=True)
class LlmOptions:
    precision: Precision | None = None
    cache_precision: Precision | None = None
    tensor_parallel: int | None = None
    max_length: int | None = None
    max_sequences: int | None = None
    tokenizer: str | None = None
    settings: Mapping[str, str] = field(default_factory=dict)

    def typed_settings(self) -> dict[str, object]:
        """Each value as JSON where it is JSON, and otherwise as text."""
        return {key: _typed(text) for key, text in self.settings.items()}


def parse_settings(texts: Sequence[str]) -> dict[str, str]:
    for text in texts:
        key, equals, _ = text.partition("=")
        if not (equals and key.isidentifier()):
            raise RepotoolError(f"--set {text!r} is not understood.", "Write --set NAME=VALUE, once for each.")
    return dict(text.partition("=")[::2] for text in texts)


def locate_tokenizer(text: str) -> str:
    """A folder's absolute path, since Triton may be started anywhere, or else a name on the Hub."""
    folder = Path(text).expanduser()
    if folder.is_dir():
        return str(folder.resolve())
    if not is_hub_name(text):
        raise RepotoolError(f"--tokenizer {text} is no folder.", "Give the Hugging Face folder or name of the model.")
    return text


def require_possible(checkpoint: Checkpoint, options: LlmOptions) -> None:
    architecture, name = checkpoint.architecture, checkpoint.location
    if not architecture.generates:
        raise RepotoolError(
            f"{name} is not a decoder that generates text: it is {checkpoint.config.get('architectures')}.",
            "Export it to ONNX, and run `repotool init` on that file.",
        )
    if architecture.heads and architecture.heads % (options.tensor_parallel or 1):
        divisors = [str(count) for count in range(1, 17) if architecture.heads % count == 0]
        raise RepotoolError(
            f"{name} has {architecture.heads} attention heads, "
            f"which {options.tensor_parallel} GPUs can't share evenly.",
            f"Give --tensor-parallel one of: {', '.join(divisors)}.",
        )
    if options.max_length and options.max_length > (architecture.longest_context or options.max_length):
        raise RepotoolError(
            f"--max-length {options.max_length} is more than {name} was made for.",
            f"Give at most {architecture.longest_context}.",
        )
    stored = stored_quantization(checkpoint)
    if stored and options.precision not in (None, stored):
        raise RepotoolError(f"{name} is already quantized to {stored}.", "Leave --precision out.")


def needs_quantizing(checkpoint: Checkpoint, precision: Precision | None) -> bool:
    return bool(precision and not precision.torch_name and not stored_quantization(checkpoint))


def location_notes(checkpoint: Checkpoint) -> tuple[str, ...]:
    if checkpoint.is_local:
        return (f"The weights stay in {checkpoint.location}; the server must see them under that path.",)
    return (f"The server downloads {checkpoint.location} when it first loads the model.",)


def _typed(text: str) -> object:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text
