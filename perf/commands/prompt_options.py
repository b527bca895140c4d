"""Reading the options that say what a language model is asked."""

import json
from pathlib import Path

from perf.streams.prompts import PromptChoice, parse_lengths
from repotool.errors import RepotoolError


def parse_prompt_choice(
    path: Path | None,
    prompt_tokens: str | None,
    output_tokens: str | None,
    tokenizer: str | None,
    extra: str | None,
    seed: int,
) -> PromptChoice:
    try:
        fields = json.loads(extra or "{}")
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise RepotoolError("--extra is not a JSON object.", """Write one such as --extra '{"temperature": 0.7}'.""")
    prompt = parse_lengths(prompt_tokens, "--prompt-tokens") if prompt_tokens else None
    output = parse_lengths(output_tokens, "--output-tokens") if output_tokens else None
    return PromptChoice(path, prompt, output, tokenizer, fields, seed)


def refuse_flags(flags: dict[str, object], reason: str) -> None:
    if given := next((flag for flag, value in flags.items() if value), None):
        raise RepotoolError(f"{given} has no meaning here: {reason}.", "Leave it out.")
