"""A language model's engine batches by itself, so what is tuned is its limits, in a copy of its arguments' file."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from analyzer.candidate import Candidate, EngineLimits
from analyzer.targets.links import link_entry
from analyzer.tuning.space import Lead
from repotool.backends.spec import EngineArguments
from repotool.llm.engine_file import EngineFile, read_engine_file
from repotool.llm.vllm_arguments import parse_length
from repotool.repository import Model

# vLLM's defaults, which stand in where the file gives no limit.
_DEFAULT_SEQUENCES, _DEFAULT_TOKENS = 256, 8192


@dataclass(frozen=True)
class TunableEngine:
    model: Model
    keys: EngineArguments
    file: EngineFile

    @property
    def own(self) -> EngineLimits:
        return EngineLimits(self.file.count(self.keys.max_sequences), self.file.count(self.keys.max_batched_tokens))

    @property
    def fewest_batched_tokens(self) -> int:
        """Without chunked prefill, a step must have room for the longest prompt that clients may send."""
        values = self.file.values
        if values.get("enable_chunked_prefill", self.keys.chunks_prefill) is not False:
            return 1
        return parse_length(values.get(self.keys.max_length)) or self.own.max_batched_tokens or _DEFAULT_TOKENS

    def text(self, limits: EngineLimits) -> str:
        counts = {
            self.keys.max_sequences: limits.max_sequences,
            self.keys.max_batched_tokens: limits.max_batched_tokens,
        }
        return self.file.with_counts({key: count for key, count in counts.items() if count})

    def copy_to(self, scratch: Path) -> tuple[Model, Path]:
        """The model as links under `scratch`, and its engine file there, which is a real copy."""
        folder, version = scratch / self.model.name, self.file.path.parent
        copy = folder / version.name / self.file.path.name
        copy.parent.mkdir(parents=True)
        for entry in (*self.model.folder.iterdir(), *version.iterdir()):
            if entry not in (version, self.file.path):
                link_entry(entry, folder / entry.relative_to(self.model.folder))
        copy.write_bytes(self.file.text.encode())
        return replace(self.model, folder=folder), copy


def find_engine(models: Sequence[Model]) -> TunableEngine | None:
    """None for a built TensorRT-LLM engine, whose limits are built in, and for a model of the user's own making."""
    for model in models:
        if model.versions and (keys := model.engine_arguments):
            return TunableEngine(model, keys, read_engine_file(model.versions[-1].folder / keys.filename))
    return None


@dataclass(frozen=True)
class LimitChoices:
    """The values that the user allows, where they name any."""

    sequences: Sequence[int] = ()
    batched_tokens: Sequence[int] = ()


@dataclass(frozen=True)
class EngineSpace:
    """Without `own_limits` they can't be changed, and the space has one config."""

    own_limits: EngineLimits | None
    choices: LimitChoices
    fewest_batched_tokens: int = 1

    @property
    def own(self) -> Candidate:
        return Candidate(limits=self.own_limits or EngineLimits())

    @property
    def unbatched(self) -> None:
        return None

    def start(self) -> Candidate:
        own, given = _limits(self.own), self.choices
        if self.allows(self.own):
            return self.own
        sequences = max(given.sequences, default=own.max_sequences)
        return self._candidate(sequences, max(given.batched_tokens, default=own.max_batched_tokens))

    def allows(self, candidate: Candidate) -> bool:
        limits, given = _limits(candidate), self.choices
        checks = [(limits.max_sequences, given.sequences), (limits.max_batched_tokens, given.batched_tokens)]
        return all(value in allowed for value, allowed in checks if allowed)

    def around(self, lead: Lead, *, only_given: bool) -> list[Candidate]:
        if self.own_limits is None:
            return [self.own]
        base, given = _limits(lead.candidates[0]), self.choices
        sequences: Sequence[int | None] = given.sequences or [
            base.max_sequences,
            *([] if only_given else self._sequences(base, lead)),
        ]
        tokens: Sequence[int | None] = given.batched_tokens or [
            base.max_batched_tokens,
            *([] if only_given else self._tokens(lead)),
        ]
        pairs = sorted(
            itertools.product(sequences, tokens),
            key=lambda pair: (pair[0] != base.max_sequences) + 1.5 * (pair[1] != base.max_batched_tokens),
        )
        return list(filter(self.allows, dict.fromkeys(itertools.starmap(self._candidate, pairs))))

    def grid(self, lead: Lead) -> list[Candidate]:
        return self.around(lead, only_given=False)

    def complexity(self, candidate: Candidate) -> tuple[int, ...]:
        limits, own = _limits(candidate), _limits(self.own)
        changes = (limits.max_sequences != own.max_sequences) + (limits.max_batched_tokens != own.max_batched_tokens)
        return changes, limits.max_sequences or 0

    def cost(self, candidate: Candidate) -> tuple[int, ...]:
        return ()  # An engine takes the same share of its GPU under any limits.

    def sizes(self, candidate: Candidate) -> tuple[float, ...]:
        limits = _limits(candidate)
        return limits.max_sequences or _DEFAULT_SEQUENCES, limits.max_batched_tokens or _DEFAULT_TOKENS

    def saturating(self, candidate: Candidate) -> int:
        return _limits(candidate).max_sequences or _DEFAULT_SEQUENCES

    def instances(self, candidate: Candidate) -> dict[str, int]:
        return {}

    def _candidate(self, sequences: int | None, tokens: int | None) -> Candidate:
        """vLLM refuses fewer batched tokens than sequences, so the value that the user did not give yields."""
        if tokens and tokens < (sequences or _DEFAULT_SEQUENCES):
            sequences, tokens = (sequences, sequences) if self.choices.sequences else (tokens, tokens)
        return Candidate(limits=EngineLimits(sequences, tokens))

    def _sequences(self, base: EngineLimits, lead: Lead) -> list[int]:
        """A limit that requests reach makes them wait for their first token; a lower one keeps the rest apace."""
        own, in_flight = base.max_sequences, lead.run.rate * (lead.run.latency_ms["mean"] or 0.0) / 1e3
        enough = _power_of_two(3 * in_flight)  # With room for bursts.
        return [*([4 * own, 16 * own] if own and own < enough else []), max(2, min(enough, own or enough) // 2)]

    def _tokens(self, lead: Lead) -> list[int]:
        """A small step lets a prompt hold up the running answers less; a large one reads prompts sooner."""
        prompt = _power_of_two(max(64, (lead.run.stream and lead.run.stream.mean_prompt_tokens) or 0))
        return [max(limit, self.fewest_batched_tokens) for limit in (prompt // 2, 8 * prompt)]


def _limits(candidate: Candidate) -> EngineLimits:
    assert candidate.limits is not None
    return candidate.limits


def _power_of_two(least: float) -> int:
    return 1 << max(0, math.ceil(math.log2(max(least, 1))))
