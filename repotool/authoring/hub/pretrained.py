"""A checkpoint as its own library loads it: the network to export, and the answers that the pipeline must give."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from repotool.authoring.hub.download import Snapshot
from repotool.authoring.hub.tasks import architecture_of
from repotool.errors import RepotoolError
from repotool.extras import require
from repotool.llm.checkpoint import CONFIG, read_json
from repotool.tensors.wire import Array

Request = Mapping[str, Array]  # As a client sends it.


@dataclass(frozen=True)
class StepFiles:
    """A Python step."""

    module: str  # Under `steps/`.
    parameters: Mapping[str, str]
    files: Mapping[str, str]
    requirements: Sequence[str] = ()


@dataclass(frozen=True)
class Pretrained:
    library: str
    network: Any  # A torch module.
    forward: Callable[[dict[str, Any]], Any]  # From the network's inputs to its one output.
    inputs: Sequence[str]
    preprocess: StepFiles
    postprocess: StepFiles | None
    trials: Sequence[Request]  # Of one row each.
    answer: Callable[[Request], Array]  # The library's, with its own preprocessing.


def import_library(name: str) -> Any:
    # Beside any PyTorch but its own, torchvision fails in this module, over operators that only detectors use.
    sys.modules.setdefault("torchvision._meta_registrations", ModuleType("_meta_registrations"))
    return require(name, "samples", "A pipeline from a Hugging Face model")


def require_no_code(snapshot: Snapshot) -> None:
    """A class of the library's may stand in for one of the checkpoint's own, and then give other answers."""
    config = read_json(snapshot.folder / CONFIG)
    if config.get("auto_map") and not hasattr(import_library("transformers"), architecture_of(config)):
        raise RepotoolError(
            f"{snapshot.source} needs code of its own, and repotool runs none from a checkpoint.",
            "If you trust it, export it to ONNX, and give that file to `repotool init`, with --ragged for text.",
        )


def load_pretrained(kind: str, snapshot: Snapshot) -> Any:
    """`kind` is one of the library's Auto classes."""
    network, report = getattr(import_library("transformers"), kind).from_pretrained(
        snapshot.folder, trust_remote_code=False, output_loading_info=True, **network_options()
    )
    if missing := sorted(name for name in report["missing_keys"] if not name.endswith("num_batches_tracked")):
        raise RepotoolError(
            f"{snapshot.source} lacks the weights of {missing[0]}, so its answers would be random.",
            "Give the checkpoint that was saved after training.",
        )
    return network.eval()


def network_options() -> dict[str, Any]:
    """Eager attention exports as the plain products that runtimes and quantizers know."""
    return {"dtype": import_library("torch").float32, "attn_implementation": "eager"}


def labelling(labels: Sequence[str], problem: str | None = None) -> StepFiles:
    """The scores are those of the `pipeline` of transformers."""
    is_independent = len(labels) == 1 or problem == "multi_label_classification"
    activation = "none" if problem == "regression" else "sigmoid" if is_independent else "softmax"
    listed = json.dumps(list(labels), ensure_ascii=False, indent=0) + "\n"
    return StepFiles("labels", {"activation": activation}, {"labels.json": listed})


def labelling_of(config: Any) -> StepFiles:
    labels = [str(config.id2label.get(index, index)) for index in range(config.num_labels)]
    return labelling(labels, getattr(config, "problem_type", None))
