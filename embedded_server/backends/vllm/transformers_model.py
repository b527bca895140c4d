"""Loading a model with `transformers`, from vLLM's engine arguments."""

import logging
import math
from dataclasses import dataclass
from typing import Any

import psutil
import torch
import transformers
from transformers.generation.continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessorList

from embedded_server.backends.vllm.sampler import SamplerPerSequence
from repotool.errors import RepotoolError
from repotool.llm.architecture import Architecture
from repotool.llm.vllm_arguments import parse_length

_log = logging.getLogger(__name__)

_PAGE_TOKENS = 32
_DEFAULT_SEQUENCES = 128
_DEFAULT_BATCHED_TOKENS = 512
# Its attention masks grow with the batched tokens times the cache, so the cache is kept far smaller than vLLM's.
_MOST_CACHED_TOKENS = 32_768
_HOST_MEMORY_SHARE = 0.25
_DTYPES = {"half": "float16", "float": "float32"}
_HONOURED = {
    *("model", "tokenizer", "revision", "tokenizer_revision", "trust_remote_code", "download_dir", "dtype"),
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "enable_prefix_caching"),
}


@dataclass(frozen=True)
class LoadedModel:
    manager: Any  # A `ContinuousBatchingManager`, not yet started.
    tokenizer: Any
    end_tokens: frozenset[int]
    vocabulary: int
    max_length: int
    description: str


def load_model(arguments: dict[str, Any], gpu: int | None) -> LoadedModel:
    if gpu is not None and not torch.cuda.is_available():
        raise RepotoolError(
            f"The model is placed on GPU {gpu}, and PyTorch {torch.__version__} can't use CUDA.",
            "Install a build of PyTorch for this driver's CUDA, or serve it with --device cpu.",
        )
    if ignored := sorted(set(arguments) - _HONOURED):
        _log.warning("without vLLM, these arguments of model.json have no effect: %s", ", ".join(ignored))
    transformers.utils.logging.disable_progress_bar()
    device = "cpu" if gpu is None else f"cuda:{gpu}"
    tokenizer, model = _pretrained(arguments, device)
    architecture = Architecture(model.config.to_dict())
    longest = parse_length(arguments.get("max_model_len")) or architecture.max_length or 2048
    cached = _cached_tokens(arguments, architecture, model, longest)
    if cached <= longest:
        _log.warning("the cache holds %d tokens, so sequences are limited to that and not to %d", cached, longest)
    ends = model.generation_config.eos_token_id
    return LoadedModel(
        _manager(model, arguments, cached),
        tokenizer,
        frozenset({*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}),
        model.get_input_embeddings().num_embeddings,
        min(longest, cached - _PAGE_TOKENS),
        f"the continuous batching of transformers {transformers.__version__} "
        f"({device}, {str(model.dtype).removeprefix('torch.')}), and not on vLLM",
    )


def _pretrained(arguments: dict[str, Any], device: str) -> tuple[Any, Any]:
    name, dtype = arguments.get("model"), arguments.get("dtype", "auto")
    if not isinstance(name, str):
        raise RepotoolError("model.json names no model.", 'Give "model" a Hugging Face name or a folder.')
    if device == "cpu" and dtype != "bfloat16":
        dtype = "float32"  # Most CPUs have no arithmetic in half precision.
    common = {
        "trust_remote_code": arguments.get("trust_remote_code") is True,
        "cache_dir": arguments.get("download_dir"),
    }
    revision = arguments.get("revision") or "main"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            arguments.get("tokenizer") or name, revision=arguments.get("tokenizer_revision") or revision, **common
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, revision=revision, dtype=_DTYPES.get(dtype, dtype), **common
        )
    except (OSError, ValueError, ImportError) as error:
        raise RepotoolError(
            f"transformers could not load {name}: {' '.join(str(error).split())[:400]}",
            'Give "model" in model.json the name or the folder of a model that generates text.',
        ) from error
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # The default attention has no soft cap.
    return tokenizer, model.to(device)


def _cached_tokens(arguments: dict[str, Any], architecture: Architecture, model: Any, longest: int) -> int:
    if model.device.type == "cuda":
        room = torch.cuda.mem_get_info(model.device)[0] / 2
    else:
        room = psutil.virtual_memory().available * _HOST_MEMORY_SHARE
    wanted = (longest + 2 * _PAGE_TOKENS) * (parse_length(arguments.get("max_num_seqs")) or _DEFAULT_SEQUENCES)
    affordable = room / architecture.cache_bytes(1, model.dtype.itemsize)
    return int(min(wanted, affordable, max(_MOST_CACHED_TOKENS, longest + 2 * _PAGE_TOKENS)))


def _manager(model: Any, arguments: dict[str, Any], cached: int) -> Any:
    settings = transformers.ContinuousBatchingConfig(
        page_size=_PAGE_TOKENS,
        num_blocks=math.ceil(cached / _PAGE_TOKENS),
        max_requests_per_batch=parse_length(arguments.get("max_num_seqs")) or _DEFAULT_SEQUENCES,
        max_batch_tokens=parse_length(arguments.get("max_num_batched_tokens")) or _DEFAULT_BATCHED_TOKENS,
        allow_block_sharing=arguments.get("enable_prefix_caching") is not False,
        # The samplers are Python, and keep state from one step to the next.
        use_async_batching=False,
        use_cuda_graph=False,
    )
    greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    manager = model.init_continuous_batching(generation_config=greedy, continuous_batching_config=settings)
    manager.logit_processor = ContinuousBatchingLogitsProcessorList([SamplerPerSequence()])
    manager.logit_processor.tensors_required = 1
    manager.warmup()  # Builds the cache now, so that a model that can't be batched fails to load.
    return manager
