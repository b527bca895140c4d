"""The models of a pipeline, and their configs."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files

from repotool.authoring.drafting import Draft
from repotool.authoring.hub.pretrained import Pretrained, StepFiles
from repotool.authoring.hub.tasks import Task
from repotool.authoring.scaffolds import base_config, python_config
from repotool.backends import ENSEMBLE
from repotool.config import parse_config, render_config, tensor_spec
from repotool.repository.model import KEEP_TEXT
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE, TensorSpec

_OFFSETS = TensorSpec("offsets", DataType.INT32, (VARIABLE, VARIABLE, 2))
_STEPS = files("repotool.authoring.hub.steps")


def draft_pipeline(name: str, task: Task, original: Pretrained, model: Draft, origin: str) -> list[Draft]:
    """The steps around `model`, and last the ensemble. `origin` is a line on where it all came from."""
    inner = parse_config(model.config_text)
    size, by_token = inner.max_batch_size, task is Task.TOKEN_CLASSIFICATION
    features, (result,) = ([tensor_spec(inner, each) for each in side] for side in (inner.input, inner.output))
    inputs, extras = _raw_inputs(task), [_OFFSETS] if by_token else []
    before = _python_step(f"{name}_preprocess", size, inputs, [*features, *extras], original.preprocess)
    steps, outputs = [(before, inputs, [*features, *extras]), (model, features, [result])], [result]
    if original.postprocess:
        shape = (VARIABLE, VARIABLE if by_token else 1)
        needs = [result, *(each for each in features if by_token and each.name == "attention_mask"), *extras]
        outputs = [
            result,
            TensorSpec("label", DataType.BYTES, shape),
            TensorSpec("score", DataType.FP32, shape),
            *extras,
        ]
        steps.append((_python_step(f"{name}_postprocess", size, needs, outputs, original.postprocess), needs, outputs))

    config, comments = base_config(name, size, inputs, outputs)
    config.platform = ENSEMBLE.name
    # The last step makes every output, so that no tensor is both an output and a step's input.
    inside = {each.name: f"inner_{each.name}" for each in outputs}
    for draft, takes, gives in steps:
        own = {} if draft is steps[-1][0] else inside
        config.ensemble_scheduling.step.add(
            model_name=draft.name,
            model_version=-1,
            input_map={each.name: inside.get(each.name, each.name) for each in takes},
            output_map={each.name: own.get(each.name, each.name) for each in gives},
        )
    comments["name",] = origin
    comments["ensemble_scheduling",] = "In each map, the key is the step's name for a tensor, and the value is ours."
    return [*(draft for draft, _, _ in steps), Draft(name, render_config(config, comments), {".gitkeep": KEEP_TEXT})]


def _raw_inputs(task: Task) -> list[TensorSpec]:
    first = TensorSpec("image" if task is Task.IMAGE_CLASSIFICATION else "text", DataType.BYTES, (VARIABLE, 1))
    if task in (Task.RERANK, Task.TEXT_CLASSIFICATION):
        return [first, replace(first, name="text_pair", optional=task is not Task.RERANK)]
    return [first]


def _python_step(
    name: str, max_batch_size: int, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], step: StepFiles
) -> Draft:
    config, comments = python_config(name, max_batch_size, inputs, outputs)
    config.dynamic_batching.SetInParent()
    for tensor in config.input:
        tensor.allow_ragged_batch = VARIABLE in tensor.dims
    for key, value in step.parameters.items():
        config.parameters[key].string_value = value
    code = {
        "model.py": (_STEPS / "model.py").read_text("utf-8"),
        "step.py": (_STEPS / f"{step.module}.py").read_text("utf-8"),
        "requirements.txt": "".join(f"{line}\n" for line in ("numpy", *step.requirements)),
    }
    return Draft(name, render_config(config, comments), {**code, **step.files})
