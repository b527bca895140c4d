"""`estimate` against models that `transformers` has really loaded, and caches that it has really filled."""

import json

import pytest

from repotool.errors import RepotoolError
from repotool.llm.architecture import Architecture
from repotool.llm.cards import find_card
from repotool.llm.estimate import Serving
from repotool.llm.sizing import estimate_source
from repotool.precision import Precision
from tests.support.cli import run_repotool
from tests.support.language_models import (
    TINY,
    build_model,
    write_config_only,
    write_headers,
    write_seven_billion,
    write_vllm_model,
)
from tests.support.model_files import write_dense

WINDOW, TOKENS = 8, 20
ARCHITECTURES = {
    "llama": TINY | {"tie_word_embeddings": True},
    "gpt2": {"vocab_size": 384, "n_embd": 32, "n_layer": 2, "n_head": 4},
    "mistral": TINY | {"sliding_window": WINDOW, "head_dim": 16},
    "gemma2": TINY | {"sliding_window": WINDOW, "num_hidden_layers": 3, "head_dim": 16},
    "mixtral": TINY | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": TINY | {"sliding_window": WINDOW, "use_sliding_window": False},
    "falcon": {"vocab_size": 384, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4},
}


def real_cache_bytes(model, tokens):
    """A window's layer keeps one token less between steps than it attends to, so that one is added."""
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        layers = model(torch.arange(1, tokens + 1)[None], use_cache=True).past_key_values.layers
    sizes = [(layer.keys.nbytes + layer.values.nbytes, layer.keys.shape[-2]) for layer in layers]
    return sum(size // kept * min(tokens, kept + 1) for size, kept in sizes)


def estimate(*arguments, status=0):
    process = run_repotool("estimate", *arguments, "--format", "json")
    assert process.returncode == status, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_parameters_and_cache_are_those_of_the_loaded_model(tmp_path, kind):
    model = build_model(kind, **ARCHITECTURES[kind])
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    found = estimate_source(str(tmp_path), Serving())
    assert found.weights.parameters == sum(each.numel() for each in model.parameters())
    assert [found.cache_bytes(tokens) for tokens in (1, TOKENS)] == [real_cache_bytes(model, n) for n in (1, TOKENS)]
    if kind == "mixtral":
        assert found.weights.parameters - found.active_parameters == 2 * 2 * 3 * 32 * 48
    for shard in tmp_path.glob("model*.safetensors*"):
        shard.unlink()
    assert estimate_source(str(tmp_path), Serving()).weights.parameters == found.weights.parameters


@pytest.mark.integration
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "google-t5/t5-small"])
def test_published_models(name):
    transformers = pytest.importorskip("transformers")
    is_decoder = "t5" not in name
    kind = transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModelForSeq2SeqLM
    found, model = estimate(name), kind.from_pretrained(name)
    assert found["parameters"] == sum(each.numel() for each in model.parameters())
    assert found["kv_cache_bytes_per_token"] == (real_cache_bytes(model, TOKENS) / TOKENS if is_decoder else None)


def test_stored_copies_buffers_and_packed_weights(tmp_path):
    write_config_only(tmp_path, tie_word_embeddings=True, quantization_config={"quant_method": "gptq", "bits": 4})
    tensors = {
        "model.embed_tokens.weight": ("F16", [384, 32]),
        "lm_head.weight": ("F16", [384, 32]),
        "model.layers.0.attn.bias": ("F32", [1, 1, 64, 64]),
        "model.layers.0.rotary_emb.inv_freq": ("F32", [4]),
        "model.layers.0.q_proj.qweight": ("I32", [4, 32]),
        "model.layers.0.q_proj.scales": ("F16", [1, 32]),
    }
    write_headers(tmp_path / "model.safetensors", tensors)
    found = estimate_source(str(tmp_path), Serving())
    assert (found.weights.parameters, found.precision) == (384 * 32 + 32 * 32, Precision.INT4)
    assert found.weights_bytes == 384 * 32 * 2 + 512 + 64


@pytest.mark.parametrize(("precision", "gigabytes"), [("fp16", 14), ("int8", 7), ("int4", 3.5)])
def test_seven_billion_parameters(tmp_path, precision, gigabytes):
    for source in (str(write_seven_billion(tmp_path)), "7B"):
        assert estimate_source(source, Serving(Precision(precision))).weights_bytes == gigabytes * 1e9


