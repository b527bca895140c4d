"""The folder of a TensorRT-LLM engine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repotool.errors import RepotoolError
from repotool.llm.checkpoint import CONFIG, read_json
from repotool.units import counted


@dataclass(frozen=True)
class BuiltEngine:
    """What `trtllm-build` wrote into an engine folder's config.json."""

    folder: Path
    model: dict[str, Any]
    build: dict[str, Any]

    @property
    def max_batch_size(self) -> int | None:
        return _count(self.build.get("max_batch_size"))

    @property
    def max_length(self) -> int | None:
        return _count(self.build.get("max_seq_len"))

    @property
    def gpus(self) -> int:
        return _count(_table(self.model, "mapping").get("world_size")) or 1

    @property
    def tensor_parallel(self) -> int:
        return min(_count(_table(self.model, "mapping").get("tp_size")) or self.gpus, self.gpus)

    @property
    def quantization(self) -> tuple[str | None, str | None]:
        """Of the weights and of the KV cache, such as `FP8` or `W8A16`."""
        table = _table(self.model, "quantization")
        return table.get("quant_algo"), table.get("kv_cache_quant_algo")

    @property
    def files(self) -> list[Path]:
        return [self.folder / f"rank{rank}.engine" for rank in range(min(self.gpus, 1024))]

    @property
    def batches_in_flight(self) -> bool:
        plugins = _table(self.build, "plugin_config")
        return False not in (plugins.get("paged_kv_cache"), plugins.get("remove_input_padding"))

    @property
    def chunks_context(self) -> bool:
        """Chunked prefill and the reuse of cache blocks both need this."""
        return _table(self.build, "plugin_config").get("use_paged_context_fmha") is True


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
    engine = BuiltEngine(folder.resolve(), _table(config, "pretrained_config"), _table(config, "build_config"))
    if absent := [file.name for file in engine.files if not file.is_file()]:
        raise RepotoolError(
            f"{folder} lacks {absent[0]}: the engine was built for {counted(engine.gpus, 'GPU')}.", help
        )
    return engine


def _table(content: dict[str, Any], key: str) -> dict[str, Any]:
    value = content.get(key)
    return value if isinstance(value, dict) else {}


def _count(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None
