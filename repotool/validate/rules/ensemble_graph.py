"""An ensemble on its own: its fields, and the flow of tensors between its steps."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from repotool.backends import ENSEMBLE
from repotool.config import FieldPath
from repotool.repository.diagnostics import Related
from repotool.repository.model import Model
from repotool.spelling import did_you_mean, nearest
from repotool.validate.rule import ERROR, WARNING, Diagnostics, Rule, quoted, setting

INVALID_ENSEMBLE = Rule(
    "invalid-ensemble",
    ERROR,
    'An ensemble needs `platform: "ensemble"` and steps, each with `model_name`, `input_map` and `output_map`. It '
    "may have no `backend`, `instance_group`, `optimization` or `model_warmup`.",
    "Add what is missing. Settings for running a model belong in the member's config.",
    fixable=True,
)
UNCONNECTED_TENSOR = Rule(
    "unconnected-tensor",
    ERROR,
    "A tensor of the ensemble is read but never written, or written but never read. An unused input counts.",
    "Use one name as the `value` at both ends. Leave an output that nothing needs out of `output_map`.",
)
TWO_PRODUCERS = Rule(
    "two-producers",
    ERROR,
    "Two entries of `output_map` write the same tensor of the ensemble.",
    "Give each result a name of its own.",
)
OVERWRITTEN_INPUT = Rule(
    "overwritten-input",
    WARNING,
    "A step writes a tensor that has the name of one of the ensemble's inputs, so readers may get either.",
    "Give the step's result a name of its own.",
)
ENSEMBLE_CYCLE = Rule(
    "ensemble-cycle",
    ERROR,
    "Steps wait for each other's results, or ensembles contain each other.",
    "Break the circle. A loop needs a Python model that calls the others (BLS).",
)
UNREQUESTABLE_OUTPUT = Rule(
    "unrequestable-output",
    WARNING,
    "An output of the ensemble also feeds a step. When a request names only some outputs, Triton drops a step that it "
    'still needs, and answers 400, "unexpected deadlock".',
    "Have the later step's model pass the tensor through, and make that the output. Or have clients ask for every "
    "output.",
)
STEPS: FieldPath = ("ensemble_scheduling", "step")


@dataclass(frozen=True)
class StepMapping:
    """One entry of a step's map."""

    path: FieldPath
    port: str  # The member's name for the tensor.
    tensor: str  # The ensemble's name for it.


@dataclass(frozen=True)
class ConfiguredStep:
    path: FieldPath
    model_name: str
    reads: Sequence[StepMapping]
    writes: Sequence[StepMapping]


def read_steps(model: Model) -> list[ConfiguredStep]:
    def links(path: FieldPath, entries: Mapping[str, str]) -> list[StepMapping]:
        return [StepMapping((*path, port), port, tensor) for port, tensor in sorted(entries.items())]

    return [
        ConfiguredStep(
            (*STEPS, at),
            step.model_name,
            links((*STEPS, at, "input_map"), step.input_map),
            links((*STEPS, at, "output_map"), step.output_map),
        )
        for at, step in enumerate(model.config.ensemble_scheduling.step)
    ]