def test_sequences_that_fit(tmp_path):
    def sequences(card, **serving):
        return estimate_source(str(write_seven_billion(tmp_path)), Serving(**serving)).fit(find_card(card)).sequences

    # 36 GiB, less 13.04 of weights and 1.5 to work in, at 2 GiB each.
    assert sequences("NVIDIA A100-SXM4-40GB") == sequences("a100") == sequences("40GiB") == 10
    assert sequences("A100", cache_precision=Precision.FP8) == sequences("A100", length=2048) == 21
    assert sequences("A100", tensor_parallel=2) == 27
    with pytest.raises(RepotoolError, match="32 attention heads"):
        sequences("A100", tensor_parallel=3)
    assert estimate(tmp_path, "--gpu", "T4", status=1)["fits"] is False


def test_a_head_is_copied_where_gpus_outnumber_the_heads(tmp_path):
    write_headers(write_config_only(tmp_path) / "model.safetensors", {"weight": ("F16", [8])})
    architecture = estimate_source(str(tmp_path), Serving()).architecture
    assert [architecture.cache_bytes(1, 2, gpus) for gpus in (1, 2, 4)] == [128, 64, 64]


def test_a_repository_is_sized_by_its_own_settings(tmp_path):
    repository, weights = tmp_path / "models", write_seven_billion(tmp_path / "weights")
    write_vllm_model(repository, model=weights, quantization="fp8", kv_cache_dtype="fp8", gpu_memory_utilization=0.6)
    (repository / "dense/1").mkdir(parents=True)
    write_dense(repository / "dense/1/model.onnx")
    found = estimate(repository, "--gpu", "L4")
    chat, dense = found["models"]
    assert (chat["weights_bytes"], chat["kv_cache_bytes_per_token"], found["fits"]) == (7e9, 1 << 18, True)
    assert found["parameters"] == 7e9 + dense["parameters"] > 7e9
    write_vllm_model(repository, "second", model=weights, quantization="fp8", gpu_memory_utilization=0.6)
    assert "do not fit" in run_repotool("estimate", repository, "--gpu", "L4").stdout


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("config.json", b"{", "not JSON"),
        ("model.safetensors", b"version https://git-lfs", "LFS"),
        ("model.safetensors", b"\xff" * 64, "no safetensors header"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "part-2.safetensors"}}', "lacks part-2"),
    ],
)
def test_a_damaged_checkpoint(tmp_path, name, content, words):
    (write_config_only(tmp_path) / name).write_bytes(content)
    with pytest.raises(RepotoolError, match=words):
        estimate_source(str(tmp_path), Serving())


@pytest.mark.parametrize(
    ("name", "gibibytes"),
    [("NVIDIA H200 NVL", 140), ("NVIDIA GH200 480GB", 95), ("NVIDIA RTX 6000 Ada Generation", 47), ("B300", 268)],
)
def test_a_card_is_found_by_the_name_that_its_driver_gives(name, gibibytes):
    assert find_card(name).memory_bytes >> 30 == gibibytes


@pytest.mark.parametrize("kind", ["longcat_flash", "gemma4_text", "inkling_text", "mamba2", "mistral"])
def test_the_cache_is_as_wide_as_the_models_own_projections(kind):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    config = transformers.AutoConfig.for_model(kind)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    cached = [each for name, each in model.named_modules() if name.endswith(("k_proj", "v_proj", "kv_a_proj_with_mqa"))]
    # A published config of Mistral's may leave out all that is the default.
    found = Architecture({"text_config": {"model_type": kind}} if kind == "mistral" else config.to_diff_dict())
    assert (found.cache_bytes(1, 1), found.has_unknown_cache) == (sum(each.out_features for each in cached), False)


@pytest.mark.parametrize(
    ("config", "fits", "status"),
    [
        ({"architectures": ["InternVLChatModel"], "llm_config": TINY | {"head_dim": 1 << 20}}, False, 1),
        ({"architectures": ["Novel"], **TINY}, None, 3),
        ({"architectures": ["NovelForCausalLM"], "depth": 2}, None, 3),
        ({"architectures": ["NovelForCausalLM"], **TINY, "layer_types": ["novel", "full_attention"]}, None, 3),
        ({"architectures": ["LlamaForSequenceClassification"], **TINY}, True, 0),
    ],
)
def test_a_model_fits_only_if_its_cache_is_known(tmp_path, config, fits, status):
    (tmp_path / "config.json").write_text(json.dumps(config))
    write_headers(tmp_path / "model.safetensors", {"weight": ("F16", [8])})
    assert estimate(tmp_path, "--gpu", "L4", status=status)["fits"] is fits
