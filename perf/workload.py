"""The requests to send to a model: its inputs, from a file or made up, grouped into requests and sequences."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from perf.clients.base import Client, Json, RefusedError
from repotool.data.samples import Preprocess, read_examples, read_sequences
from repotool.data.synthetic import SampleShapeRange, resolve_shapes, synthetic_samples
from repotool.errors import RepotoolError
from repotool.spelling import did_you_mean
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE, TensorSpec
from repotool.tensors.wire import Array

Tensors = Mapping[str, Array]
# Every request is encoded before the clock starts, so only so many are kept, and sent over again.
MAX_SAMPLES = 10_000
MAX_BYTES = 256 << 20
_SYNTHETIC_REQUESTS = 256


@dataclass(frozen=True)
class ModelInterface:
    name: str
    version: str
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    batched: bool
    max_batch_size: int | None  # None where the server doesn't say.
    stateful: bool
    decoupled: bool = False
    sequence_slots: int | None = None  # How many sequences it serves at once.
    cached: bool = False


@dataclass(frozen=True)
class InputChoice:
    path: Path | None = None
    shapes: Mapping[str, SampleShapeRange] = field(default_factory=dict)
    rows: int = 1
    sequence_length: int = 20
    seed: int = 0
    more_paths: Sequence[Path] = ()  # Their samples follow those of `path`.
    zeros: bool = False  # For every synthetic number.
    text: str | None = None  # For every synthetic string.
    text_length: int | None = None

    @property
    def paths(self) -> list[Path]:
        return [self.path, *self.more_paths] if self.path else []

    def with_sources(self, sources: Sequence[str], folder: Path = Path()) -> "InputChoice":
        """`sources` are files and folders, or one of perf_analyzer's words `zero` and `random`."""
        paths = [folder / each for each in sources if each not in ("zero", "random")]
        if len(paths) < len(sources) and len(set(sources)) > 1:
            raise RepotoolError("--input-data asks for made-up inputs, and for others too.", "Keep one kind.")
        return replace(self, path=next(iter(paths), None), more_paths=paths[1:], zeros="zero" in sources)


@dataclass(frozen=True)
class Workload:
    """`sequences` holds one list of all the requests where the model keeps no state."""

    model: ModelInterface
    sequences: Sequence[Sequence[Tensors]]
    description: str
    share: float = 1.0

    @property
    def rows(self) -> list[int]:
        """Of each request."""
        return list(map(self.rows_of, itertools.chain(*self.sequences)))

    def rows_of(self, request: Tensors) -> int:
        return len(next(iter(request.values()), [0])) if self.model.batched else 1


def _where_to_look(client: Client, name: str) -> str:
    try:
        ready = {entry["name"] for entry in client.repository_index() if entry.get("state") == "READY"}
    except RefusedError:
        ready = set()
    guess = "" if name in ready else did_you_mean(name, ready)
    return f"Check the model's name and version, and that it is loaded. {guess}".strip()


def describe_model(client: Client, name: str, version: str = "") -> ModelInterface:
    try:
        metadata = client.model_metadata(name, version)
    except RefusedError as error:
        raise RepotoolError(f"The server does not serve {name!r}: {error}", _where_to_look(client, name)) from error
    try:
        config = client.model_config(name, version)
    except RefusedError:
        config = {}  # Triton's extension, which other KServe servers lack.
    decoupled = bool(config.get("model_transaction_policy", {}).get("decoupled"))
    optional = {tensor["name"] for tensor in config.get("input", []) if tensor.get("optional")}
    inputs = [_spec(tensor, tensor["name"] in optional) for tensor in metadata.get("inputs", [])]
    limit = config.get("max_batch_size", 0) if config else None
    batched = all(spec.shape[:1] == (VARIABLE,) for spec in inputs) if limit is None else limit > 0
    outputs = [_spec(tensor, False) for tensor in metadata.get("outputs", [])]
    slots = _sequence_slots(client, config)
    cached = bool(config.get("response_cache", {}).get("enable"))
    return ModelInterface(name, version, inputs, outputs, batched, limit, slots is not None, decoupled, slots, cached)


def takes_binary(client: Client, model: ModelInterface) -> bool:
    """Where a proxy hides the list of extensions, a server that gives configs is Triton or like it."""
    server = client.server_metadata()
    return "binary_tensor_data" in server.get("extensions", []) if server else model.max_batch_size is not None


def _sequence_slots(client: Client, config: Json) -> int | None:
    """None for a model that keeps no state. An ensemble keeps that of its members."""
    if "sequence_batching" not in config:
        members = {step["model_name"] for step in config.get("ensemble_scheduling", {}).get("step", [])}
        return min(filter(None, (_sequence_slots(client, client.model_config(name)) for name in members)), default=None)
    each = config["sequence_batching"].get("oldest", {}).get("max_candidate_sequences") or config.get("max_batch_size")
    groups = config.get("instance_group", [])
    return int(max(1, each or 0) * max(1, sum(group["count"] * max(1, len(group["gpus"])) for group in groups)))


def _spec(tensor: Json, optional: bool) -> TensorSpec:
    return TensorSpec(tensor["name"], DataType(tensor["datatype"]), tuple(map(int, tensor["shape"])), optional)


