"""The keys of Model Analyzer's file, and for those that have no effect here, the reason."""

_REASONS = {
    "analyze starts no container": """
        triton_docker_image triton_docker_mounts triton_docker_labels triton_docker_shm_size triton_docker_args""",
    "for a server with flags of your own, start it and give --target HOST:PORT": "triton_server_flags",
    "a server that analyze starts has the environment of your shell": "triton_server_environment",
    "--target triton starts the tritonserver on PATH": "triton_server_path triton_install_path",
    "it is for triton_launch_mode remote": "triton_http_endpoint triton_grpc_endpoint triton_metrics_url",
    "CUDA_VISIBLE_DEVICES chooses the GPUs": "gpus",
    "memory and GPU use are measured wherever they can be": """
        monitoring_interval duration_seconds collect_cpu_metrics always_report_gpu_metrics dcgm_disable""",
    "the study, the log and the reports have a fixed form, under --out": """
        checkpoint_directory output_model_repository_path override_output_model_repository triton_output_path plots
        skip_summary_reports skip_detailed_reports num_configs_per_model num_top_model_configs report_model_configs
        filename_model_inference filename_model_gpu filename_server_only
        inference_output_fields gpu_output_fields server_output_fields config_file""",
    "the load is not sent by perf_analyzer": """
        perf_analyzer_path perf_analyzer_timeout perf_analyzer_cpu_util perf_analyzer_max_auto_adjusts perf_output
        perf_output_path client_max_retries""",
    "analyze chooses the load at which it compares configs; --rate fixes it": """
        run_config_search_min_concurrency run_config_search_max_concurrency run_config_search_min_request_rate
        run_config_search_max_request_rate run_config_search_max_binary_search_steps request_rate_search_enable
        use_concurrency_formula concurrency_sweep_disable""",
    "--budget limits the search": """
        min_percentage_of_search_space max_percentage_of_search_space optuna_min_trials optuna_max_trials
        optuna_early_exit_threshold early_exit_enable""",
    "it bounds only values that the search chooses, and here it chooses none": """
        run_config_search_min_instance_count run_config_search_max_instance_count
        run_config_search_min_model_batch_size run_config_search_max_model_batch_size""",
    "each config has to be loaded": "reload_model_disable",
    "a language model is known by its inputs": "model_type",
    "each model is held to its own limits, and --share splits the traffic": "weighting",
    "the models that it calls are found in its code and its parameters": "bls_composing_models",
    "a model stays on the device that its config names": "cpu_only_composing_models",
}
NOTED = {key: reason for reason, keys in _REASONS.items() for key in keys.split()}
PARAMETERS = ("batch_sizes", "concurrency", "request_rate")
SHARED = ("constraints", "objectives", "perf_analyzer_flags", "genai_perf_flags")
OF_A_MODEL = (
    *(*SHARED, "parameters", "model_config_parameters", "cpu_only", "weighting"),
    *("triton_server_flags", "triton_server_environment", "triton_docker_args"),
)
TOGETHER = "run_config_profile_models_concurrently_enable"
KEYS = (
    *(*NOTED, *PARAMETERS, *SHARED, TOGETHER, "model_repository", "profile_models", "ensemble_composing_models"),
    *("latency_budget", "min_throughput", "run_config_search_mode", "run_config_search_disable"),
    *("triton_launch_mode", "client_protocol", "export_path"),
)
LIMITS = {
    "perf_latency": "slo_p99",
    "perf_latency_p99": "slo_p99",
    "perf_latency_p95": "slo_p95",
    **{f"time_to_first_token_{each}": f"slo_ttft_{each}" for each in ("p95", "p99")},
    **{f"inter_token_latency_{each}": f"slo_itl_{each}" for each in ("p95", "p99")},
}
PROMPT_FLAGS = {
    "synthetic-input-tokens-mean": "prompt_tokens",
    "output-tokens-mean": "output_tokens",
    "tokenizer": "tokenizer",
}
LOAD_FLAGS = {"--rate": "request_rate", "--concurrency": "concurrency"}
TLS_FLAGS = ("--tls-ca", "--tls-cert", "--tls-key")
ONLY_IN_PERF = ("request-intervals", "string-data", "string-length", "shared-memory")
# Those that `perf` has under the same name, and so does not translate.
PLAIN_FLAGS = ("sequence-length", "metrics-url", "url", "protocol")
