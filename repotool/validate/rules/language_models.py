"""The rules that the vLLM and TensorRT-LLM backends have in common."""

from collections.abc import Iterator
from pathlib import Path

from repotool.config import FieldPath
from repotool.config.schema import enum_name, parameter
from repotool.errors import RepotoolError
from repotool.llm.checkpoint import CONFIG, is_hub_name, open_checkpoint
from repotool.llm.engine_file import EngineFile, EngineFileError, read_engine_file
from repotool.repository.diagnostics import Place
from repotool.repository.folders import exists
from repotool.repository.model import Model
from repotool.validate.rule import ERROR, HINT, WARNING, Diagnostics, Rule

INVALID_ENGINE_FILE = Rule(
    "invalid-engine-file",
    ERROR,
    "model.json, multi_lora.json or model.yaml doesn't parse, or lacks what the backend reads from it.",
    "Fix the file. `repotool init NAME --backend vllm` writes one.",
)
UNKNOWN_ENGINE_ARGUMENT = Rule(
    "unknown-engine-argument",
    ERROR,
    "model.json or model.yaml has an argument that the engine doesn't take, and so refuses to start with.",
    "Correct the name, or remove it.",
)
INVALID_ENGINE_ARGUMENT = Rule(
    "invalid-engine-argument",
    ERROR,
    "An engine argument has a value that the engine refuses, alone, beside another, or for this model.",
    "Give it a value that the message allows.",
)
DOUBTFUL_ENGINE_ARGUMENT = Rule(
    "doubtful-engine-argument",
    WARNING,
    "An engine argument or parameter works only in some releases, or doesn't do what it seems to.",
    "Do as the message says.",
)
ENGINE_CONFLICT = Rule(
    "engine-conflict",
    ERROR,
    "The config's `max_batch_size`, decoupled mode, instance kind or GPUs contradict what the engine needs.",
    "The engine batches and chooses its GPUs by itself: leave those to it.",
    fixable=True,
)
ENGINE_MISUSED = Rule(
    "engine-misused",
    WARNING,
    "The config loads a TensorRT-LLM engine once for every GPU, or gives it requests without a batch axis.",
    "Write `kind: KIND_CPU` and a positive `max_batch_size`.",
)
CONTINUOUS_BATCHING_OFF = Rule(
    "continuous-batching-off",
    WARNING,
    "The engine runs one request, or one fixed batch, to its end before it starts the next.",
    "Let it run several sequences, in flight.",
)
NO_STREAMING = Rule(
    "no-streaming",
    HINT,
    "A TensorRT-LLM model is not decoupled, so it refuses to stream, and its first token comes with its last.",
    "Turn on decoupled mode.",
)
PATH_NOT_HERE = Rule(
    "path-not-here",
    WARNING,
    "The path of a checkpoint, engine, tokenizer or adapter leads nowhere on this machine, or is relative: the server "
    "takes that from its working directory, and not from the model's folder.",
    "Give an absolute path. If it exists only where the server runs, turn this rule off.",
)
WRONG_FOLDER = Rule(
    "wrong-folder",
    ERROR,
    "A path is unset, or leads to a folder that is not the checkpoint, engine or tokenizer that the backend expects.",
    "Give the right folder.",
)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "vocab.txt")
Where = FieldPath | Place


def read_arguments(model: Model, path: Path) -> tuple[EngineFile | None, Diagnostics]:
    try:
        return read_engine_file(path), iter(())
    except EngineFileError as error:
        fault = INVALID_ENGINE_FILE.at(model, error.place, f"{path.name}: {error.fault}", error.help)
        return None, iter([fault])