def build_workload(
    model: ModelInterface, choice: InputChoice, index_limits: Mapping[str, int], preprocess: Preprocess | None = None
) -> Workload:
    if model.decoupled:
        raise RepotoolError(
            f"{model.name!r} is decoupled, and only models that answer each request once can be measured."
        )
    _check_rows(model, choice.rows)
    if choice.path is None:
        shapes = resolve_shapes(model.inputs, model.batched, choice.shapes)
        made_up = synthetic_samples(model.inputs, shapes, index_limits, choice.seed)
        samples: Iterator[Tensors] = ({name: _filled(each[name], choice) for name in each} for each in made_up)
        # A sample fills all the rows of its request, since samples of varying length would seldom stack.
        requests = (_stack([sample] * choice.rows, model) for sample in itertools.islice(samples, _SYNTHETIC_REQUESTS))
        pool = [request for (request,) in _within_limits([request] for request in requests)]
        steps = choice.sequence_length if model.stateful else len(pool)
        listed = ", ".join(f"{name} [{shape}]" for name, shape in shapes.items())
        kind = "zeros" if choice.zeros else "synthetic"
        return Workload(model, [list(itertools.islice(itertools.cycle(pool), steps))], f"{kind}: {listed}")
    fixed = {name: shapes.largest for name, shapes in choice.shapes.items()}
    if model.stateful:
        read = (
            each
            for path in choice.paths
            for each in read_sequences(path, model.inputs, batched=model.batched, shapes=fixed)
        )
        sequences = _within_limits([_stack([sample], model) for sample in steps] for steps in read)
    else:
        kept = _within_limits(
            list(example.rows)
            for path in choice.paths
            for example in read_examples(path, model.inputs, batched=model.batched, shapes=fixed, preprocess=preprocess)
        )
        if choice.rows > 1:
            sequences = [list(_requests(list(itertools.chain(*kept)), choice.rows, model))]
        else:
            _check_file_rows(model, max(map(len, kept)), choice.path)
            sequences = [[_stack(rows, model) for rows in kept]]
    names = ", ".join(path.name for path in choice.paths)
    return Workload(model, sequences, f"{sum(map(len, sequences)):,} requests from {names}")


def _filled(array: Array, choice: InputChoice) -> Array:
    if array.dtype != object:
        return np.zeros_like(array) if choice.zeros else array
    if choice.text is not None:
        return np.full(array.shape, choice.text.encode(), dtype=object)
    if length := choice.text_length:
        texts = [((text + b" ") * (length // len(text) + 1))[:length] for text in array.flat]
        return np.array(texts, dtype=object).reshape(array.shape)
    return array


def _check_rows(model: ModelInterface, rows: int) -> None:
    limit = 1 if model.stateful or not model.batched else model.max_batch_size or rows
    if rows > limit:
        raise RepotoolError(
            f"--batch-size {rows} is more than {model.name!r} takes in a request.", f"Use at most {limit}."
        )


def _check_file_rows(model: ModelInterface, rows: int, path: Path) -> None:
    if model.max_batch_size and rows > model.max_batch_size:
        raise RepotoolError(
            f"{path} has a request of {rows} rows, and {model.name!r} takes {model.max_batch_size}.",
            f"Raise max_batch_size, as with `repotool init --max-batch-size {rows}`, or regroup with --batch-size.",
        )


def _within_limits(groups: Iterable[list[Tensors]]) -> list[list[Tensors]]:
    kept, samples, size = [], 0, 0
    for group in groups:
        kept.append(group)
        samples += len(group)
        size += sum(_size(array) for tensors in group for array in tensors.values())
        if samples >= MAX_SAMPLES or size >= MAX_BYTES:
            break
    return kept


def _size(array: Array) -> int:
    return sum(map(len, array.flat)) if array.dtype == object else array.nbytes


def shape_key(tensors: Tensors) -> tuple[object, ...]:
    """Equal for tensors that can share a batch."""
    return tuple((name, array.shape) for name, array in tensors.items())


def _requests(samples: Sequence[Tensors], rows: int, model: ModelInterface) -> Iterator[Tensors]:
    waiting: dict[object, list[Tensors]] = defaultdict(list)
    for sample in samples:
        key = shape_key(sample)
        waiting[key].append(sample)
        if len(waiting[key]) == rows:
            yield _stack(waiting.pop(key), model)
    for rest in waiting.values():
        yield _stack(list(itertools.islice(itertools.cycle(rest), rows)), model)


def _stack(samples: Sequence[Tensors], model: ModelInterface) -> Tensors:
    if not model.batched:
        return samples[0]
    return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}


def joined(requests: Sequence[Tensors]) -> Tensors:
    """As one request. The shorter ones are padded with zeros, which a mask reads as padding."""
    if len(requests) == 1:
        return requests[0]
    whole = {}
    for name in (name for name in requests[0] if all(name in each for each in requests)):
        arrays = [each[name] for each in requests]
        widest = np.max([array.shape[1:] for array in arrays], axis=0)
        gaps = ([(0, 0), *((0, gap) for gap in widest - array.shape[1:])] for array in arrays)
        fill = b"" if arrays[0].dtype == object else 0
        whole[name] = np.concatenate(
            [np.pad(a, gap, constant_values=fill) for a, gap in zip(arrays, gaps, strict=True)]
        )
    return whole
