"""The names and values that vLLM's `AsyncEngineArgs` takes, in the versions that Triton's images hold."""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import NamedTuple

DEFAULT_MEMORY_SHARE = 0.92


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


FLAGS = words(
    """
    aggregate_engine_logging allow_deprecated_quantization async_scheduling checkpoint_prepare_on_startup
    cudagraph_metrics data_parallel_external_lb data_parallel_hybrid_lb data_parallel_multi_port_external_lb
    dcp_q_replicate disable_chunked_mm_input disable_custom_all_reduce disable_hybrid_kv_cache_manager
    disable_log_stats disable_nccl_for_dp_synchronization disable_sliding_window enable_batch_sharded_sampling
    enable_chunked_prefill enable_cumem_allocator enable_dbo enable_elastic_ep enable_ep_weight_filter enable_eplb
    enable_expert_parallel enable_extensible_kv_cache enable_fault_tolerance enable_flashinfer_autotune enable_hc_sp
    enable_layerwise_nvtx_tracing enable_log_requests enable_logging_iteration_details enable_lora
    enable_lora_embedding_modules enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint
    enable_mfu_metrics enable_mixed_moe_lora_format enable_mm_embeds enable_mm_processor_stats
    enable_moe_shared_loras enable_nccl_comm_suspend enable_prefix_caching enable_prompt_embeds
    enable_return_routed_experts enable_shm_tensor_arena enable_sleep_mode enable_tower_connector_lora
    enable_trace_replay enforce_eager fail_on_environ_validation fully_sharded_loras interleave_mm_strings
    jit_monitor_verbose kv_cache_metrics kv_sharing_fast_prefill language_model_only
    long_prefill_token_threshold_adaptive mm_device_do_normalize mm_encoder_only monokernel numa_bind
    ray_workers_use_nsight return_sampling_mask scheduler_reserve_full_isl shuffle_safetensors_files
    skip_mm_profiling skip_tokenizer_init sleep_mode_offload_cudagraph specialize_active_lora swa_bounded_replay
    tokens_only trust_remote_code use_fp64_gumbel use_replayssm use_tqdm_on_load
    """
)
WHOLE_NUMBERS = words(
    """
    async_scheduling_depth block_size cache_aware_admission_window cp_kv_cache_interleave_size
    cpu_distributed_timeout_seconds data_parallel_coordinator_startup_timeout_seconds data_parallel_rank
    data_parallel_rpc_port data_parallel_size data_parallel_size_local data_parallel_start_rank
    dbo_decode_token_threshold dbo_prefill_token_threshold dcp_kv_cache_interleave_size decode_context_parallel_size
    distributed_timeout_seconds dp_sync_interval elastic_ep_max_dp_size encoder_cache_size kv_cache_memory_bytes
    long_prefill_token_threshold mamba_block_size mamba_cache_philox_rounds master_port max_async_kv_loads_per_step
    max_cpu_loras max_cudagraph_capture_size max_expert_lora_rank max_logprobs max_lora_cls_labels max_loras
    max_model_len max_num_active_seqs max_num_batched_tokens max_num_inflight_kv_loads max_num_queued_reqs
    max_num_queued_tokens max_num_scheduled_tokens max_num_seqs max_parallel_loading_workers
    mm_shm_cache_max_object_size_mb nnodes node_rank num_gpu_blocks_override offload_group_size offload_num_in_group
    offload_prefetch_step pipeline_parallel_size pp_microbatch_min_tokens prefill_context_parallel_size
    prefill_schedule_interval prefix_cache_retention_interval prefix_match_unit renderer_num_workers
    replayssm_buffer_len safetensors_prefetch_block_size safetensors_prefetch_num_threads seed shutdown_timeout
    spec_tokens stream_interval tensor_parallel_size ubatch_size
    """
)
# What other tools call the same thing.
SYNONYMS = {
    **dict.fromkeys(["max_batch_size", "batch_size"], "max_num_seqs"),
    **dict.fromkeys(["max_seq_len", "max_length", "context_length"], "max_model_len"),
    **dict.fromkeys(["model_name", "model_path", "model_id"], "model"),
    **dict.fromkeys(["tp", "tp_size"], "tensor_parallel_size"),
    "max_num_tokens": "max_num_batched_tokens",
    "torch_dtype": "dtype",
}
# Sent with each request, and refused here.
SAMPLING = words("max_tokens temperature top_k top_p stop repetition_penalty presence_penalty frequency_penalty")
DTYPES = words("auto half float16 bfloat16 float float32")
# Plug-ins may add to these.
QUANTIZATIONS = words(
    """
    awq auto_awq fp8 w4afp8 fbgemm_fp8 modelopt modelopt_fp4 modelopt_mxfp8 modelopt_int8 modelopt_mixed auto_gptq gptq
    gptq_marlin awq_marlin humming compressed-tensors experts_int8 quark moe_wna16 torchao inc mxfp4 gpt_oss_mxfp4
    deepseek_v4_fp8 inkling2 online fp8_per_tensor fp8_per_block fp8_per_channel int8_per_channel_weight_only
    nvfp4_per_token nvfp4_weight_only mxfp8 lut_b_moe mxfp4_hadamard32 bitsandbytes gguf
    """
)


def parse_length(value: object) -> int | None:
    """A positive count such as `max_model_len`, or None where it is left to the engine."""
    return int(str(value)) if re.fullmatch(r"[1-9]\d{0,9}", str(value)) else None


class VllmVersion(NamedTuple):
    number: str
    releases: list[str]  # Of Triton, that hold it.
    takes: frozenset[str]  # Each argument, and `kv_cache_dtype=VALUE` for each of its values.


@cache
def versions() -> list[VllmVersion]:
    """Oldest first."""
    found, takes = [], words("")
    for number, entry in tomllib.loads(Path(__file__).with_name("vllm_versions.toml").read_text()).items():
        takes = takes - words(entry.get("removed", "")) | words(entry.get("added", ""))
        found.append(VllmVersion(number, entry["triton"], takes))
    return found


def version_in(release: str | None) -> VllmVersion | None:
    return next((each for each in versions() if release in each.releases), None)


def newest_in_triton() -> VllmVersion:
    return next(each for each in reversed(versions()) if each.releases)


def ever_taken() -> frozenset[str]:
    return words("").union(*(each.takes for each in versions()))


def where_taken(name: str) -> str:
    """A sentence on something that one version or another takes."""
    releases = [release for each in versions() if name in each.takes for release in each.releases]
    if not releases:
        return "It is newer than the vLLM in any of Triton's images."
    if name in newest_in_triton().takes:
        return f"Triton {releases[0]} and later take it."
    return f"Older releases took it, up to Triton {releases[-1]}. Remove it for any later one."