def check_path(model: Model, where: Where, text: str, what: str, may_be_name: bool = True) -> Diagnostics:
    """Nothing is found for an absolute path that exists, or for a name on the Hub, which is not asked."""
    beside = (folder / text for folder in (model.folder, *(version.folder for version in model.versions)))
    if text.startswith("/") or "://" in text:
        if "://" not in text and not exists(Path(text)):
            yield PATH_NOT_HERE.at(model, where, f"The {what} {text} does not exist here.")
    elif meant := next(filter(exists, beside), None):
        message = f"The {what} '{text}' is relative to the server's working directory, and not to the model's folder."
        yield PATH_NOT_HERE.at(model, where, message, f"Write {meant.resolve()}.")
    elif not (may_be_name and is_hub_name(text)):
        yield PATH_NOT_HERE.at(model, where, f"The {what} '{text}' depends on the server's working directory.")


def local_folder(text: object) -> Path | None:
    return Path(text) if isinstance(text, str) and text.startswith("/") and exists(Path(text)) else None


def check_checkpoint(model: Model, file: EngineFile, length_key: str) -> Diagnostics:
    """`model` and `tokenizer`, and for a folder here, what its config allows."""
    location, place = file.values.get("model"), file.place("model")
    if not (isinstance(location, str) and location):
        yield INVALID_ENGINE_FILE.at(
            model, place, f"{file.path.name} names no model.", "Give `model` a name or a folder."
        )
        return
    yield from check_path(model, place, location, "checkpoint")
    if isinstance(tokenizer := file.values.get("tokenizer"), str) and tokenizer:
        yield from check_tokenizer(model, file.place("tokenizer"), tokenizer)
    folder = local_folder(location)
    # A GGUF file, Mistral's own format and a config from elsewhere need no config.json.
    if not (folder and folder.is_dir()) or exists(folder / "params.json") or "hf_config_path" in file.values:
        return
    try:
        architecture = open_checkpoint(location).architecture
    except (RepotoolError, OSError) as error:
        yield WRONG_FOLDER.at(
            model, place, getattr(error, "cause", str(error)), f"Give the folder that holds {CONFIG}."
        )
        return
    shares, length = file.count("tensor_parallel_size") or 1, file.count(length_key) or 0
    if architecture.heads and architecture.heads % shares:
        message = f"The model's {architecture.heads} attention heads can't be shared evenly among {shares} GPUs."
        yield INVALID_ENGINE_ARGUMENT.at(model, file.place("tensor_parallel_size"), message, "Give a divisor of them.")
    if length > (longest := architecture.longest_context or length) and "hf_overrides" not in file.values:
        message = f"{length_key} is {length}, and the model was made for {longest} tokens."
        yield DOUBTFUL_ENGINE_ARGUMENT.at(model, file.place(length_key), message, f"Write at most {longest}.")


def check_tokenizer(model: Model, where: Where, text: str) -> Diagnostics:
    yield from check_path(model, where, text, "tokenizer")
    folder = local_folder(text)
    if folder and folder.is_dir() and not any(exists(folder / name) for name in (*_TOKENIZER_FILES, "tekken.json")):
        yield WRONG_FOLDER.at(model, where, f"{text} holds no tokenizer.", "Give the Hugging Face folder of the model.")


def is_set(text: str | None) -> bool:
    return bool(text) and not str(text).startswith("${")


def check_tokenizer_parameter(model: Model) -> Diagnostics:
    """Of the Python steps around an engine."""
    text, where = parameter(model.config, "tokenizer_dir"), ("parameters", "tokenizer_dir", "value")
    if text and is_set(text):
        yield from check_tokenizer(model, where, text)
    elif text:
        yield WRONG_FOLDER.at(model, where, "tokenizer_dir is unset.", "Run `repotool init REPO --tokenizer DIR`.")


def gpu_groups(model: Model) -> Iterator[FieldPath]:
    """Each instance group that is KIND_GPU on a machine with GPUs, as is one without a kind, or none at all."""
    if not model.config.instance_group:
        yield ("instance_group",)
    for index, group in enumerate(model.config.instance_group):
        if enum_name(group, "kind") in ("KIND_GPU", "KIND_AUTO"):
            yield ("instance_group", index, "kind")
