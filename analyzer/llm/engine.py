"""The model whose engine is tuned, and a copy of it whose limits can be changed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from analyzer.llm.limits import EngineLimits
from analyzer.targets.links import link_entry
from repotool.backends import tensorrtllm, vllm
from repotool.llm.engine_file import EngineFile, read_engine_file
from repotool.llm.vllm_arguments import parse_length
from repotool.repository import Model

_KEYS = {
    vllm.ENGINE_FILE: ("max_num_seqs", "max_num_batched_tokens"),
    tensorrtllm.ENGINE_FILE: ("max_batch_size", "max_num_tokens"),
}


@dataclass(frozen=True)
class TunableEngine:
    model: Model
    file: EngineFile

    @property
    def own(self) -> EngineLimits:
        return EngineLimits(*map(self.file.count, _KEYS[self.file.path.name]))

    @property
    def fewest_batched_tokens(self) -> int:
        """Without chunked prefill, a step must have room for the longest prompt that clients may send."""
        values, is_vllm = self.file.values, self.file.path.name == vllm.ENGINE_FILE
        if values.get("enable_chunked_prefill", is_vllm) is not False:
            return 1
        return (
            parse_length(values.get("max_model_len" if is_vllm else "max_seq_len"))
            or self.own.max_batched_tokens
            or 8192
        )

    def text(self, limits: EngineLimits) -> str:
        counts = zip(_KEYS[self.file.path.name], (limits.max_sequences, limits.max_batched_tokens), strict=True)
        return self.file.with_counts({key: count for key, count in counts if count})

    def copy_to(self, scratch: Path) -> tuple[Model, Path]:
        """The model as links under `scratch`, and its engine file there, which is a real copy."""
        folder, version = scratch / self.model.name, self.file.path.parent
        copy = folder / version.name / self.file.path.name
        copy.parent.mkdir(parents=True)
        for entry in (*self.model.folder.iterdir(), *version.iterdir()):
            if entry not in (version, self.file.path):
                link_entry(entry, folder / entry.relative_to(self.model.folder))
        copy.write_bytes(self.file.text.encode())
        return replace(self.model, folder=folder), copy


def find_engine(models: Sequence[Model]) -> TunableEngine | None:
    """None for a built TensorRT-LLM engine, whose limits are built in, and for a model of the user's own making."""
    for model in (model for model in models if model.versions):
        folder = model.versions[-1].folder
        if model.spec.engine is vllm.ENGINE:
            return TunableEngine(model, read_engine_file(folder / vllm.ENGINE_FILE))
        if tensorrtllm.uses_llm_api(model.config, folder):
            return TunableEngine(model, read_engine_file(folder / tensorrtllm.ENGINE_FILE))
    return None
