"""Loading models of text: with sentence-transformers for embeddings, and with transformers for the rest."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from repotool.authoring.hub.download import Snapshot
from repotool.authoring.hub.pretrained import (
    Pretrained,
    Request,
    StepFiles,
    import_library,
    labelling_of,
    load_pretrained,
    network_options,
)
from repotool.authoring.hub.tasks import Task
from repotool.errors import RepotoolError
from repotool.tensors.wire import Array

_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_LONGEST_TRIED = 1024  # Tokens. Trying a model that takes 32,000 would take minutes.
_USUAL_LENGTH = 512
_TEXTS = (
    "How far is Lisbon from the sea?",
    "No.",
    " Zoë paid €4.50 in Kraków,\nthen flew to 東京 with the UN's envoy!  ",
    "A warm, funny film, which takes its time, trusts its actors, and ends exactly where it should. " * 2,
)


def load_embedder(snapshot: Snapshot) -> Pretrained:
    model = import_library("sentence_transformers").SentenceTransformer(
        str(snapshot.folder), device="cpu", trust_remote_code=False, model_kwargs=network_options()
    )
    prompt = model.prompts.get(model.default_prompt_name) or ""
    length = min(model.max_seq_length or _USUAL_LENGTH, _longest(model.tokenizer, model[0].auto_model))

    def answer(request: Request) -> Array:
        return np.asarray(model.encode([request["text"].item().decode()], show_progress_bar=False))

    return Pretrained(
        "sentence-transformers",
        model.eval(),
        lambda inputs: model(inputs)["sentence_embedding"][:, : model.truncate_dim],
        _inputs(model.tokenizer, model[0].auto_model),
        _tokenizing(snapshot, model.tokenizer, model[0].auto_model, length, prompt),
        None,
        _trials(length, [False]),
        answer,
    )


def load_text_classifier(snapshot: Snapshot, task: Task) -> Pretrained:
    by_token = task is Task.TOKEN_CLASSIFICATION
    network = load_pretrained(f"AutoModelFor{'Token' if by_token else 'Sequence'}Classification", snapshot)
    tokenizer = import_library("transformers").AutoTokenizer.from_pretrained(snapshot.folder, trust_remote_code=False)
    inputs, length = _inputs(tokenizer, network), _longest(tokenizer, network)
    if getattr(network.config, "pad_token_id", None) is None:  # A decoder finds a text's end by it.
        network.config.pad_token_id = _pad_id(tokenizer, network)
    network.config.use_cache = False

    def answer(request: Request) -> Array:
        texts = ([array.item().decode()] for array in request.values())
        encoded = tokenizer(*texts, truncation=True, max_length=length, return_tensors="pt")
        return np.asarray(network(**{name: encoded[name] for name in inputs if name in encoded}).logits.detach())

    def forward(tensors: dict[str, Any]) -> Any:
        if not hasattr(network, "classification_head"):
            return network(**tensors).logits
        # An encoder-decoder reads its last end token, and fails a batch whose rows have unequal numbers of them.
        states, last = network.base_model(**tensors)[0], tensors["attention_mask"].sum(1) - 1
        return network.classification_head(states[import_library("torch").arange(states.shape[0]), last])

    return Pretrained(
        "transformers",
        network,
        forward,
        inputs,
        _tokenizing(snapshot, tokenizer, network, length, ""),
        labelling_of(network.config),
        _trials(length, [False] if by_token else [True] if task is Task.RERANK else [False, True]),
        answer,
    )


def _inputs(tokenizer: Any, network: Any) -> list[str]:
    given = {"attention_mask", *tokenizer.model_input_names}
    return [name for name in _TOKEN_INPUTS if name in given and name in inspect.signature(network.forward).parameters]


def _longest(tokenizer: Any, network: Any) -> int:
    """A tokenizer that was saved without a limit reports a huge one. RoBERTa's positions begin after its pad's id."""
    positions = getattr(network.config, "max_position_embeddings", None) or -1
    tables = (module for name, module in network.named_modules() if name.endswith("position_embeddings"))
    reserved = getattr(next(tables, None), "padding_idx", None)
    limits = tokenizer.model_max_length, positions - (0 if reserved is None else reserved + 1)
    return int(min((limit for limit in limits if 0 < limit < 1e9), default=_USUAL_LENGTH))


def _pad_id(tokenizer: Any, network: Any) -> int:
    choices = getattr(network.config, "pad_token_id", None), tokenizer.pad_token_id, tokenizer.eos_token_id, 0
    return int(next(each for each in choices if each is not None))


def _tokenizing(snapshot: Snapshot, tokenizer: Any, network: Any, length: int, prompt: str) -> StepFiles:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise RepotoolError(
            f"{snapshot.source} has a {type(tokenizer).__name__}, which the `tokenizers` library can't run.",
            "Export the model to ONNX, and write its step with `repotool init --scaffold python`.",
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # The library makes an empty one, and says nothing.
        raise RepotoolError(f"{snapshot.source} has no tokenizer's files.", "Save its tokenizer there too.")
    parameters = {"max_length": str(length), "pad_id": str(_pad_id(tokenizer, network))}
    parameters |= {"prompt": prompt} if prompt else {}
    parameters |= {"truncation_side": "left"} if tokenizer.truncation_side == "left" else {}
    return StepFiles(
        "text", parameters, {"tokenizer.json": tokenizer.backend_tokenizer.to_str()}, ["tokenizers>=0.20,<1"]
    )


def _trials(length: int, pairings: Sequence[bool]) -> list[Request]:
    """The last text is longer than the model takes, where it is not too slow to try."""
    texts = [
        np.array([[text.encode()]], object) for text in (*_TEXTS, "so it goes on " * (min(length, _LONGEST_TRIED) // 3))
    ]
    return [
        {"text": text, "text_pair": texts[index - 2]} if pairings[index % len(pairings)] else {"text": text}
        for index, text in enumerate(texts)
    ]
