"""The names and values that TensorRT-LLM reads: an engine's config parameters, and the LLM API's arguments."""

from repotool.llm.vllm_arguments import words

_BOOLEAN = (r"(?i:true|false)|0|1", "true or false")
_WHOLE = (r"\d+", "a whole number")
_FRACTION = (r"0?\.\d*[1-9]\d*|1(\.0*)?", "a number above 0, and at most 1")
_ANY = (r".*", "")
_FRACTION_NAMES = words(
    """
    kv_cache_free_gpu_mem_fraction cross_kv_cache_fraction lora_cache_gpu_memory_fraction
    """
)
_BOOLEAN_NAMES = words(
    """
    enable_kv_cache_reuse enable_chunked_context enable_trt_overlap exclude_input_in_output normalize_log_probs
    multi_block_mode enable_context_fmha_fp32_acc cuda_graph_mode speculative_decoding_fast_logits
    kv_cache_onboard_blocks
    """
)
_WHOLE_NAMES = words(
    """
    max_beam_width max_tokens_in_paged_kv_cache sink_token_length kv_cache_host_memory_bytes num_nodes
    cancellation_check_period_ms stats_check_period_ms iter_stats_max_iterations request_stats_max_iterations
    lora_cache_optimal_adapter_size lora_cache_max_adapter_size lora_cache_host_memory_bytes
    cuda_graph_cache_size lookahead_window_size lookahead_ngram_size lookahead_verification_set_size
    recv_poll_period_ms
    """
)
_ANY_NAMES = words(
    """
    gpt_model_type gpt_model_path encoder_model_path max_attention_window_size gpu_device_ids participant_ids
    lora_prefetch_dir executor_worker_path medusa_choices eagle_choices gpu_weights_percent tokenizer_dir
    guided_decoding_backend xgrammar_tokenizer_info_path FORCE_CPU_ONLY_INPUT_TENSORS
    """
)

# For each parameter, the values that the backend understands. It takes any other for the default, and only logs that.
PARAMETER_VALUES = {
    "batch_scheduler_policy": ("max_utilization|guaranteed_no_evict", "max_utilization or guaranteed_no_evict"),
    "decoding_mode": (
        "top_k|top_p|top_k_top_p|beam_search|medusa|redrafter|lookahead|eagle",
        "top_k, top_p, top_k_top_p, beam_search, medusa, redrafter, lookahead or eagle",
    ),
    **dict.fromkeys(_FRACTION_NAMES, _FRACTION),
    **dict.fromkeys(_BOOLEAN_NAMES, _BOOLEAN),
    **dict.fromkeys(_WHOLE_NAMES, _WHOLE),
    **dict.fromkeys(_ANY_NAMES, _ANY),
}
PARAMETERS = frozenset(PARAMETER_VALUES)
IN_FLIGHT = ("inflight_fused_batching", "inflight_batching")
STATIC = ("v1", "V1")
# Each of NVIDIA's templates has one of these parameters.
TEMPLATE_MARKS = frozenset({"gpt_model_type", "add_special_tokens", "skip_special_tokens", "accumulate_tokens"})
# Placeholders of NVIDIA's templates that may stay unfilled, since the models take that to mean the default.
OPTIONAL_PLACEHOLDERS = (PARAMETERS - {"tokenizer_dir"}) | {
    *("encoder_engine_dir", "add_special_tokens", "skip_special_tokens", "multimodal_model_path", "max_num_images"),
    *("hf_model_path", "accumulate_tokens", "tensorrt_llm_model_name", "tensorrt_llm_draft_model_name"),
    "multimodal_encoders_name",
}

# Each release adds to these, so a name that isn't here is a fault only if it is a typo for one that is.
LLM_ARGUMENTS = words(
    """
    allreduce_strategy attention_dp_config attn_backend backend batch_wait_max_tokens_ratio
    batch_wait_timeout_iters batch_wait_timeout_ms build_config cache_transceiver_config checkpoint_format
    context_parallel_size cp_config cuda_graph_config custom_tokenizer decoding_config
    disable_flashinfer_sampling disable_overlap_scheduler dtype enable_attention_dp enable_autotuner
    enable_chunked_prefill enable_energy_metrics enable_iter_perf_stats enable_iter_req_stats
    enable_layerwise_nvtx_marker enable_lm_head_tp_in_adp enable_lora enable_min_latency enable_tqdm
    env_overrides force_dynamic_quantization garbage_collection_gen0_threshold gather_generation_logits
    gpus_per_node guided_decoding_backend iter_stats_max_iterations kv_cache_config kv_connector_config
    load_format logits_post_processors lora_config max_batch_size max_beam_width max_input_len max_num_tokens
    max_seq_len max_stats_len mm_encoder_only model model_kwargs moe_cluster_parallel_size moe_config
    moe_expert_parallel_size moe_tensor_parallel_size num_postprocess_workers nvfp4_gemm_config
    orchestrator_type otlp_traces_endpoint peft_cache_config perf_metrics_max_requests pipeline_parallel_size
    postprocess_tokenizer_dir pp_partition print_iter_log quant_config reasoning_parser
    request_stats_max_iterations return_perf_metrics revision sampler_type scheduler_config skip_tokenizer_init
    sleep_config sparse_attention_config speculative_config stream_interval tensor_parallel_size tokenizer
    tokenizer_mode tokenizer_revision torch_compile_config triton_config trust_remote_code
    """
)
# What vLLM and the command line of trtllm-serve call the same thing.
LLM_SYNONYMS = {
    "max_num_seqs": "max_batch_size",
    "max_model_len": "max_seq_len",
    "max_num_batched_tokens": "max_num_tokens",
    "tp_size": "tensor_parallel_size",
    "pp_size": "pipeline_parallel_size",
    "gpu_memory_utilization": "kv_cache_config.free_gpu_memory_fraction",
    "free_gpu_memory_fraction": "kv_cache_config.free_gpu_memory_fraction",
    "kv_cache_dtype": "kv_cache_config.dtype",
    "decoupled": "triton_config.decoupled",
}
