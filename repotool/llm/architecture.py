"""What a Hugging Face config.json says about a model's attention, and so about its KV cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
_WIDTH = ("hidden_size", "n_embd", "n_embed", "d_model", "dim")
_LENGTH = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_ACTIVE_EXPERTS = ("num_experts_per_tok", "experts_per_token", "moe_topk", "moe_k", "top_k_experts")
# Configs from before `layer_types`: in these families every n-th layer attends to everything, and the rest to a window.
_FULL_LAYER_PERIODS = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4, "gpt_oss": 2}
# Published configs of these leave out values that equal the defaults of their class in `transformers`.
_DEFAULTS: dict[str, dict[str, int]] = {
    "gemma3_text": {
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
    },
    "llama": {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096},
    "mistral": {
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "hidden_size": 4096,
        "sliding_window": 4096,
    },
    "gpt_bigcode": {"multi_query": True},
    "falcon": {"multi_query": True},
}
_WINDOWED = {
    "sliding_attention": "sliding_window",
    "chunked_attention": "attention_chunk_size",
    "hybrid_sliding": "sliding_window_size",
}
_RECURRENT_MODELS = ("mamba", "mamba2", "falcon_mamba", "rwkv", "xlstm")
_STATEFUL = ("mamba", "linear_attention", "conv", "recurrent")
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ChatGLMModel")


@dataclass(frozen=True)
class CachedLayer:
    heads: int  # Tensor parallelism shares these out, and copies them once there are more GPUs than heads.
    values_per_head: int  # For one token: its key and its value.
    window: int | None  # The most tokens that the layer keeps.


class Architecture:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._outer = config
        # A multimodal model holds its language model's config inside its own.
        nested = (config.get(key) for key in ("text_config", "llm_config", "language_config"))
        inner = next((each for each in nested if isinstance(each, dict)), config)
        self.model_type = str(inner.get("model_type") or "")
        self._config = {**_DEFAULTS.get(self.model_type, {}), **inner}
        self.max_length = self._count(*_LENGTH)
        self.heads = self._count(*_HEADS)
        self.ties_embeddings = bool(config.get("tie_word_embeddings", self._config.get("tie_word_embeddings", True)))
        self.is_encoder_decoder = bool(config.get("is_encoder_decoder"))
        self.has_latent_cache = self._count("kv_lora_rank") is not None

    @property
    def longest_context(self) -> int | None:
        """What engines allow: `max_length`, or more where the positions are scaled."""
        scaling = self._config.get("rope_scaling") or self._config.get("rope_parameters")
        factor = scaling.get("factor") if isinstance(scaling, dict) else None
        stretch = factor if isinstance(factor, int | float) and 1 < factor < 1e6 else 1
        return self.max_length and max(round(self.max_length * stretch), self._count("model_max_length") or 0)

    @property
    def experts(self) -> tuple[int, int] | None:
        """In a mixture of experts: how many run for each token, and how many there are."""
        active, total = self._count(*_ACTIVE_EXPERTS), self._count(*_EXPERTS)
        return (active, total) if active and total and total > 1 else None

    @property
    def generates(self) -> bool:
        """Whether it is a decoder that generates text. A config that doesn't name its class is taken for one."""
        classes = self._outer.get("architectures") or []
        # Its language model's class, or the one that its own code stands in for.
        others = [*(self._config.get("architectures") or ()), *(self._outer.get("auto_map") or ())]
        has_decoder = bool(self._outer.get("llm_config") or self._outer.get("language_config"))
        is_named = any(str(name).endswith(_GENERATORS) for name in classes)
        has_head = any("For" in str(name) for name in classes)
        is_inferred = not has_head and (has_decoder or any(str(name).endswith(_GENERATORS) for name in others))
        return not self.is_encoder_decoder and (not classes or is_named or is_inferred)

    @property
    def has_unknown_cache(self) -> bool:
        """Whether it may keep a KV cache whose size the config, as it is read here, doesn't tell."""
        if not self._outer or self.is_encoder_decoder:
            return False
        if not self.generates:
            has_head = any("For" in str(name) for name in self._outer["architectures"])
            return not has_head and ("auto_map" in self._outer or self._key_value_heads() is not None)
        others = {kind for kind in self._layer_kinds if kind not in (*_STATEFUL, "mlp", "moe")}
        return not self._layer_kinds or not all(map(_attends, others)) or bool(others and not self._head_shape())

    @property
    def stateful_layers(self) -> int:
        """Layers such as Mamba's, which keep a state of fixed size in place of a cache."""
        return sum(kind in _STATEFUL for kind in self._layer_kinds)

    @cached_property
    def cached_layers(self) -> list[CachedLayer]:
        """Empty where the model has no KV cache, or the config doesn't describe one."""
        shape = self._head_shape()
        if shape is None or not self.generates:
            return []
        # The last layers of some models read an earlier layer's cache.
        kinds = self._layer_kinds[: len(self._layer_kinds) - (self._count("num_kv_shared_layers") or 0)]
        return [self._layer(index, kind, *shape) for index, kind in enumerate(kinds) if _attends(kind)]

    def cache_bytes(self, tokens: int, value_bytes: float, gpus: int = 1) -> int:
        """Of one sequence, on each of the `gpus` of tensor parallelism."""
        values = sum(
            -(-layer.heads // gpus) * layer.values_per_head * min(tokens, layer.window or tokens)
            for layer in self.cached_layers
        )
        return round(values * value_bytes)

    def _layer(self, index: int, kind: str, heads: int, values: int) -> CachedLayer:
        by_layer = self._config.get("per_layer_config")
        for key, own in by_layer.items() if isinstance(by_layer, dict) else ():
            if str(key).isdecimal() and int(key) == index and isinstance(own, dict):
                heads, values = Architecture(self._config | own)._head_shape() or (heads, values)
        if kind in _WINDOWED:
            heads = self._count("swa_num_key_value_heads") or heads
            if size := self._count("swa_head_dim"):
                values = size + (self._count("swa_v_head_dim") or size)
            return CachedLayer(heads, values, self._count(_WINDOWED[kind]))
        if size := self._count("global_head_dim"):
            return CachedLayer(self._count("num_global_key_value_heads") or heads, 2 * size, None)
        return CachedLayer(heads, values, None)

    def _head_shape(self) -> tuple[int, int] | None:
        if rank := self._count("kv_lora_rank"):
            return 1, rank + (self._count("qk_rope_head_dim") or 0)
        heads, width = self.heads, self._count(*_WIDTH)
        size = self._count("head_dim", "attention_head_dim", "kv_channels") or (heads and width and width // heads)
        if not (heads and size):
            return None
        return self._key_value_heads() or heads, size + (self._count("v_head_dim") or size)

    def _key_value_heads(self) -> int | None:
        config = self._config
        if config.get("multi_query") and not config.get("new_decoder_architecture"):
            return 1
        if config.get("multi_query_attention"):
            return self._count("multi_query_group_num")
        attention = config.get("attn_config")
        nested = attention.get("kv_n_heads") if isinstance(attention, dict) else None
        return self._count("num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads") or nested

    @cached_property
    def _layer_kinds(self) -> list[str]:
        config, layers = self._config, range(min(self._count(*_LAYERS) or 0, 10_000))
        if self.model_type in _RECURRENT_MODELS:
            return ["recurrent" for _ in layers]
        if self.model_type == "longcat_flash":  # Each of its layers attends twice.
            return ["full_attention"] * 2 * min(self._count("num_layers") or 0, 10_000)
        if isinstance(listed := config.get("layer_types") or config.get("layers_block_type"), list):
            return [str(kind) for kind in listed]
        if isinstance(pattern := config.get("hybrid_override_pattern"), str):
            return [{"*": "full_attention", "M": "mamba"}.get(mark, "mlp") for mark in pattern]
        if isinstance(indices := config.get("attn_layer_indices") or config.get("full_attn_idxs"), list):
            return ["full_attention" if layer in indices else "mamba" for layer in layers]
        if period := self._count("attn_layer_period", "full_attention_interval"):
            offset = config.get("attn_layer_offset", period - 1)
            return ["full_attention" if layer % period == offset else "mamba" for layer in layers]
        return ["sliding_attention" if self._has_window(layer) else "full_attention" for layer in layers]

    def _has_window(self, layer: int) -> bool:
        config = self._config
        if not self._count("sliding_window") or config.get("use_sliding_window") is False:
            return False
        if period := self._count("sliding_window_pattern") or _FULL_LAYER_PERIODS.get(self.model_type):
            return (layer + 1) % period != 0
        return layer >= (self._count("max_window_layers") or 0)

    def _count(self, *keys: str) -> int | None:
        return first_count(self._config, *keys)


def first_count(settings: Mapping[str, Any], *keys: str) -> int | None:
    """The first of these values that is a positive whole number."""
    return next((value for value in map(settings.get, keys) if type(value) is int and value > 0), None)


def _attends(kind: str) -> bool:
    return kind in ("hybrid", "hybrid_sliding") or ("attention" in kind and kind != "linear_attention")
