"""One broken repository for each fault of a language model."""

import json

from tests.support.language_models import write_config_only, write_engine_folder, write_seven_billion
from tests.support.repositories import SCRIPT, Case

VLLM = 'backend: "vllm"\ninstance_group { kind: KIND_MODEL }\n'
ENGINE_TENSORS = (
    'input { name: "input_ids" data_type: TYPE_INT32 dims: [ -1 ] allow_ragged_batch: true }\n'
    'output { name: "output_ids" data_type: TYPE_INT32 dims: [ -1, -1 ] }\n'
)
ENGINE = (
    'backend: "tensorrtllm"\nmax_batch_size: 8\ninstance_group { kind: KIND_CPU }\n'
    f"model_transaction_policy {{ decoupled: true }}\n{ENGINE_TENSORS}"
)
LLM_API = (
    'backend: "python"\ninstance_group { kind: KIND_CPU }\n'
    'input { name: "text_input" data_type: TYPE_STRING dims: [ -1 ] }\n'
    'output { name: "text_output" data_type: TYPE_STRING dims: [ -1 ] }\n'
)
YAML = "model: org/name\ntriton_config:\n  max_batch_size: 0\n  decoupled: true\n"


def parameters(**values):
    return "".join(
        f'parameters {{ key: "{key}" value {{ string_value: "{text}" }} }}\n' for key, text in values.items()
    )


def vllm(config=VLLM, name="m", checkpoint=None, **arguments):
    """`checkpoint` writes the folder that the model names."""

    def write(path):
        location = str(checkpoint(path.with_name("weights"))) if checkpoint else "org/name"
        path.write_text(json.dumps({"model": location} | arguments, indent=1))

    return {f"{name}/config.pbtxt": config, f"{name}/1/model.json": write}


def engine(config=ENGINE, built=None, **changes):
    def write(path):
        folder = write_engine_folder(path.parent / "1", **built or {})
        required = dict.fromkeys(["tokenizer_dir", "xgrammar_tokenizer_info_path", "guided_decoding_backend"], "")
        values = required | {"gpt_model_type": "inflight_fused_batching", "gpt_model_path": folder} | changes
        path.write_text(config + parameters(**{key: text for key, text in values.items() if text is not None}))

    return {"m/config.pbtxt": write}


def with_damaged_weights(folder):
    (write_config_only(folder) / "model.safetensors").write_bytes(b"cut")
    return folder


def llm_api(arguments=YAML, config=LLM_API, imports=""):
    script = f'{imports}import tensorrt_llm\nFILE = "model.yaml"\n{SCRIPT}'
    return {"m/config.pbtxt": config, "m/1/model.py": script, "m/1/model.yaml": arguments}


