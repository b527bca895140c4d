"""The names and values that vLLM's `AsyncEngineArgs` takes, as of the release in `CHECKED_RELEASE`."""

import re

CHECKED_RELEASE = "0.35"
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
_OTHERS = words(
    """
    additional_config all2all_backend allowed_local_media_path allowed_media_domains attention_backend
    attention_config aux_output_config cache_aware_admission_threshold code_revision collect_detailed_traces
    compilation_config config_format convert cpu_offload_gb cpu_offload_params cudagraph_capture_sizes
    custom_histogram_buckets data_parallel_address data_parallel_backend dbo_schedule dcp_comm_backend
    default_mm_loras device_ids diffusion_config distributed_executor_backend download_dir dtype ec_events_config
    ec_manager_config ec_transfer_config engram_config eplb_config expert_placement_strategy fault_tolerance_config
    gdn_prefill_backend generation_config gpu_memory_utilization hf_config_path hf_overrides hf_token
    ignore_patterns io_processor_plugin ir_op_priority jit_monitor_mode kda_decode_backend kda_prefill_backend
    kernel_config kv_cache_dtype kv_cache_dtype_skip_layers kv_cache_metrics_sample kv_events_config
    kv_offloading_backend kv_offloading_size kv_transfer_config limit_mm_per_prompt linear_backend load_format
    log_level logging_config logits_processors logprobs_mode lora_dtype lora_split_k_reduction lora_target_modules
    mamba_backend mamba_cache_dtype mamba_config mamba_prefill_backend mamba_ssm_cache_dtype mamba_ssu_algorithm
    masked_token_ids master_addr max_lora_rank media_io_kwargs mm_encoder_attn_backend mm_encoder_attn_dtype
    mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_path mm_encoder_tp_mode
    mm_hasher_algorithm mm_ipc_gpu_memory_gb mm_processor_cache_gb mm_processor_cache_type mm_processor_device
    mm_processor_kwargs mm_shm_cache_buffer_name mm_tensor_ipc model model_class_overrides model_impl
    model_loader_extra_config model_weights moe_backend numa_bind_cpus numa_bind_nodes offload_backend
    offload_params optimization_level otlp_traces_endpoint override_generation_config
    per_request_spec_decode_metrics performance_mode pooler_config prefix_caching_hash_algo profiler_config
    pt_load_map_location quantization quantization_config reasoning_config reasoning_parser reasoning_parser_plugin
    revision runner safetensors_load_strategy scheduler_cls scheduling_policy served_model_name
    show_hidden_metrics_for_version sleep_mode_backend sleep_preserve_parameter_names sparse_indexer_topk_backend
    spec_method spec_model speculative_config structured_outputs_config tokenizer tokenizer_mode tokenizer_revision
    video_pruning_method video_pruning_rate watchdog_config watermark watermark_config weight_transfer_config
    worker_cls worker_extension_cls
    """
)
ARGUMENTS = FLAGS | WHOLE_NUMBERS | _OTHERS
# Older releases took these, and older Triton images still do.
REMOVED = words(
    """
    calculate_kv_scales cuda_graph_sizes device disable_async_output_proc disable_cascade_attn disable_log_requests
    disable_mm_preprocessor_cache enable_prompt_adapter enable_reasoning guided_decoding_backend
    logits_processor_pattern long_lora_scaling_factors lora_extra_vocab_size max_context_len_to_capture
    max_long_partial_prefills max_num_partial_prefills max_seq_len_to_capture multi_step_stream_outputs
    num_lookahead_slots num_scheduler_steps num_speculative_tokens override_pooler_config preemption_mode
    quantization_param_path rope_scaling rope_theta scheduler_delay_factor speculative_model swap_space task
    tokenizer_pool_size use_v2_block_manager worker_use_ray engine_use_ray
    disable_logprobs_during_spec_decoding enable_lora_bias enable_multimodal_encoder_data_parallel
    eplb_log_balancedness eplb_step_interval eplb_window_size guided_decoding_disable_additional_properties
    guided_decoding_disable_any_whitespace guided_decoding_disable_fallback image_feature_size image_input_shape
    image_input_type image_token_id max_log_len max_prompt_adapter_token max_prompt_adapters ngram_prompt_lookup_max
    ngram_prompt_lookup_min num_redundant_experts override_attention_dtype override_neuron_config
    qlora_adapter_name_or_path spec_decoding_acceptance_method speculative_disable_by_batch_size
    speculative_disable_mqa_scorer speculative_draft_tensor_parallel_size speculative_max_model_len
    speculative_model_quantization tokenizer_pool_extra_config tokenizer_pool_type
    typical_acceptance_sampler_posterior_alpha typical_acceptance_sampler_posterior_threshold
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
# Plug-ins may add to these two.
CACHE_DTYPES = words(
    """
    auto float16 bfloat16 fp8 fp8_e4m3 fp8_e5m2 fp8_inc fp8_ds_mla nvfp4_ds_mla turboquant_k8v4 turboquant_4bit_nc
    turboquant_k3v4_nc turboquant_3bit_nc octave_k3v4 octave_k3v3 octave_k3v3_compact ultraquant_4bit
    int4_per_token_head int8_per_token_head fp8_per_token_head nvfp4 nvfp4_4over6 mxfp4_mla
    """
)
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
