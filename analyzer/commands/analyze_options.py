"""Reading the options of `analyze`, each of which comes from its flag or else from `[analyze]` in repotool.toml."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from analyzer.llm.limits import LimitChoices
from analyzer.question import Question
from analyzer.search.space import Narrowing
from perf.commands.prompt_options import parse_prompt_choice, refuse_flags
from perf.slo import parse_objectives
from perf.streams.prompts import PromptChoice
from perf.workload import InputChoice
from repotool.data.synthetic import parse_shape_ranges
from repotool.errors import RepotoolError
from repotool.repository import Model
from repotool.settings import read_settings
from repotool.units import parse_duration, parse_size

_TOKEN_LIMITS = ("ttft-p95", "ttft-p99", "itl-p95", "itl-p99")
_PROMPT_KEYS = ("prompt_tokens", "output_tokens", "tokenizer", "extra")
_ONLY_FOR_TENSORS = ("instances", "threads", "max_batch_sizes", "queue_delays", "preferred_sizes", "shapes")
_ONLY_FOR_TOKENS = (
    *(f"slo_{limit.replace('-', '_')}" for limit in _TOKEN_LIMITS),
    *_PROMPT_KEYS,
    "max_sequences",
    "max_batched_tokens",
)


@dataclass(frozen=True)
class Options:
    """`flags` has the keys of the table, with what was typed for each."""

    flags: Mapping[str, Any]
    settings: Mapping[str, Any]
    root: Path

    @classmethod
    def read(cls, flags: Mapping[str, Any], root: Path, of_tokens: bool) -> "Options":
        """One repotool.toml may serve both kinds of model, so what is for the other kind is refused only as a flag."""
        foreign = _ONLY_FOR_TENSORS if of_tokens else _ONLY_FOR_TOKENS
        typed = {"--shape" if key == "shapes" else f"--{key.replace('_', '-')}": flags[key] for key in foreign}
        refuse_flags(typed, "a language model's engine batches by itself" if of_tokens else "this is no language model")
        settings = read_settings(root, "analyze").stored
        return cls(flags, {key: value for key, value in settings.items() if key not in foreign}, root)

    def texts(self, key: str) -> list[str]:
        value = self.flags.get(key) or self.settings.get(key, [])
        return [value] if isinstance(value, str) else list(value)

    def budget_seconds(self) -> float | None:
        seconds = next((parse_duration(text, "--budget") for text in self.texts("budget")), None)
        if seconds is not None and seconds < 10:
            raise RepotoolError("--budget is too short to start a server and measure it.", "Give at least 10s.")
        return seconds

    def question(self, names: Sequence[str], shares: Sequence[str], rate: float | None) -> Question:
        limits = {key: self.texts(f"slo_{key.replace('-', '_')}") for key in ("p50", "p95", "p99", *_TOKEN_LIMITS)}
        objectives = parse_objectives(limits, names)
        if rate is not None and not 0 < rate < math.inf:
            raise RepotoolError(f"--rate {rate} is not a rate.", "Give the requests per second to carry, such as 500.")
        cap = next((parse_size(text, "--max-gpu-memory") / (1 << 20) for text in self.texts("max_gpu_memory")), None)
        return Question(_parse_shares(shares, names), objectives, rate, cap)

    def narrowing(self) -> Narrowing:
        delays = [part.strip() for text in self.texts("queue_delays") for part in text.split(",")]
        typed = [
            () if text.lower() == "none" else _counts(text, "preferred_sizes")
            for text in self.flags["preferred_sizes"] or []
        ]
        return Narrowing(
            instances=self._numbers("instances"),
            threads=self._numbers("threads"),
            max_batch_sizes=self._numbers("max_batch_sizes"),
            queue_delays_us=[
                0 if text == "0" else round(parse_duration(text, "--queue-delays") * 1e6) for text in delays
            ],
            preferred_sizes=typed or [tuple(sorted(sizes)) for sizes in self.settings.get("preferred_sizes", [])],
        )

    def inputs(self, entries: Sequence[Model], rows: int, seed: int) -> dict[str, InputChoice]:
        """Where several models get traffic, each takes the shapes of its own inputs, and `NAME=FILE` for its data."""
        shapes = parse_shape_ranges(self.texts("shapes"))
        names = [entry.name for entry in entries]
        files: dict[str, Path] = {}
        for text in self.texts("input_data"):
            name, _, path = text.partition("=")
            base = Path() if self.flags["input_data"] else self.root
            files |= (
                {name: base / path} if name in names and path else dict.fromkeys(set(names) - set(files), base / text)
            )
        known = {tensor.name for entry in entries for tensor in entry.config.input}
        choices = {}
        for entry in entries:
            others = known - {tensor.name for tensor in entry.config.input}
            own = {name: shape for name, shape in shapes.items() if name not in others}
            choices[entry.name] = InputChoice(files.get(entry.name), own, rows, seed=seed)
        return choices

    def prompts(self, seed: int) -> PromptChoice:
        base = Path() if self.flags["input_data"] else self.root
        path = next((base / text for text in self.texts("input_data")), None)
        prompt, output, tokenizer, extra = (next(iter(self.texts(key)), None) for key in _PROMPT_KEYS)
        # Real prompts from a flag take the place of the made-up ones of repotool.toml.
        prompt = self.flags["prompt_tokens"] if self.flags["input_data"] else prompt
        return parse_prompt_choice(path, prompt, output, tokenizer, extra, seed)

    def limit_choices(self) -> LimitChoices:
        return LimitChoices(self._numbers("max_sequences"), self._numbers("max_batched_tokens"))

    def _numbers(self, key: str) -> tuple[int, ...]:
        text = self.flags[key] or ",".join(map(str, self.settings.get(key, [])))
        return _counts(text, key) if text else ()


def _counts(text: str, key: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and 0 < int(part) < 1 << (24 if key == "max_batched_tokens" else 16) for part in parts):
        flag = f"--{key.replace('_', '-')}"
        raise RepotoolError(f"{flag} {text!r} is not understood.", "Write positive whole numbers, such as 1,2,4.")
    return tuple(sorted({int(part) for part in parts}))


def _parse_shares(texts: Sequence[str], names: Sequence[str]) -> dict[str, float]:
    weights = dict.fromkeys(names, 1.0)
    for text in texts:
        name, _, number = text.rpartition("=")
        try:
            weight = float(number.removesuffix("%"))
        except ValueError:
            weight = 0.0
        if name not in weights or not 0 < weight < math.inf:
            raise RepotoolError(f"--share {text!r} is not understood.", f"Write {names[0]}=3, naming a --model.")
        weights[name] = weight
    if texts and len({text.rpartition("=")[0] for text in texts}) < len(names):
        raise RepotoolError("--share is given for some models only.", f"Give one for each of: {', '.join(names)}.")
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}
