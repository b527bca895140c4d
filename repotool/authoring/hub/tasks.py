"""What a checkpoint is for, told from its small files, so that a refusal comes before any long download."""

import re
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any

from repotool.errors import RepotoolError
from repotool.llm.checkpoint import CONFIG, read_json


class Task(StrEnum):
    EMBEDDING = "embedding"
    RERANK = "rerank"
    TEXT_CLASSIFICATION = "text-classification"
    TOKEN_CLASSIFICATION = "token-classification"
    IMAGE_CLASSIFICATION = "image-classification"


_BY_HEAD = {
    "ForSequenceClassification": Task.TEXT_CLASSIFICATION,
    "ForTokenClassification": Task.TOKEN_CLASSIFICATION,
    "ForImageClassification": Task.IMAGE_CLASSIFICATION,
}
_GENERATES = re.compile(r"ForCausalLM|LMHeadModel")
_EXPORT_YOURSELF = "Export it to ONNX, with Optimum or torch.onnx.export, and give that file to `repotool init`."


def is_of_timm(config: Mapping[str, Any]) -> bool:
    return "pretrained_cfg" in config


def architecture_of(config: Mapping[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def find_task(folder: Path, source: str, asked: Task | None) -> Task:
    config = read_json(folder / CONFIG)
    architecture, own = architecture_of(config), _own_task(folder, config)
    interchangeable = {Task.RERANK, Task.TEXT_CLASSIFICATION}
    if own and asked and asked is not own and not {own, asked} <= interchangeable:
        raise RepotoolError(f"{source} is a model for {own}, and not for {asked}.", "Leave --task out.")
    is_text_encoder = "vocab_size" in config and not config.get("is_encoder_decoder")
    if own or (asked is Task.EMBEDDING and is_text_encoder):
        return asked or own or Task.EMBEDDING
    if _GENERATES.search(architecture):
        raise RepotoolError(f"{source} is a language model.", "Add --backend vllm, or --backend tensorrtllm.")
    help = _EXPORT_YOURSELF
    if is_text_encoder and architecture.endswith(("Model", "ForMaskedLM", "ForPreTraining")):
        help = f"For the mean of its tokens' states, add --task embedding. Otherwise: e{help[1:]}"
    kind = architecture or ("timm model without a classifier" if is_of_timm(config) else "model of an unknown kind")
    raise RepotoolError(f"{source} is a {kind}, and pipelines are written only for {', '.join(Task)}.", help)


def _own_task(folder: Path, config: Mapping[str, Any]) -> Task | None:
    if is_of_timm(config):
        return Task.IMAGE_CLASSIFICATION if config.get("num_classes", 1) else None
    task = next((task for head, task in _BY_HEAD.items() if head in architecture_of(config)), None)
    has_one_score = len(config.get("id2label") or ()) == 1 or config.get("num_labels") == 1
    if task is Task.TEXT_CLASSIFICATION and has_one_score and config.get("problem_type") != "regression":
        return Task.RERANK
    if task or not (folder / "modules.json").is_file():
        return task
    settings = folder / "config_sentence_transformers.json"
    kind = read_json(settings).get("model_type") if settings.is_file() else None
    return Task.EMBEDDING if kind in (None, "SentenceTransformer") else None
