"""`init` for language models. Whatever it writes must pass `validate --strict`."""

import json

import pytest
import yaml

from repotool.config import parse_config
from repotool.validate import load_model
from tests.support.cli import run_repotool
from tests.support.language_models import write_checkout_stand_in, write_config_only, write_engine_folder
from tests.support.repositories import faults, write_tree
from tests.support.server import running_server
from tests.validate.llm_cases import ENGINE_TENSORS, parameters

TEMPLATE = (
    '# ${engine_dir} stays as it is here.\nbackend: "${triton_backend}"\nmax_batch_size: ${triton_max_batch_size}\n'
    "model_transaction_policy { decoupled: ${decoupled_mode} }\ninstance_group { kind: KIND_CPU }\n"
    + ENGINE_TENSORS
    + parameters(
        gpt_model_type="${batching_strategy}", gpt_model_path="${engine_dir}", tokenizer_dir="${tokenizer_dir}"
    )
    + parameters(
        **{key: f"${{{key}}}" for key in ("max_beam_width", "guided_decoding_backend", "xgrammar_tokenizer_info_path")}
    )
)
ENGINE_STAND_IN = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            names = "input_ids", "request_output_len"
            ids, most = (pb_utils.get_input_tensor_by_name(request, name).as_numpy() for name in names)
            sender = request.get_response_sender()
            for token in ids[0, : most.item()]:
                outputs = {"output_ids": [[[token]]], "sequence_length": [[1]]}
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor(n, np.int32(v)) for n, v in outputs.items()]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


def init(*arguments, status=0):
    process = run_repotool("init", *arguments)
    assert process.returncode == status, process.stderr
    return process.stdout + process.stderr


def test_vllm(tmp_path):
    weights = write_config_only(tmp_path / "My Model", max_position_embeddings=131_072)
    flags = ["--precision=fp8", "--kv-precision=int8", "--tensor-parallel=2", "--max-batch-size=32"]
    said = init(weights, "--backend=vllm", "--repo", tmp_path / "r", *flags, "--set", "enforce_eager=True")
    assert json.loads((tmp_path / "r/My_Model/1/model.json").read_text()) == {
        "model": str(weights),
        "quantization": "fp8",
        "kv_cache_dtype": "int8_per_token_head",
        "max_model_len": 8192,
        "max_num_seqs": 32,
        "tensor_parallel_size": 2,
        "gpu_memory_utilization": 0.9,
        "enforce_eager": True,
    }
    assert "up to 131072" in said
    assert faults(tmp_path / "r") == []


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        ({}, ["--backend=vllm", "--precision=int8"], "already quantized"),
        ({}, ["--backend=vllm", "--tensor-parallel=3"], "one of: 1, 2, 4"),
        ({}, ["--backend=vllm", "--set", "max_num_seq=3"], "Did you mean 'max_num_seqs'"),
        ({"architectures": ["BertModel"]}, ["--backend=vllm"], "ONNX"),
        ({}, ["--backend=tensorrtllm"], "--checkout"),
        ({}, ["--precision=fp8"], "without --backend"),
    ],
)
def test_what_cannot_work_is_refused_and_nothing_is_written(tmp_path, config, flags, words):
    assert words in init(write_config_only(tmp_path / "w", **config), "--repo", tmp_path / "r", *flags, status=2)
    assert not (tmp_path / "r").exists()


def test_the_llm_api_layout_takes_nvidias_files_from_the_checkout(tmp_path):
    weights, checkout = write_config_only(tmp_path / "chat"), write_checkout_stand_in(tmp_path / "checkout")
    init(weights, "--backend=tensorrtllm", "--checkout", checkout, "--repo", tmp_path / "r", "--kv-precision=fp8")
    version = tmp_path / "r/chat/1"
    assert sorted(file.name for file in version.iterdir()) == ["helpers.py", "model.py", "model.yaml"]
    assert yaml.safe_load((version / "model.yaml").read_text())["kv_cache_config"]["dtype"] == "fp8"
    assert load_model(version.parent).config.model_transaction_policy.decoupled
    assert faults(tmp_path / "r") == []
    assert "the package tensorrt_llm" in run_repotool("serve", tmp_path / "r").stderr


@pytest.mark.integration
def test_an_engine_gets_an_ensemble_that_turns_text_to_tokens_and_back(tmp_path, tiny):
    engine, repository = write_engine_folder(tmp_path / "chat", quantization={"quant_algo": "FP8"}), tmp_path / "r"
    flags = [engine, "--backend=tensorrtllm", "--tokenizer", tiny, "--repo", repository]
    assert "built with fp8" in init(*flags, "--precision=int8", status=2)
    init(*flags, "--precision=fp8")
    assert faults(repository) == []
    assert "tensorrtllm backend" in run_repotool("serve", repository / "chat_engine").stderr
    # No engine can run here, so a stand-in with its tensors streams the prompt back.
    config = repository / "chat_engine/config.pbtxt"
    config.write_text(config.read_text().replace('"tensorrtllm"', '"python"').replace("gpt_model_type", "unused"))
    (repository / "chat_engine/1/model.py").write_text(ENGINE_STAND_IN)
    with running_server(repository) as server:
        request = {"text_input": "the old man can say", "max_tokens": 3, "stream": True}
        _, body = server.call("/v2/models/chat/generate_stream", request)
    assert [json.loads(line[5:])["text_output"] for line in body.splitlines() if line] == ["the", " old", " man"]


def test_templates_are_filled_and_what_is_unset_is_listed(tmp_path):
    repository = write_tree(tmp_path / "r", {"m/config.pbtxt": TEMPLATE, "m/1/.gitkeep": ""})
    said = init(repository)
    assert all(f"${{{name}}}. Give" in said for name in ("engine_dir", "tokenizer_dir", "triton_max_batch_size"))
    assert "Did you mean 'max_beam_width'" in init(repository, "--set", "max_beam=2", status=2)
    engine = write_engine_folder(tmp_path / 'an "odd" name')
    said = init(repository, "--engine", engine, "--tokenizer", "org/name", "--set", "max_beam_width=2")
    assert "Still unset" not in said
    assert "defaults apply: guided_decoding_backend" in said
    text = (repository / "m/config.pbtxt").read_text()
    config = parse_config(text)
    assert (config.max_batch_size, config.parameters["gpt_model_path"].string_value) == (8, str(engine))
    assert text.startswith("# ${engine_dir} stays")
    assert faults(repository) == []
