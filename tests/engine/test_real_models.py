import itertools

import numpy as np
import pytest

from repotool.tensors.compare import cosines
from tests.support.engine_models import run_onnx

pytestmark = pytest.mark.integration

SUBJECTS = ["The night train", "Her second novel", "A rusty bicycle", "This year's harvest", "Our old neighbour"]
EVENTS = ["turned up late", "surprised everyone", "was sold at auction", "got no attention at all"]
ENDINGS = [".", ", as usual.", " during the storm last winter.", ", and nobody in the village could say why."]


def test_minilm_becomes_an_accurate_fp8_engine(repotool, quantize, tmp_path):
    """With the rest in FP16, where a mask left as it is turns this model's output into NaN."""
    pytest.importorskip("tensorrt_rtx")
    hub, tokenizers = pytest.importorskip("huggingface_hub"), pytest.importorskip("tokenizers")
    model, vocabulary = (
        hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in ("onnx/model.onnx", "tokenizer.json")
    )
    tokenizer = tokenizers.Tokenizer.from_file(vocabulary)
    tokenizer.enable_padding(length=24)
    encoded = tokenizer.encode_batch(
        ["{} {}{}".format(*parts) for parts in itertools.product(SUBJECTS, EVENTS, ENDINGS)]
    )
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {name: np.array([getattr(each, field) for each in encoded]) for name, field in fields.items()}
    np.savez(tmp_path / "given.npz", **{name: array[:64] for name, array in inputs.items()})
    unseen = {name: array[64:] for name, array in inputs.items()}

    result = quantize(model, "--fp8", "--fp16", "--calibration", tmp_path / "given.npz")
    mask = unseen["attention_mask"][..., np.newaxis]
    expected, actual = ((run_onnx(path, unseen) * mask).sum(axis=1) for path in (model, result["file"]))
    assert result["quantized_weight_share"] >= 0.75
    assert cosines(expected, actual).mean() >= 0.997
    target = ["--repo", tmp_path / "models", "--runtime", "rtx", "--sm", 89]
    repotool("build-engine", result["file"], *target, "--max-shapes", "input_ids:32x256")
    repotool("validate", tmp_path / "models")