LLM_CASES = [
    Case("missing-model-file", {"m/config.pbtxt": VLLM, "m/1/.gitkeep": ""}, "model.json"),
    Case("invalid-engine-file", vllm() | {"m/1/model.json": '{"model": "a",}'}, "no comma"),
    Case("invalid-engine-file", vllm() | {"m/1/model.json": b'\xef\xbb\xbf{"model": "a"}'}, "byte-order mark"),
    Case("invalid-engine-file", vllm() | {"m/1/model.json": "{}"}, "names no model"),
    Case("invalid-engine-file", vllm(enable_lora="true"), "multi_lora.json"),
    Case("unknown-engine-argument", vllm(gpu_memory_utilisation=0.5), "'gpu_memory_utilization'"),
    Case("unknown-engine-argument", vllm(**{"--max-num-seqs": 4}), "'max_num_seqs'"),
    Case("unknown-engine-argument", vllm(temperature=0), "each request"),
    Case("doubtful-engine-argument", vllm(disable_log_requests=True), "Older releases"),
    Case("doubtful-engine-argument", vllm(enforce_eager="false"), "without quotes"),
    Case("doubtful-engine-argument", vllm(kv_cache_dtype="int8"), "int8_per_token_head"),
    Case("doubtful-engine-argument", vllm(checkpoint=write_config_only, max_model_len=5000), "4096"),
    Case("invalid-engine-argument", vllm(gpu_memory_utilization=90), "at most 1"),
    Case("invalid-engine-argument", vllm(dtype="fp8"), "quantization"),
    Case("invalid-engine-argument", vllm(max_model_len="8k"), "number of tokens"),
    Case("invalid-engine-argument", vllm(max_num_seqs=64, max_num_batched_tokens=32), "at least 64"),
    Case("invalid-engine-argument", vllm(checkpoint=write_config_only, tensor_parallel_size=3), "4 attention heads"),
    Case("engine-conflict", vllm(f"{VLLM}max_batch_size: 8 # <\n"), "max_num_seqs"),
    Case("engine-conflict", vllm(f"{VLLM}model_transaction_policy {{ decoupled: false }} # <\n"), "decoupled"),
    Case("engine-conflict", vllm(VLLM.replace("MODEL }", "GPU } # <"), tensor_parallel_size=2), "KIND_MODEL"),
    Case("engine-conflict", vllm(VLLM + parameters(GPU_DEVICE_IDS="0,1,2"), tensor_parallel_size=2), "2 different"),
    Case("ignored-parameter", vllm(VLLM + parameters(max_num_seqs=4)), "move it to model.json"),
    Case("continuous-batching-off", vllm(max_num_seqs=1)),
    Case("path-not-here", vllm(model="/no/such/folder"), "does not exist here"),
    Case("path-not-here", vllm(model="weights") | {"m/1/weights/config.json": "{}"}, "working directory"),
    Case("wrong-folder", vllm(checkpoint=lambda folder: folder.parent), "config.json"),
    Case("gpu-oversubscribed", vllm() | vllm(name="n", gpu_memory_utilization=0.5), "142%"),
    Case("does-not-fit", vllm(checkpoint=write_seven_billion), "T4", gpu="T4"),
    Case(
        "does-not-fit",
        vllm(checkpoint=write_seven_billion) | vllm(name="n", checkpoint=write_seven_billion),
        "'m' and 'n'",
        gpu="L4",
    ),
    Case("size-unknown", vllm(checkpoint=with_damaged_weights), "header", gpu="L4"),
    Case("invalid-parameter", engine(gpt_model_type="inflight"), "inflight_fused_batching"),
    Case("continuous-batching-off", engine(gpt_model_type="V1"), "static"),
    Case("continuous-batching-off", engine(built={"plugin_config": {"paged_kv_cache": False}}), "paged"),
    Case("ignored-parameter", engine(kv_cache_free_gpu_memory_fraction="0.5"), "kv_cache_free_gpu_mem_fraction"),
    Case("doubtful-engine-argument", engine(batch_scheduler_policy="max_utilisation"), "guaranteed_no_evict"),
    Case("doubtful-engine-argument", engine(guided_decoding_backend=None), "guided_decoding_backend"),
    Case("doubtful-engine-argument", engine(built={"max_batch_size": 4}), "at most 4"),
    Case("wrong-folder", engine(gpt_model_path=""), "unset"),
    Case("wrong-folder", engine(gpt_model_path="/"), "no TensorRT-LLM engine"),
    Case("engine-conflict", engine(built={"gpus": 2}, gpu_device_ids="0"), "2 GPU"),
    Case("engine-misused", engine(ENGINE.replace("KIND_CPU", "KIND_GPU")), "KIND_CPU"),
    Case("no-streaming", engine(ENGINE.replace("decoupled: true", "decoupled: false"))),
    Case("missing-model-file", llm_api(None), "model.yaml"),
    Case("invalid-engine-file", llm_api("model: [a\n"), "not YAML"),
    Case("invalid-engine-file", llm_api("model: org/name\n"), "triton_config"),
    Case("invalid-engine-file", llm_api(imports="from helpers import x\n"), "helpers.py"),
    Case("unknown-engine-argument", llm_api(f"{YAML}tensor_paralel_size: 2 # <\n"), "'tensor_parallel_size'"),
    Case("engine-conflict", llm_api(config=f"{LLM_API}max_batch_size: 64 # <\n"), "model.yaml"),
    Case("engine-conflict", llm_api(config=LLM_API.replace("CPU", "CPU count: 2")), "gpu_device_ids"),
]
SOUND_LLMS = {
    "vllm": vllm(enforce_eager="true", max_model_len=-1, tensor_parallel_size=2),
    "vllm on two GPUs": vllm(VLLM + parameters(GPU_DEVICE_IDS=0)) | vllm(VLLM + parameters(GPU_DEVICE_IDS=1), "n"),
    "engine": engine(max_beam_width="${max_beam_width}", enable_chunked_context="True"),
    "llm api": llm_api(f"{YAML}an_argument_of_a_newer_release: 1\n"),
}