def check_ensemble_fields(model: Model) -> Diagnostics:
    config = model.written
    if not config.HasField("ensemble_scheduling"):
        if any(len(path) == 1 for path in model.document.lost):
            return  # It may be the field that was not understood.
        batcher = config.WhichOneof("scheduling_choice")
        help = f"Add it, with its steps, and move {batcher} to the members." if batcher else "Add it, with its steps."
        message = "The ensemble has no ensemble_scheduling."
        yield INVALID_ENSEMBLE.at(model, ("platform",), message, help, explains=((batcher,),) if batcher else ())
        return
    if config.platform != ENSEMBLE.name:
        where = ("platform" if config.platform else "ensemble_scheduling",)
        fix = (
            None
            if config.platform or config.backend not in ("", ENSEMBLE.name)
            else setting(("platform",), ENSEMBLE.name)
        )
        yield INVALID_ENSEMBLE.at(
            model,
            where,
            "ensemble_scheduling needs the ensemble platform.",
            'Write platform: "ensemble", and no backend.',
            fix=fix,
        )
    elif model.config.backend:
        field = "backend" if config.backend else "default_model_filename"
        yield INVALID_ENSEMBLE.at(
            model, (field,), f"An ensemble may have no {field}.", "Remove it.", fix=setting((field,), None)
        )
    for field in ("instance_group", "optimization", "model_warmup"):
        if config.HasField("optimization") if field == "optimization" else getattr(config, field):
            yield INVALID_ENSEMBLE.at(
                model, (field,), f"An ensemble may have no {field}.", "Move it to the members' configs."
            )
    if config.ensemble_scheduling.step and (
        sides := [side for side in ("input", "output") if not getattr(config, side)]
    ):
        message = f"The ensemble lists no {' and no '.join(sides)}, and Triton takes none from its members."
        help = f"List each {' and '.join(sides)}, named as the `value` in a step's map, with its data_type and dims."
        yield INVALID_ENSEMBLE.at(model, (sides[0],), message, help)
    if not config.ensemble_scheduling.step:
        yield INVALID_ENSEMBLE.at(model, STEPS, "The ensemble has no steps.", "Add a step for each model that it runs.")
    for index, step in enumerate(config.ensemble_scheduling.step):
        if lacking := [field for field in ("model_name", "input_map", "output_map") if not getattr(step, field)]:
            yield INVALID_ENSEMBLE.at(
                model,
                (*STEPS, index, lacking[0]),
                f"This step has no {' or '.join(lacking)}.",
                "Every step needs all three of model_name, input_map and output_map.",
            )


def check_flow(model: Model, steps: Sequence[ConfiguredStep]) -> Diagnostics:
    if not (steps and model.config.input and model.config.output) or not all(
        step.reads and step.writes for step in steps
    ):
        return  # Reported with the fields, and the cause of whatever is unconnected.
    sources: dict[str, FieldPath] = {tensor.name: ("input", at, "name") for at, tensor in enumerate(model.config.input)}
    written: dict[str, FieldPath] = {}
    clashes = 0
    for link in (link for step in steps for link in step.writes):
        where = (*link.path, "value")
        if link.tensor in written:
            clashes += 1
            related = (Related(model.place(written[link.tensor]), "written here too"),)
            yield TWO_PRODUCERS.at(model, where, f"'{link.tensor}' is written twice.", related=related)
        elif link.tensor in sources:
            yield OVERWRITTEN_INPUT.at(model, where, f"'{link.tensor}' is also an input of the ensemble.")
        written.setdefault(link.tensor, where)
    loose_ends = list(_check_loose_ends(model, steps, sources, written))
    yield from (
        loose_ends if len(loose_ends) > clashes else ()
    )  # A result under the wrong name leaves its own unwritten.
    if not loose_ends:
        yield from list(_check_cycles(model, steps)) or _check_partial_requests(model, steps)


def _check_loose_ends(
    model: Model, steps: Sequence[ConfiguredStep], inputs: dict[str, FieldPath], written: dict[str, FieldPath]
) -> Diagnostics:
    read: dict[str, FieldPath] = {}
    for link in (link for step in steps for link in step.reads):
        read.setdefault(link.tensor, (*link.path, "value"))
    outputs: dict[str, FieldPath] = {
        tensor.name: ("output", at, "name") for at, tensor in enumerate(model.config.output)
    }
    unread = {name: path for name, path in inputs.items() if name not in read and name not in written}
    unread |= {name: path for name, path in written.items() if name not in read and name not in outputs}
    for name, path in (outputs | read).items():
        if name in inputs or name in written:
            continue
        message = f"No step writes '{name}'" + (
            ", an output of the ensemble." if path[0] == "output" else ", nor is it an input."
        )
        # With a loose end on each side, one misspelling is the likely cause of both.
        partner = next(iter(nearest(name, unread)), None) if len(unread) < 100 else None
        related = () if partner is None else (Related(model.place(unread.pop(partner)), f"nothing reads '{partner}'"),)
        help = f"Did you mean '{partner}'?" if partner else did_you_mean(name, list(inputs | written)[:100])
        yield UNCONNECTED_TENSOR.at(model, path, message, help or None, related=related)
    for name, path in unread.items():
        if path[0] == "input":
            yield UNCONNECTED_TENSOR.at(
                model, path, f"No step reads the input '{name}'.", "Map it to a member's input, or remove it."
            )
        else:
            help = "Remove the entry, or list the tensor among the ensemble's outputs."
            yield UNCONNECTED_TENSOR.at(model, path, f"No step reads '{name}', nor is it an output.", help)


