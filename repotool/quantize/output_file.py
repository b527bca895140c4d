"""The file that `quantize` writes. It carries its own record, so a second run knows it for its own."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repotool import __version__
from repotool.errors import RepotoolError
from repotool.files import file_sha256, has_content, refuse_input
from repotool.graphs.files import data_path, needs_data_file, save_graph
from repotool.graphs.graph import Graph
from repotool.quantize.options import QuantizeOptions
from repotool.quantize.source import Source, model_files

_RECORD_KEY = "repotool.quantization"
_ORIGIN_KEY = "repotool.origin"
_TAIL_BYTES = 1 << 16


@dataclass(frozen=True)
class OutputFile:
    path: Path
    origin: str  # A hash of the source, the data and the options.
    may_replace_data: bool

    @classmethod
    def claim(cls, path: Path, source: Source, options: QuantizeOptions, force: bool) -> "OutputFile":
        """Refuse, before the long work, a path that can't or shouldn't be written."""
        sources = model_files(source.signature)
        read = [*sources, *filter(None, [options.calibration])]
        for target in (path, data_path(path)):
            refuse_input(target, read, "Give another -o.")
        if path.is_dir() or any(parent.is_file() for parent in path.parents):
            raise RepotoolError(f"{path} can't be a file: it is a folder, or lies in a file.", "Give another -o.")
        facts = [__version__, options.to_json(), *map(file_sha256, sources)]
        origin = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
        if has_content(path) and not force and origin.encode() not in _tail(path):
            raise RepotoolError(
                f"{path} already exists, and was not made from this model, data and options.",
                "Give another -o, or --force to replace it.",
            )
        return cls(path, origin, may_replace_data=force or has_content(path))

    def write(self, graph: Graph, result: dict[str, Any]) -> None:
        graph = graph.copy()
        kept = {entry.key: entry.value for entry in graph.model.metadata_props}
        del graph.model.metadata_props[:]
        for key, value in (kept | {_RECORD_KEY: json.dumps(result), _ORIGIN_KEY: self.origin}).items():
            graph.model.metadata_props.add(key=key, value=value)
        if needs_data_file(graph) and data_path(self.path).exists() and not self.may_replace_data:
            raise RepotoolError(
                f"{data_path(self.path)} already exists, and the weights would go there.",
                "Give another -o, or --force to replace it.",
            )
        save_graph(graph, self.path)


def _tail(path: Path) -> bytes:
    """protobuf writes the metadata after the graph."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read()
