"""Measuring a language model: the same runs as for tensors, with the tokens of each answer timed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self

from perf.endpoint import Endpoint
from perf.generator.messages import Records
from perf.measurement import Measurement, StreamFigures
from perf.meter import Load, MeterOptions, Runner
from perf.slo import Metric, Objective
from perf.streams.apis import OpenAiModel, negotiate
from perf.streams.prompts import PromptChoice, build_prompts
from perf.streams.summary import stream_figures
from perf.streams.tokenizer import Tokenizer
from perf.summary import usable_warmup
from perf.workload import ModelInterface
from repotool.errors import RepotoolError

_SHORT_ANSWERS = 0.9


class StreamMeter:
    def __init__(
        self,
        endpoint: Endpoint,
        model: ModelInterface | OpenAiModel,
        choice: PromptChoice,
        objectives: Sequence[Objective],
        options: MeterOptions,
    ) -> None:
        self.objectives = objectives
        self._tokenizer = Tokenizer(choice.tokenizer) if choice.tokenizer else None
        self.prompts = build_prompts(choice, self._tokenizer)
        self._accepted = negotiate(endpoint, model, self.prompts, options.trial_timeout)
        self._streams = isinstance(model, OpenAiModel) or model.decoupled
        self._sent = 0
        if any(objective.metric is Metric.ITL for objective in objectives):
            self._require_token_times(model.name)
        self._runner = Runner(endpoint, {model.name: 1.0}, [[self._accepted.script]], options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._runner.close()

    def measure(self, load: Load) -> Measurement:
        run, records = self._runner.run(load)
        warmup = usable_warmup(records, load.warmup)
        figures = stream_figures(records, run, warmup, self.objectives, self._tokenizer)
        return replace(run, stream=figures, inconclusive=[*run.inconclusive, *self._caveats(figures, records)])

    def _require_token_times(self, name: str) -> None:
        if not self._streams:
            raise RepotoolError(
                f"{name!r} is not decoupled, so its tokens come all at once and there is no time between them.",
                "Turn on decoupled mode, or drop the limit on inter-token latency.",
            )
        trial = self._accepted.trial
        if trial.output_tokens is None and not trial.error and self._tokenizer is None:
            raise RepotoolError(
                f"{name!r} reports no token counts, and a chunk may hold any number of tokens.",
                "Give --tokenizer the model's Hugging Face name or folder.",
            )

    def _caveats(self, figures: StreamFigures, records: Records) -> Iterator[str]:
        requests = self.prompts.requests
        self._sent += len(records.due)
        if not self._streams:
            yield "The model is not decoupled, so its first token comes only with its last."
        if figures.tokens_counted_by is None and figures.ttft.samples:
            yield "The server reports no token counts. Give --tokenizer for inter-token latency and tokens per second."
        wanted = sum(request.max_tokens for request in requests) / len(requests)
        least = min(request.max_tokens for request in requests) if self._accepted.fixes_length else wanted
        if requests[0].exact and (figures.mean_output_tokens or least) < _SHORT_ANSWERS * least:
            yield f"Answers were shorter than the {wanted:.0f} tokens asked for: this server lets the model end them."
        if not self.prompts.made_up and self._sent > len(requests):
            yield "Prompts were sent more than once, so a prefix cache may have shortened the time to first token."