def in_running_order(model: Model, steps: Sequence[ConfiguredStep]) -> list[ConfiguredStep]:
    """The steps whose inputs ever become ready, each after those that feed it."""
    waiting = [{link.tensor for link in step.reads} for step in steps]
    readers = defaultdict(list)
    for index, tensors in enumerate(waiting):
        for tensor in tensors:
            readers[tensor].append(index)
    ready, order = [tensor.name for tensor in model.config.input], []
    while ready:
        tensor = ready.pop()
        for index in readers.pop(tensor, ()):
            waiting[index].remove(tensor)
            if not waiting[index]:
                order.append(steps[index])
                ready += [link.tensor for link in steps[index].writes]
    return order


def _check_cycles(model: Model, steps: Sequence[ConfiguredStep]) -> Diagnostics:
    running = {step.path for step in in_running_order(model, steps)}
    inputs = {tensor.name for tensor in model.config.input}
    stuck = [
        step for step in steps if step.path not in running and any(link.tensor not in inputs for link in step.writes)
    ]
    if stuck:
        related = tuple(Related(model.place((*step.path, "model_name")), "never runs either") for step in stuck[1:4])
        message = (
            f"The steps of {quoted(step.model_name for step in stuck[:4])} never run: some wait for each "
            "other's results."
        )
        yield ENSEMBLE_CYCLE.at(model, (*stuck[0].path, "model_name"), message, related=related)


def _check_partial_requests(model: Model, steps: Sequence[ConfiguredStep]) -> Diagnostics:
    names = [tensor.name for tensor in model.config.output]
    read = {link.tensor for step in steps for link in step.reads}
    index = next((index for index, name in enumerate(names) if name in read), None)
    if index is None or len(names) > 100:
        return
    requests = [[name] for name in names] + [[other for other in names if other != name] for name in names]
    if failing := next((each for each in requests if each and not _is_answered(model, steps, each)), None):
        message = (
            f"'{names[index]}' is an output and also feeds a step, so a request for only {quoted(failing)} fails with "
            '"unexpected deadlock".'
        )
        yield UNREQUESTABLE_OUTPUT.at(model, ("output", index, "name"), message)


def _is_answered(model: Model, steps: Sequence[ConfiguredStep], wanted: Sequence[str]) -> bool:
    """Triton drops a step once it has counted off each of its results as unwanted, or as read by no step that is left.

    It doesn't ask whether an unwanted one is still read, nor whether an unread one is wanted.
    """
    writers = {link.tensor: index for index, step in enumerate(steps) for link in step.writes}
    counts = [len(step.writes) for step in steps]
    left = dict(enumerate(steps))
    ignored = {tensor.name for tensor in model.config.output} - set(wanted)
    while ignored:
        dropped = []
        for index in (writers[name] for name in ignored if name in writers):
            counts[index] -= 1
            dropped += [left.pop(index)] if counts[index] == 0 else []
        still_read = {link.tensor for step in left.values() for link in step.reads}
        ignored = {link.tensor for step in dropped for link in step.reads} - still_read
    made = {link.tensor for step in in_running_order(model, list(left.values())) for link in step.writes}
    return all(name in made for name in wanted if name in writers)
