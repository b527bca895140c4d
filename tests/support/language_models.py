"""Tiny language models with random weights, made on the spot, and folders that stand in for NVIDIA's files."""

import json

import pytest

from perf.generator.words import WORDS

TINY = {
    "vocab_size": 384,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}


def write_tokenizer(folder):
    """Byte-level, so that a random model splits characters between tokens."""
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=TINY["vocab_size"],
        special_tokens=["<end>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([" ".join(WORDS * 2)], trainer)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    return folder


def build_model(model_type="llama", **settings):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    torch.manual_seed(0)
    special = {"eos_token_id": 0, "bos_token_id": 0, "pad_token_id": 0, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(model_type, **special | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def write_checkpoint(folder):
    build_model(**TINY).save_pretrained(folder)
    return write_tokenizer(folder)


def write_config_only(folder, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **TINY, **settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_headers(path, tensors):
    """A safetensors file of these {name: (dtype, shape)}, without the data."""
    header, offset = {}, 0
    for name, (dtype, shape) in tensors.items():
        size = {"F32": 4, "I32": 4, "F16": 2, "BF16": 2}.get(dtype, 1)
        for length in shape:
            size *= length
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    data = json.dumps(header).encode()
    path.write_bytes(len(data).to_bytes(8, "little") + data)


def write_seven_billion(folder):
    """Shaped like Llama 2 7B, whose cache takes half a MiB for each token."""
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32}
    write_config_only(folder, hidden_size=4096, num_hidden_layers=32, **heads)
    write_headers(folder / "model.safetensors", {"model.layers.0.mlp.up_proj.weight": ("F16", [70_000, 100_000])})
    return folder


def write_vllm_model(repository, name="chat", config='backend: "vllm"\n', **arguments):
    (repository / name / "1").mkdir(parents=True)
    (repository / name / "config.pbtxt").write_text(config)
    (repository / name / "1/model.json").write_text(json.dumps(arguments, indent=2, default=str))
    return repository / name


def write_engine_folder(folder, gpus=1, quantization=None, **build):
    """What `trtllm-build` leaves, with stand-ins for the engines."""
    folder.mkdir(parents=True)
    model = {"architecture": "LlamaForCausalLM", "dtype": "float16", **TINY, "mapping": {"world_size": gpus}}
    plugins = {"paged_kv_cache": True, "remove_input_padding": True, "use_paged_context_fmha": True}
    config = {
        "pretrained_config": model | {"quantization": quantization or {}},
        "build_config": {"max_batch_size": 8, "max_seq_len": 512, "plugin_config": plugins} | build,
    }
    (folder / "config.json").write_text(json.dumps(config))
    for rank in range(gpus):
        (folder / f"rank{rank}.engine").write_bytes(b"stand-in")
    return folder


def write_checkout_stand_in(folder):
    """The places of the LLM API's files in a clone of TensorRT-LLM, with just enough in them to be known by."""
    template = folder / "triton_backend/all_models/llmapi/tensorrt_llm"
    (template / "1").mkdir(parents=True)
    (template / "config.pbtxt").write_text(
        '# A stand-in.\nname: "tensorrt_llm"\nbackend: "python"\ninstance_group [{ kind: KIND_CPU }]\n'
        'input [{ name: "text_input" data_type: TYPE_STRING dims: [-1] },\n'
        '  { name: "sampling_param_max_tokens" data_type: TYPE_INT32 dims: [1] optional: true }]\n'
        'output [{ name: "text_output" data_type: TYPE_STRING dims: [-1] }]\n'
    )
    (template / "1/model.py").write_text(
        'import helpers\nimport tensorrt_llm\n\nFILE = "model.yaml"\n\n\n'
        "class TritonPythonModel:\n    def execute(self, requests):\n        pass\n"
    )
    (template / "1/helpers.py").write_text("")
    return folder
