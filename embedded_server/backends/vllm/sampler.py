"""Choosing each sequence's next token by its own parameters.

`transformers` samples a whole batch from one random stream, and drops penalties under continuous batching. So it is
run greedily, behind a logits processor that makes the choice and leaves only the chosen token standing.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch
from transformers.generation.continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessor

from embedded_server.backends.vllm.parameters import Sampling

_GREEDY_BELOW = 1e-5


class Sampler:
    """Of one sequence. It is used on the generation thread; `ranked` only grows, and others may read it."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], ends: Collection[int], index: int) -> None:
        self._sampling = sampling
        self._prompt = set(prompt)
        self._ends = list(ends)
        self._chosen: Counter[int] = Counter()
        self._random = torch.Generator()
        if sampling.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed((sampling.seed + index) % 2**64)
        # For each position, if `logprobs` asks: the chosen token and the likeliest, with log-probability and rank.
        self.ranked: list[dict[int, tuple[float, int]]] = []

    def choose(self, logits: Any) -> int:
        scores = self._penalized(logits)
        token = int(scores.argmax()) if self._sampling.temperature < _GREEDY_BELOW else self._draw(scores)
        self._chosen[token] += 1
        if self._sampling.logprobs is not None:
            logprobs = logits.log_softmax(-1)
            tokens = [token, *logprobs.topk(self._sampling.logprobs).indices.tolist()]
            self.ranked.append(
                {each: (float(logprobs[each]), int((logits > logits[each]).sum()) + 1) for each in tokens}
            )
        return token

    def _penalized(self, logits: Any) -> Any:
        sampling, scores = self._sampling, logits.clone()
        for token, bias in (sampling.logit_bias or {}).items():
            scores[token] += bias
        if self._chosen.total() < sampling.min_tokens:
            scores[self._ends] = -math.inf
        if sampling.repetition_penalty != 1:
            seen = list(self._prompt | self._chosen.keys())
            before, penalty = scores[seen], sampling.repetition_penalty
            scores[seen] = torch.where(before > 0, before / penalty, before * penalty)
        if self._chosen and (sampling.frequency_penalty or sampling.presence_penalty):
            counts = torch.tensor(list(self._chosen.values()))
            scores[list(self._chosen)] -= sampling.frequency_penalty * counts + sampling.presence_penalty
        return scores

    def _draw(self, scores: Any) -> int:
        sampling = self._sampling
        # An extreme bias or penalty must not raise here, where it would end every sequence in the batch.
        scores = scores.nan_to_num().double()
        weights = ((scores - scores.max()) / sampling.temperature).exp()
        weights[weights < sampling.min_p] = 0
        if sampling.top_k < 1 and sampling.top_p == 1:
            return int(torch.multinomial(weights, 1, generator=self._random))
        weights, tokens = weights.topk(min(sampling.top_k, len(weights)) if sampling.top_k > 0 else len(weights))
        weights[weights.cumsum(0) - weights >= sampling.top_p * weights.sum()] = 0
        return int(tokens[torch.multinomial(weights, 1, generator=self._random)])


class SamplerPerSequence(ContinuousBatchingLogitsProcessor):  # type: ignore[misc]
    """Each request brings its `Sampler` as a keyword. Batches must be prepared and run one at a time."""

    def __init__(self) -> None:
        self.supported_kwargs = {"sampler": Sampler}
        self.ignored_kwargs = ()
        self._batch: list[Sampler] = []

    def fill_defaults(self, int32_tensor: Any) -> None:
        int32_tensor.zero_()

    def prepare_tensor_args(self, requests_with_new_token: Sequence[Any]) -> Any:
        self._batch = [request.state.logit_processor_kwargs["sampler"] for request in requests_with_new_token]
        return torch.zeros(len(self._batch), dtype=torch.int32)

    def __call__(self, scores: Any, tensor_arg: Any) -> Any:
        tokens = [sampler.choose(row) for sampler, row in zip(self._batch, scores.cpu(), strict=False)]
        scores[range(len(tokens)), tokens] = math.inf
        return scores
