"""Scaffolds that call other models: an ensemble, and a Python model that does the same by BLS."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from repotool.authoring.drafting import Draft
from repotool.authoring.scaffolds import base_config, python_config, render_template
from repotool.authoring.wiring import Pipeline, ScaffoldStep, wire
from repotool.backends import ENSEMBLE
from repotool.config import render_config, tensor_spec
from repotool.errors import RepotoolError
from repotool.repository import Model
from repotool.repository.model import KEEP_TEXT
from repotool.spelling import did_you_mean
from repotool.validate import load_repository


def load_steps(repository: Path, names: Sequence[str], own_name: str) -> list[Model]:
    if not names:
        raise RepotoolError(
            "This scaffold calls other models, and none is named.", "Give --step MODEL for each, in order."
        )
    if own_name in names:
        raise RepotoolError(f"{own_name} can't be a step of itself.", "Give another --name.")
    for name in names:
        if not (repository / name).is_dir():
            present = [entry.name for entry in repository.glob("*") if entry.is_dir()]
            raise RepotoolError(f"{repository} has no model {name!r}.", did_you_mean(name, present) or "Add it first.")
    models = load_repository(repository, only=names).models
    for name in names:
        models[name].require_loadable()
        if not models[name].config.input or not models[name].config.output:
            raise RepotoolError(
                f"The tensors of {name} are not known until it is loaded, so it can't be wired.",
                f"List its inputs and outputs in {repository / name / 'config.pbtxt'}.",
            )
    return [models[name] for name in names]


def ensemble_scaffold(
    name: str, members: Sequence[Model], connections: Mapping[str, str], requested: int | None
) -> Draft:
    pipeline = _pipeline(members, connections)
    config, comments = base_config(name, _max_batch_size(members, requested), pipeline.inputs, pipeline.outputs)
    config.platform = ENSEMBLE.name
    for step in pipeline.steps:
        config.ensemble_scheduling.step.add(
            model_name=step.model, model_version=-1, input_map=step.input_map, output_map=step.output_map
        )
    comments["ensemble_scheduling",] = (
        "In each map, the key is the step's own name for a tensor, and the value is the ensemble's.\n"
        "model_version -1 is the newest; left out, it would mean version 0."
    )
    # Triton needs the version folder, and git would drop an empty one.
    return Draft(name, render_config(config, comments), {".gitkeep": KEEP_TEXT}, tuple(pipeline.notes))


def bls_scaffold(name: str, members: Sequence[Model], connections: Mapping[str, str], requested: int | None) -> Draft:
    for member in members:
        if member.config.model_transaction_policy.decoupled or member.config.HasField("sequence_batching"):
            raise RepotoolError(
                f"{member.name} streams or keeps state, and this scaffold makes one plain call to each step.",
                "Use --scaffold ensemble, which passes streams and sequences through.",
            )
    pipeline = _pipeline(members, connections)
    config, comments = python_config(name, _max_batch_size(members, requested), pipeline.inputs, pipeline.outputs)
    config.instance_group[0].count = 4
    comments["instance_group",] = "An instance waits for each call, so only several at once let the steps form batches."
    source = render_template("bls.py.jinja", pipeline=pipeline)
    return Draft(name, render_config(config, comments), {"model.py": source}, tuple(pipeline.notes))


def _pipeline(members: Sequence[Model], connections: Mapping[str, str]) -> Pipeline:
    steps = [
        ScaffoldStep(
            member.name,
            [tensor_spec(member.config, tensor) for tensor in member.config.input],
            [tensor_spec(member.config, tensor) for tensor in member.config.output],
        )
        for member in members
    ]
    return wire(steps, connections)


def _max_batch_size(members: Sequence[Model], requested: int | None) -> int:
    tightest = min(members, key=lambda member: member.config.max_batch_size)
    limit = int(tightest.config.max_batch_size)
    if requested is not None and requested > limit:
        raise RepotoolError(
            f"--max-batch-size {requested} is more than the step {tightest.name} takes, {limit}.",
            "Leave the flag out, or raise that model's max_batch_size.",
        )
    return limit if requested is None else requested
