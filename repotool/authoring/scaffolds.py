"""Python models to start from. Each loads and answers as it is written."""

import json
from collections.abc import Sequence
from dataclasses import replace

import jinja2

from repotool.authoring.batch_axis import DEFAULT_MAX_BATCH_SIZE
from repotool.authoring.configs import Comments, add_tensors
from repotool.authoring.drafting import Draft
from repotool.authoring.hints import Hints
from repotool.backends import python
from repotool.config import ModelConfig, model_config_pb2, render_config
from repotool.formats.signature import ModelTensor
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE, TensorSpec

_DEFAULT_INPUT = TensorSpec("INPUT0", DataType.FP32, (4,))
_IDLE_MICROSECONDS = 60_000_000
_OPEN_SEQUENCES = 1024


def python_scaffold(name: str, hints: Hints) -> Draft:
    max_batch_size, inputs, outputs = _tensors(hints)
    config, comments = python_config(name, max_batch_size, inputs, outputs)
    if max_batch_size:
        config.dynamic_batching.SetInParent()
        comments["dynamic_batching",] = "Hand `execute` all the requests that are waiting."
    answers = {spec.name: _placeholder(spec, inputs, max_batch_size > 0) for spec in outputs}
    source = render_template("python.py.jinja", answers=answers)
    return Draft(name, render_config(config, comments), {"model.py": source})


def sequence_scaffold(name: str, hints: Hints) -> Draft:
    max_batch_size, inputs, outputs = _tensors(hints)
    config, comments = python_config(name, max_batch_size, inputs, outputs)
    config.sequence_batching.max_sequence_idle_microseconds = _IDLE_MICROSECONDS
    config.sequence_batching.oldest.max_candidate_sequences = _OPEN_SEQUENCES
    comments["sequence_batching",] = "Requests with the same sequence_id reach one instance, in order."
    comments["sequence_batching", "max_sequence_idle_microseconds"] = "Left out, this would be one second."
    answers = {}
    for spec in outputs:
        answer = _placeholder(spec, inputs, max_batch_size > 0)
        is_summable = _twin(spec, inputs) and VARIABLE not in spec.shape[max_batch_size > 0 :]
        is_number = spec.datatype.is_float or spec.datatype.is_integer
        answers[spec.name] = f"state.get({_quote(spec.name)}, 0) + {answer}" if is_summable and is_number else answer
    source = render_template("sequence.py.jinja", answers=answers)
    return Draft(name, render_config(config, comments), {"model.py": source})


def base_config(
    name: str, max_batch_size: int, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> tuple[ModelConfig, Comments]:
    """The shapes include the batch axis, where there is one."""
    config = ModelConfig(name=name, max_batch_size=max_batch_size)
    comments: Comments = {}
    if max_batch_size:
        comments["max_batch_size",] = "Every tensor has a batch axis first, which `dims` leave out."
    for side, specs in (("input", inputs), ("output", outputs)):
        add_tensors(config, comments, side, [ModelTensor(spec.name, spec.datatype, spec.shape) for spec in specs])
    for entry, spec in zip(config.input, inputs, strict=True):
        entry.optional = spec.optional
    return config, comments


def python_config(
    name: str, max_batch_size: int, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> tuple[ModelConfig, Comments]:
    config, comments = base_config(name, max_batch_size, inputs, outputs)
    config.backend = python.SPEC.name
    config.instance_group.add(count=1, kind=model_config_pb2.ModelInstanceGroup.KIND_CPU)
    comments["instance_group",] = "Each instance is a process of its own."
    return config, comments


def render_template(name: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("repotool.authoring"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quote"] = _quote
    return environment.get_template(name).render(values)


def _quote(value: object) -> str:
    """A string, or a list or dictionary of strings, as Python source."""
    return json.dumps(value, ensure_ascii=False)


def _tensors(hints: Hints) -> tuple[int, list[TensorSpec], list[TensorSpec]]:
    max_batch_size = DEFAULT_MAX_BATCH_SIZE if hints.max_batch_size is None else hints.max_batch_size
    inputs = hints.inputs or (_DEFAULT_INPUT,)
    outputs = hints.outputs or (replace(inputs[0], name="OUTPUT0"),)

    def whole(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        batch_axis = (VARIABLE,) if max_batch_size > 0 else ()
        return [replace(spec, shape=batch_axis + (spec.shape or (1,))) for spec in specs]

    return max_batch_size, whole(inputs), whole(outputs)


def _twin(output: TensorSpec, inputs: Sequence[TensorSpec]) -> TensorSpec | None:
    return next((spec for spec in inputs if (spec.datatype, spec.shape) == (output.datatype, output.shape)), None)


def _placeholder(output: TensorSpec, inputs: Sequence[TensorSpec], batched: bool) -> str:
    """An expression of the output's type and shape."""
    if twin := _twin(output, inputs):
        return f"inputs[{_quote(twin.name)}]"
    sizes = [f"len(inputs[{_quote(inputs[0].name)}])"] if batched else []
    sizes += [str(abs(size)) for size in output.shape[batched:]]
    if output.datatype is DataType.BYTES:
        return f'np.full([{", ".join(sizes)}], b"", object)'
    return f'np.zeros([{", ".join(sizes)}], "{output.datatype.dtype.name}")'
