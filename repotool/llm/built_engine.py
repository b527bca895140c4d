"""The folder of a TensorRT-LLM engine."""

from pathlib import Path
from typing import Any

from repotool.errors import RepotoolError
from repotool.llm.architecture import first_count
from repotool.llm.checkpoint import CONFIG, read_json
from repotool.precision import precision_named
from repotool.units import counted


class BuiltEngine:
    """What `trtllm-build` wrote into an engine folder's config.json."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.folder = folder
        self.model, build = _table(config, "pretrained_config"), _table(config, "build_config")
        self.max_batch_size = first_count(build, "max_batch_size")
        self.max_length = first_count(build, "max_seq_len")

        mapping = _table(self.model, "mapping")
        self.gpus = first_count(mapping, "world_size") or 1
        self.tensor_parallel = min(first_count(mapping, "tp_size") or self.gpus, self.gpus)
        self.files = [folder / f"rank{rank}.engine" for rank in range(min(self.gpus, 1024))]

        quantization, dtype = _table(self.model, "quantization"), self.model.get("dtype")
        self.precision = precision_named(quantization.get("quant_algo") or dtype)
        self.cache_precision = precision_named(quantization.get("kv_cache_quant_algo") or dtype)

        plugins = _table(build, "plugin_config")
        self.batches_in_flight = False not in (plugins.get("paged_kv_cache"), plugins.get("remove_input_padding"))
        # Chunked prefill and the reuse of cache blocks both need this.
        self.chunks_context = plugins.get("use_paged_context_fmha") is True


def is_engine_folder(folder: Path) -> bool:
    return any(folder.glob("rank*.engine")) or (
        (folder / CONFIG).is_file() and "build_config" in read_json(folder / CONFIG)
    )


def read_engine(folder: Path) -> BuiltEngine:
    help = "Give the --output_dir of trtllm-build."
    if not (folder / CONFIG).is_file():
        raise RepotoolError(f"{folder} holds no {CONFIG}, so it is no TensorRT-LLM engine.", help)
    config = read_json(folder / CONFIG)
    if "build_config" not in config:
        raise RepotoolError(
            f"{folder} is a checkpoint, and not a built engine: its {CONFIG} has no build_config.", help
        )
    engine = BuiltEngine(folder.resolve(), config)
    if absent := [file.name for file in engine.files if not file.is_file()]:
        raise RepotoolError(
            f"{folder} lacks {absent[0]}: the engine was built for {counted(engine.gpus, 'GPU')}.", help
        )
    return engine


def _table(content: dict[str, Any], key: str) -> dict[str, Any]:
    value = content.get(key)
    return value if isinstance(value, dict) else {}
