"""Counting a checkpoint's parameters from the headers of its tensors, as the loaded model would count them."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from repotool.errors import RepotoolError
from repotool.extras import require
from repotool.llm.checkpoint import Checkpoint, StoredTensor
from repotool.precision import Precision, precision_named

_BUFFER = re.compile(
    r"(^|\.)(inv_freq|position_ids|token_type_ids|masked_bias|causal_mask|cos_cached|sin_cached|running_mean"
    r"|running_var|num_batches_tracked|relative_position_index|e_score_correction_bias|expert_bias|_float_tensor)$"
)
_QUANTIZATION_STATE = re.compile(
    r"[._](qzeros|scales|g_idx|absmax|quant_map|SCB|weight_format|weight_shape|zero_point|scale_inv)$|\.quant_state\."
    r"|(weight|input|output|global|pre_quant|\.[kvq]|\.kv)_scale(_2)?$"
)
_PACKED = re.compile(r"\.(qweight|weight_packed)$|_blocks$")
_TIED_COPY = re.compile(
    r"(^|\.)(lm_head|embed_out|proj_out|output_projection|vocab_projector|(predictions|lm_head)\.decoder"
    r"|(en|de)coder\.embed_tokens)\.weight$"
)
_EMBEDDING = re.compile(r"embed|(^|\.)(wte|wpe|shared|lm_head)\.")
_LAYER = re.compile(r"^model\.layers\.(\d+)\.")
_FLOATS = {"F32": Precision.FP32, "F16": Precision.FP16, "BF16": Precision.BF16}


@dataclass(frozen=True)
class Weights:
    parameters: int | None  # None for a file that doesn't list its tensors.
    stored_bytes: int  # With a quantized checkpoint's scales, and without buffers and copies.
    precision: Precision | None  # In which most of them are stored.
    embedding_parameters: int = 0  # Engines leave these unquantized.
    expert_parameters: int = 0
    method: str = ""  # How they were counted.


def stored_quantization(checkpoint: Checkpoint) -> Precision | None:
    """None where the checkpoint is not quantized."""
    settings = checkpoint.quantization
    groups = settings.get("config_groups")
    group = next(iter(groups.values()), None) if isinstance(groups, dict) else None
    scheme = group.get("weights") if isinstance(group, dict) else None
    if isinstance(scheme, dict):
        return precision_named(f"{'fp' if scheme.get('type') == 'float' else 'int'}{scheme.get('num_bits')}")
    if bits := 8 if settings.get("load_in_8bit") else settings.get("bits") or settings.get("w_bit"):
        return precision_named(f"int{bits}")
    return precision_named(settings.get("quant_algo") or settings.get("quant_method"))


def count_weights(checkpoint: Checkpoint) -> Weights:
    if tensors := checkpoint.read_tensors():
        return count_tensors(tensors, checkpoint)
    return _count_from_config(checkpoint)


def count_tensors(stored: Mapping[str, StoredTensor], checkpoint: Checkpoint) -> Weights:
    kept = {name: tensor for name, tensor in stored.items() if _is_loaded(name, tensor, checkpoint)}
    left_out = (
        f", and without {len(stored) - len(kept)} tensors that are no parameters" if len(kept) < len(stored) else ""
    )
    copies = _tied_copies(kept) if checkpoint.architecture.ties_embeddings else []
    kept = {name: tensor for name, tensor in kept.items() if name not in copies}
    quantized = stored_quantization(checkpoint)
    bits = checkpoint.quantization.get("bits") or (quantized.bits if quantized else None)
    counts = {name: _parameters(name, tensor, bits, checkpoint) for name, tensor in kept.items()}
    by_type: Counter[str] = Counter()
    for name, count in counts.items():
        by_type[kept[name].dtype] += count
    size = sum(tensor.size_bytes for tensor in kept.values())
    precision = quantized or next((_FLOATS.get(dtype) for dtype, _ in by_type.most_common(1)), None)
    return _summed(counts, size, precision, f"from the safetensors headers, with tied weights once{left_out}")


def _summed(counts: Mapping[str, int], stored_bytes: int, precision: Precision | None, method: str) -> Weights:
    embeddings = sum(count for name, count in counts.items() if _EMBEDDING.search(name))
    experts = sum(count for name, count in counts.items() if ".experts." in name)
    return Weights(sum(counts.values()), stored_bytes, precision, embeddings, experts, method)


def _is_loaded(name: str, tensor: StoredTensor, checkpoint: Checkpoint) -> bool:
    is_mask = name.endswith(".bias") and len(tensor.shape) == 4
    # Layers that predict further tokens are loaded only for speculative decoding.
    layer, layers = _LAYER.match(name), checkpoint.config.get("num_hidden_layers")
    is_draft = name.startswith("mtp.") or bool(layer and isinstance(layers, int) and int(layer[1]) >= layers)
    is_obsolete = name.endswith("EncDecAttention.relative_attention_bias.weight")  # Left in early T5 checkpoints.
    return not (is_mask or is_draft or is_obsolete or tensor.dtype == "BOOL" or _BUFFER.search(name))


def _tied_copies(tensors: Mapping[str, StoredTensor]) -> list[str]:
    """Some checkpoints store a tied matrix under each of its names. One of them stays."""
    candidates = [name for name in tensors if _TIED_COPY.search(name)]
    tables = {each.shape for name, each in tensors.items() if name not in candidates and _EMBEDDING.search(name)}
    copies = []
    for name in candidates:
        copies += [name] if tensors[name].shape in tables else []
        tables.add(tensors[name].shape)
    biases = (name for name in tensors if name.endswith(".decoder.bias"))
    return copies + [name for name in biases if name.replace(".decoder.bias", ".bias") in tensors]


def _parameters(name: str, tensor: StoredTensor, bits: int | None, checkpoint: Checkpoint) -> int:
    if checkpoint.quantization and _QUANTIZATION_STATE.search(name):
        return 0
    is_packed = bool(_PACKED.search(name)) or (tensor.dtype == "U8" and name.endswith(".weight"))
    return tensor.size_bytes * 8 // bits if bits and is_packed else tensor.elements


def _count_from_config(checkpoint: Checkpoint) -> Weights:
    """Builds the model without storage. No code of the model's own is run."""
    purpose = f"{checkpoint.location} has no safetensors files, and counting its parameters from its config"
    torch, transformers = (require(module, "llm", purpose) for module in ("torch", "transformers"))
    settings = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
    try:
        config = transformers.AutoConfig.for_model(**settings)
        kind = transformers.AutoModelForCausalLM if checkpoint.architecture.generates else transformers.AutoModel
        with torch.device("meta"):
            counts = {name: each.numel() for name, each in kind.from_config(config).named_parameters()}
    except Exception as error:  # Each architecture refuses a config in its own way.
        raise RepotoolError(
            f"{checkpoint.location} has no safetensors files, and transformers can't build it from its config: "
            f"{str(error).strip().splitlines()[0][:120]}",
            "Give a copy of the model that has safetensors weights.",
        ) from error
    precision = stored_quantization(checkpoint) or precision_named(config.dtype) or Precision.FP32
    size = sum(counts.values()) * precision.bits // 8
    return _summed(counts, size, precision, "from the config alone, by building the model without its weights")
