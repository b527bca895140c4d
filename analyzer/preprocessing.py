"""Raw data for a model inside a pipeline: a server is started on the steps before it, and no others."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from analyzer.subject import with_callees
from analyzer.targets.choice import TargetChoice, open_target
from perf.members import Ensembles, sole_entry
from perf.workload import Tensors
from repotool.config import ModelConfig
from repotool.data.fitting import Example
from repotool.repository import Model
from repotool.repository.model import CONFIG_FILE
from repotool.tensors.spec import Shape
from repotool.validate import load_repository

LABELS_FILE = "labels.json"  # Of a pipeline's last step.


@contextmanager
def running_steps(models: Mapping[str, Model], choice: TargetChoice) -> Iterator[Ensembles]:
    with (
        tempfile.TemporaryDirectory(prefix="repotool-") as scratch,
        open_target(choice, list(models.values()), Path(scratch, "server.log")) as target,
    ):
        served = Ensembles.on(target.client)

        def infer(name: str, version: str, inputs: Tensors) -> Tensors | None:
            target.deploy({name: models[name].written})
            return served.infer(name, version, inputs)

        yield Ensembles(lambda name: models[name].config, infer)


def examples_through(
    entry: str,
    member: str,
    models: Mapping[str, Model],
    choice: TargetChoice,
    path: Path,
    shapes: Mapping[str, Shape] | None = None,
) -> Iterator[Example]:
    """Labels that name one of the pipeline's classes become its number."""
    classes = _class_numbers(models)
    with running_steps(models, choice) as ensembles:
        for example in ensembles.examples(entry, member, path, shapes):
            yield replace(example, labels=[label and classes.get(label.casefold(), label) for label in example.labels])


def examples_for(folder: Path, path: Path) -> Iterator[Example] | None:
    """For the model in this folder, if its repository has just one pipeline around it."""
    if not (folder / CONFIG_FILE).is_file():
        return None
    repository = load_repository(folder.absolute().parent)
    configs = {name: model.config for name, model in repository.models.items() if not model.errors}
    entry = sole_entry(
        Ensembles(lambda name: configs.get(name, ModelConfig()), lambda *_: None), folder.absolute().name, set(configs)
    )
    if entry is None:
        return None
    models = {model.name: model for model in with_callees([repository.models[entry]], repository)}
    return examples_through(entry, folder.absolute().name, models, TargetChoice(on_cpu=True), path)


def _class_numbers(models: Mapping[str, Model]) -> dict[str, str]:
    """ImageNet gives a class several names, between commas."""
    files = (model.versions[-1].folder / LABELS_FILE for model in models.values() if model.versions)
    labels: object = next((json.loads(file.read_bytes()) for file in files if file.is_file()), [])
    numbered = list(enumerate(labels)) if isinstance(labels, list) else []
    names = ((name, number) for number, label in numbered[::-1] for name in (*str(label).split(", "), str(label)))
    return {name.casefold(): str(number) for name, number in names}
