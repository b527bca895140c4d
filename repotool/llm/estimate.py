"""The memory of one model: its weights, its KV cache, and the sequences that fit on a GPU."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from repotool.errors import RepotoolError
from repotool.llm.architecture import Architecture
from repotool.llm.cards import Card
from repotool.llm.weights import Weights
from repotool.precision import Precision
from repotool.units import counted

# For the CUDA context, activations and graphs of an engine, on each of its GPUs. Engines measure this as they start.
WORKING_BYTES = 3 << 29
DEFAULT_MEMORY_SHARE = 0.9
_DEFAULT_LENGTH = 4096


@dataclass(frozen=True)
class Serving:
    """How a model is served. None stands for the model's own, or for the default."""

    precision: Precision | None = None
    cache_precision: Precision | None = None
    length: int | None = None
    tensor_parallel: int | None = None
    pipeline_parallel: int | None = None
    memory_share: float | None = None

    def over(self, base: "Serving") -> "Serving":
        return Serving(*(own or other for own, other in zip(vars(self).values(), vars(base).values(), strict=True)))

    @property
    def gpus(self) -> int:
        return (self.tensor_parallel or 1) * (self.pipeline_parallel or 1)


@dataclass(frozen=True)
class MemoryFit:
    """Bytes are those on each GPU."""

    gpu: str
    gpus: int
    usable_bytes: int
    weights_bytes: int
    working_bytes: int
    kv_cache_bytes: int
    sequences: int | None  # None for a model without a KV cache.
    fits: bool | None  # None where the weights fit, and the cache is not known.


@dataclass(frozen=True)
class Estimate:
    name: str
    weights: Weights
    architecture: Architecture = field(default_factory=lambda: Architecture({}))
    serving: Serving = field(default_factory=Serving)

    @property
    def precision(self) -> Precision | None:
        return self.serving.precision or self.weights.precision

    @property
    def weights_bytes(self) -> int:
        """Every parameter in the precision that was asked for; without one, what is stored."""
        converted = self.serving.precision and self.bytes_in(self.serving.precision)
        return converted or self.weights.stored_bytes

    def bytes_in(self, precision: Precision) -> int | None:
        return None if self.weights.parameters is None else math.ceil(self.weights.parameters * precision.bits / 8)

    @property
    def has_cache(self) -> bool:
        return bool(self.architecture.cached_layers)

    @property
    def cache_precision(self) -> Precision:
        """A quantized model still computes, and caches, in 16 bits."""
        own = self.precision if self.precision and self.precision.torch_name else Precision.FP16
        return self.serving.cache_precision or own

    @property
    def length(self) -> int:
        return self.serving.length or min(self.architecture.max_length or _DEFAULT_LENGTH, _DEFAULT_LENGTH)

    def cache_bytes(self, tokens: int) -> int | None:
        return self.architecture.cache_bytes(tokens, self.cache_precision.bits / 8) if self.has_cache else None

    @property
    def active_parameters(self) -> int | None:
        """Of a mixture of experts: those that run for a token. All must be in memory."""
        experts, weights = self.architecture.experts, self.weights
        if not (experts and weights.parameters and weights.expert_parameters):
            return None
        return weights.parameters - weights.expert_parameters * (experts[1] - experts[0]) // experts[1]

    @property
    def least_bytes(self) -> int:
        """On each GPU, to start and to hold one sequence."""
        return self._weights_on_gpu + self._working_bytes + self._sequence_on_gpu

    def fit(self, card: Card) -> MemoryFit:
        heads, shares = self.architecture.heads, self.serving.tensor_parallel or 1
        if heads and heads % shares:
            raise RepotoolError(
                f"{self.name} has {heads} attention heads, which {shares} GPUs can't share evenly.",
                "Give a tensor parallelism that divides the heads.",
            )
        usable = int(card.memory_bytes * (self.serving.memory_share or DEFAULT_MEMORY_SHARE))
        room = max(0, usable - self._weights_on_gpu - self._working_bytes) if self.has_cache else 0
        sequences = room // self._sequence_on_gpu if self.has_cache else None
        gpus, is_known = self.serving.gpus, not self.architecture.has_unknown_cache
        fits = self.least_bytes <= usable and (is_known or None)
        return MemoryFit(card.name, gpus, usable, self._weights_on_gpu, self._working_bytes, room, sequences, fits)

    def computed(self) -> Iterator[str]:
        yield f"The weights: {self.weights.method}."
        if layers := self.architecture.cached_layers:
            heads, values = layers[0].heads, layers[0].values_per_head
            yield (
                f"The KV cache: from the config, {len(layers)} layers of {counted(heads, 'key-value head')}, "
                f"each of {values} values for a token, in {self.cache_precision}."
            )
        if windowed := [layer.window for layer in layers if layer.window]:
            yield f"{len(windowed)} of those layers keep only their last {max(windowed):,} tokens."

    def assumed(self, card: Card | None) -> Iterator[str]:
        architecture = self.architecture
        if self._is_quantized_here:
            yield "Sizes by precision are parameters times bits. Scales add 1-5%, and embeddings stay in 16 bits."
        if architecture.has_latent_cache:
            yield "The engine caches the compressed latent vector of each token, as vLLM and TensorRT-LLM do."
        if architecture.stateful_layers:
            yield f"The state of {architecture.stateful_layers} layers without attention is small, and left out."
        if architecture.is_encoder_decoder:
            yield "The cache of an encoder-decoder model is left out."
        if architecture.has_unknown_cache:
            yield "It may keep a KV cache that repotool can't size from its config, and that is left out."
        elif card and self.has_cache:
            yield f"Every sequence is {self.length:,} tokens long, and none shares a prefix. Shorter ones let more in."
            yield "The engine's working memory is a flat 1.5 GiB on each GPU; it grows with the batched tokens."
        elif card:
            yield "Only the weights need memory: activations and the runtime's own are left out."
        if card and not self.serving.memory_share:
            yield f"{DEFAULT_MEMORY_SHARE:.0%} of the GPU's memory may be used."

    @property
    def _is_quantized_here(self) -> bool:
        wanted = self.serving.precision
        return bool(wanted and wanted.is_quantized and wanted is not self.weights.precision)

    @property
    def _weights_on_gpu(self) -> int:
        size = self.weights.stored_bytes if self.precision is self.weights.precision else self.weights_bytes
        if self._is_quantized_here and self.precision:
            size += self.weights.embedding_parameters * (16 - self.precision.bits) // 8
        return math.ceil(size / self.serving.gpus)

    @property
    def _working_bytes(self) -> int:
        return WORKING_BYTES if self.has_cache else 0

    @property
    def _sequence_on_gpu(self) -> int:
        size = self.architecture.cache_bytes(
            self.length, self.cache_precision.bits / 8, self.serving.tensor_parallel or 1
        )
        return math.ceil(size / (self.serving.pipeline_parallel or 1))
