"""Filling the `${name}` placeholders of the config templates that NVIDIA ships with TensorRT-LLM."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from repotool.authoring.llm.options import LlmOptions, locate_tokenizer
from repotool.config import read_config_text
from repotool.errors import RepotoolError
from repotool.llm.built_engine import BuiltEngine
from repotool.llm.tensorrtllm_arguments import OPTIONAL_PLACEHOLDERS
from repotool.repository.model import CONFIG_FILE
from repotool.spelling import did_you_mean

# Comments and strings are matched whole, so that a placeholder is known to be inside one or not.
_PIECES = re.compile(r"""#[^\n]*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|\$\{\w+\}""")
_PLACEHOLDER = re.compile(r"\$\{(\w+)\}")
_BARE_VALUE = re.compile(r"[\w.+-]+(\s*,\s*[\w.+-]+)*")
_DEFAULTS = {
    "triton_backend": "tensorrtllm",
    "decoupled_mode": "true",
    "batching_strategy": "inflight_fused_batching",
    "exclude_input_in_output": "true",
    "max_queue_delay_microseconds": "0",
    "max_queue_size": "0",
    "preprocessing_instance_count": "1",
    "postprocessing_instance_count": "1",
    "bls_instance_count": "1",
    "logits_datatype": "TYPE_FP32",
    "encoder_input_features_data_type": "TYPE_FP16",
    "prompt_embedding_table_data_type": "TYPE_FP16",
}
_FLAG_OF = {
    "engine_dir": "--engine DIR",
    "tokenizer_dir": "--tokenizer DIR",
    "triton_max_batch_size": "--max-batch-size N",
}


def read_templates(folder: Path) -> dict[Path, str]:
    """The configs with placeholders, in a repository or in one model's folder."""
    paths = [folder / CONFIG_FILE, *sorted(folder.glob(f"*/{CONFIG_FILE}"))]
    texts = {path: read_config_text(path) for path in paths if path.is_file()}
    return {path: text for path, text in texts.items() if _placeholders(text)}


def holds_templates(folder: Path, any_kind: bool) -> bool:
    """Other people's placeholders count only with `any_kind`, when the user has asked for some to be filled."""
    names = (
        {name for text in read_templates(folder).values() for name in _placeholders(text)} if folder.is_dir() else set()
    )
    return bool(names if any_kind else names & {*_DEFAULTS, "triton_max_batch_size", "engine_dir", "tokenizer_dir"})


def fill_templates(
    templates: Mapping[Path, str], options: LlmOptions, engine: BuiltEngine | None
) -> tuple[dict[Path, str], list[str]]:
    """The filled texts, and notes on the values that nobody asked for and on those still unset."""
    present = {name for text in templates.values() for name in _placeholders(text)}
    if unknown := sorted(set(options.settings) - present):
        raise RepotoolError(f"No config has the placeholder ${{{unknown[0]}}}.", did_you_mean(unknown[0], present))
    given = _given_values(options, engine)
    defaults = {name: value for name, value in _DEFAULTS.items() if name in present and name not in given}
    texts = {path: _filled(text, defaults | given) for path, text in templates.items()}
    needed, optional = defaultdict(list), set()
    for path, text in texts.items():
        for name, is_quoted in _placeholders(text).items():
            if is_quoted and name in OPTIONAL_PLACEHOLDERS:
                optional.add(name)
            else:
                needed[name].append(path.parent.name)
    notes = []
    if defaults:
        notes.append(f"Filled by default: {', '.join(f'{key}={value}' for key, value in defaults.items())}.")
    if unset := sorted(optional - set(needed)):
        notes.append(f"Unset, so the backend's defaults apply: {', '.join(unset)}.")
    for name, models in needed.items():
        flag = _FLAG_OF.get(name, f"--set {name}=VALUE")
        notes.append(f"Still unset, and needed by {', '.join(models)}: ${{{name}}}. Give {flag}.")
    return texts, notes


def _given_values(options: LlmOptions, engine: BuiltEngine | None) -> dict[str, str]:
    values = {
        "tokenizer_dir": options.tokenizer and locate_tokenizer(options.tokenizer),
        "triton_max_batch_size": options.max_sequences or (engine and engine.max_batch_size),
        "engine_dir": engine and engine.folder,
        "batching_strategy": "v1" if engine and not engine.batches_in_flight else None,
    }
    return {name: str(value) for name, value in values.items() if value} | dict(options.settings)


def _placeholders(text: str) -> dict[str, bool]:
    """For each name, whether it stands only inside quotes."""
    found: dict[str, bool] = {}
    for piece in _PIECES.findall(text):
        for name in () if piece.startswith("#") else _PLACEHOLDER.findall(piece):
            found[name] = found.get(name, True) and not piece.startswith("$")
    return found


def _filled(text: str, values: Mapping[str, str]) -> str:
    def fill_piece(piece: re.Match[str]) -> str:
        opener = piece[0][0]
        return piece[0] if opener == "#" else _PLACEHOLDER.sub(lambda found: _value(found, values, opener), piece[0])

    return _PIECES.sub(fill_piece, text)


def _value(found: re.Match[str], values: Mapping[str, str], opener: str) -> str:
    name = found[1]
    if name not in values:
        return found[0]
    if opener != "$":
        return values[name].replace("\\", "\\\\").replace(opener, f"\\{opener}").replace("\n", "\\n")
    if not _BARE_VALUE.fullmatch(values[name]):
        raise RepotoolError(
            f"${{{name}}} stands outside quotes, where {values[name]!r} can't go.", "Give a number or a single word."
        )
    return values[name]
