"""From whatever the user names, a checkpoint, a file or a repository's model, to its estimate."""

import re
from dataclasses import replace
from pathlib import Path

from repotool.backends import tensorrtllm, vllm
from repotool.config.schema import parameter
from repotool.errors import RepotoolError
from repotool.formats.reading import read_declared_signature
from repotool.formats.signature import Signature
from repotool.llm import vllm_arguments
from repotool.llm.architecture import Architecture
from repotool.llm.built_engine import is_engine_folder, read_engine
from repotool.llm.checkpoint import CONFIG, Checkpoint, open_checkpoint, read_header
from repotool.llm.engine_file import EngineFile, read_engine_file
from repotool.llm.estimate import Estimate, Serving
from repotool.llm.weights import Weights, count_tensors, count_weights, stored_quantization
from repotool.precision import Precision, precision_named
from repotool.repository.model import Model

_COUNT = re.compile(r"(\d{1,4}(?:\.\d{1,6})?)([mbt])", re.IGNORECASE)
_SCALES = {"m": 10**6, "b": 10**9, "t": 10**12}


def estimate_source(source: str, serving: Serving) -> Estimate:
    """`source` is a Hugging Face name or folder, an engine's folder, a model file, or a count such as 7B."""
    path = Path(source).expanduser()
    if not path.exists() and (count := _COUNT.fullmatch(source)):
        parameters = round(float(count[1]) * _SCALES[count[2].lower()])
        weights = Weights(parameters, 2 * parameters, Precision.FP16, method="from the count that was given")
        return Estimate(source, weights, serving=serving)
    if path.is_dir() and is_engine_folder(path):
        return _of_engine(source, path, serving)
    if path.is_file() and path.name != CONFIG:
        return Estimate(source, _file_weights(path), serving=serving)
    checkpoint = open_checkpoint(str(path.parent) if path.is_file() else source)
    return Estimate(source, count_weights(checkpoint), checkpoint.architecture, serving)


def estimate_model(model: Model, serving: Serving) -> Estimate | None:
    """As its own settings have it, but for what `serving` gives. None for a model without weights that can be read."""
    if not model.versions:
        return None
    version = model.versions[-1]
    if model.spec.engine is vllm.ENGINE:
        file = read_engine_file(version.folder / vllm.ENGINE_FILE)
        return _of_checkpoint(model.name, file, serving.over(vllm_serving(file)), file.values.get("quantization"))
    if tensorrtllm.uses_llm_api(model.config, version.folder):
        file = read_engine_file(version.folder / tensorrtllm.ENGINE_FILE)
        return _of_checkpoint(model.name, file, serving.over(_llm_api_serving(file)), None)
    if tensorrtllm.runs_engine(model.config):
        return _of_engine(model.name, Path(parameter(model.config, "gpt_model_path") or ""), serving)
    if version.signature and not model.spec.runs_script:
        return Estimate(model.name, _signature_weights(version.signature), serving=Serving(serving.precision))
    return None


def vllm_serving(file: EngineFile) -> Serving:
    share = file.values.get("gpu_memory_utilization")
    share = share if isinstance(share, int | float) and 0 < share <= 1 else vllm_arguments.DEFAULT_MEMORY_SHARE
    length = vllm_arguments.parse_length(file.values.get("max_model_len"))
    return _serving(file, file.values.get("kv_cache_dtype"), length, share)


def _llm_api_serving(file: EngineFile) -> Serving:
    cache = file.values.get("kv_cache_config")
    return _serving(file, cache.get("dtype") if isinstance(cache, dict) else None, file.count("max_seq_len"), None)


def _serving(file: EngineFile, cache_type: object, length: int | None, share: float | None) -> Serving:
    """With the arguments that both engines name alike."""
    parallel = file.count("tensor_parallel_size"), file.count("pipeline_parallel_size")
    return Serving(precision_named(file.values.get("dtype")), precision_named(cache_type), length, *parallel, share)


def _of_checkpoint(name: str, file: EngineFile, serving: Serving, quantization: object) -> Estimate:
    location, revision = file.values.get("model"), file.values.get("revision")
    if not isinstance(location, str):
        raise RepotoolError(f"{file.path} names no model.", "Give `model` a Hugging Face name or a folder.")
    checkpoint = open_checkpoint(location, revision if isinstance(revision, str) else None)
    weights = count_weights(checkpoint)
    precision = serving.precision
    if precision is None or precision.torch_name:  # There `dtype` is only the type of the arithmetic.
        halved = Precision.FP16 if weights.precision is Precision.FP32 else None  # As engines do on a GPU.
        precision = None if stored_quantization(checkpoint) else precision_named(quantization) or precision or halved
    length = serving.length or checkpoint.architecture.max_length
    return Estimate(name, weights, checkpoint.architecture, replace(serving, precision=precision, length=length))


def _of_engine(name: str, folder: Path, serving: Serving) -> Estimate:
    engine = read_engine(folder)
    size = sum(file.stat().st_size for file in engine.files)
    weights = Weights(None, size, engine.precision, method="the engine files' size")
    config = {**engine.model, "head_dim": engine.model.get("head_size")}
    length, stages = serving.length or engine.max_length, engine.gpus // engine.tensor_parallel
    built = Serving(None, engine.cache_precision, length, engine.tensor_parallel, stages, serving.memory_share)
    return Estimate(name, weights, Architecture(config), built)


def _file_weights(path: Path) -> Weights:
    if path.suffix == ".safetensors":
        return count_tensors(read_header(path), Checkpoint(str(path.resolve().parent), {"tie_word_embeddings": False}))
    return _signature_weights(read_declared_signature(path))


def _signature_weights(signature: Signature) -> Weights:
    if signature.weight_bytes is None:
        return Weights(None, signature.path.stat().st_size, None, method="the file's size; it doesn't list its tensors")
    method = f"from the {signature.format.label} file's tensors, its constants among them"
    return Weights(signature.parameter_count, signature.weight_bytes, None, method=method)
