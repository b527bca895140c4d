"""The engine for machines without vLLM or a GPU."""

import asyncio
import itertools
import threading
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from embedded_server.backends.vllm.engine import Completion, EngineOutput, EngineRequest
from embedded_server.backends.vllm.parameters import Sampling, read_sampling
from embedded_server.backends.vllm.sampler import Sampler
from embedded_server.backends.vllm.text import Detokenizer
from embedded_server.backends.vllm.transformers_model import LoadedModel, load_model

_STOPPED = "The engine has stopped; the server's log says why. Load the model again."
# A longer prompt can't fit whatever its tokens are, and would keep the tokenizer from every other stream.
_MOST_CHARACTERS_PER_TOKEN = 128


class _Decoding:
    """One of a request's `n` answers."""

    def __init__(self, model: LoadedModel, sampling: Sampling, prompt: Sequence[int], index: int) -> None:
        self._tokenizer = model.tokenizer
        self._sampling = sampling
        self._detokenizer = Detokenizer(model.tokenizer, prompt, sampling)
        self.ends = {*(sampling.stop_token_ids or ()), *(() if sampling.ignore_eos else model.end_tokens)}
        self.sampler = Sampler(sampling, prompt, self.ends, index)
        self.completion = Completion() if sampling.logprobs is None else Completion(cumulative_logprob=0, logprobs=[])

    def advance(self, tokens: Sequence[int], is_last: bool) -> None:
        """`tokens` are all that have been generated."""
        completion = self.completion
        for token in tokens[completion.tokens :]:
            self._note_logprobs(token)
            completion.tokens += 1
            is_end = token in self.ends
            is_shown = not is_end or self._sampling.include_stop_str_in_output
            if (is_shown and self._detokenizer.add(token, completion.tokens > self._sampling.min_tokens)) or is_end:
                completion.finish_reason = "stop"
                break
        if completion.finish_reason or is_last:
            completion.finish_reason = completion.finish_reason or "length"
            self._detokenizer.end()
        completion.text = self._detokenizer.text

    def _note_logprobs(self, token: int) -> None:
        completion = self.completion
        if completion.logprobs is None or completion.cumulative_logprob is None:
            return
        ranked = self.sampler.ranked[completion.tokens]
        completion.cumulative_logprob += ranked[token][0]
        completion.logprobs.append(
            {
                each: {"logprob": logprob, "rank": rank, "decoded_token": self._tokenizer.decode([each])}
                for each, (logprob, rank) in ranked.items()
            }
        )


class TransformersEngine:
    def __init__(self, arguments: dict[str, Any], gpu: int | None) -> None:
        self._model = load_model(arguments, gpu)
        self._manager = self._model.manager
        self.description = self._model.description
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._inboxes: dict[str, asyncio.Queue[Any]] = {}
        self._manager.start()
        self._relay = threading.Thread(target=self._relay_outputs, name="engine outputs", daemon=True)
        self._relay.start()

    async def generate(self, prompt: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        sampling = read_sampling(prompt.parameters, self._model.vocabulary)
        tokens = self._encode(prompt)
        room = self._model.max_length - len(tokens)
        inbox: asyncio.Queue[Any] = asyncio.Queue()
        sequences = {str(next(self._numbers)): _Decoding(self._model, sampling, tokens, n) for n in range(sampling.n)}
        completions = [sequence.completion for sequence in sequences.values()]
        try:
            for name, sequence in sequences.items():
                self._inboxes[name] = inbox
                self._add(name, tokens, min(sampling.max_tokens or room, room), sequence)
            while sequences:
                output = await inbox.get()
                if output is None or output.error:
                    raise RuntimeError(output.error if output else _STOPPED)
                if current := sequences.get(output.request_id):
                    current.advance(output.generated_tokens, output.is_finished())
                    if current.completion.finish_reason:
                        del sequences[output.request_id]
                        self._drop(output.request_id)
                    yield EngineOutput(len(tokens), completions, finished=not sequences)
        finally:
            for name in sequences:
                self._drop(name)

    def close(self) -> None:
        self._manager.stop(hard_stop=True)
        self._relay.join()
        del self._manager, self._model

    def _encode(self, prompt: EngineRequest) -> list[int]:
        if prompt.images:
            raise ValueError("The transformers engine takes no images; vLLM does.")
        limit = self._model.max_length
        tokens: list[int] = self._model.tokenizer.encode(
            prompt.text[: limit * _MOST_CHARACTERS_PER_TOKEN], verbose=False
        )
        if not tokens:
            raise ValueError("The prompt is empty.")
        if len(tokens) >= limit or len(prompt.text) > limit * _MOST_CHARACTERS_PER_TOKEN:
            raise ValueError(f"The prompt is too long: with its answer it must fit in max_model_len, {limit} tokens.")
        if max(tokens) >= self._model.vocabulary:
            raise ValueError(f"The prompt holds token {max(tokens)}, which the tokenizer has and the model lacks.")
        return tokens

    def _add(self, name: str, tokens: list[int], most: int, sequence: _Decoding) -> None:
        added = self._manager.add_request(
            tokens, name, most, streaming=True, eos_token_id=list(sequence.ends), sampler=sequence.sampler
        )
        if added is None:
            raise RuntimeError(_STOPPED)

    def _drop(self, name: str) -> None:
        self._inboxes.pop(name, None)
        self._manager.cancel_request(name)

    def _relay_outputs(self) -> None:
        for output in self._manager:
            self._loop.call_soon_threadsafe(self._deliver, output)
        self._loop.call_soon_threadsafe(self._deliver, None)

    def _deliver(self, output: Any) -> None:
        """None tells every request that the engine has stopped."""
        for name in list(self._inboxes) if output is None else [output.request_id]:
            if inbox := self._inboxes.get(name):
                inbox.put_nowait(output)
