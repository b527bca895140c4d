"""What `analyze` was pointed at: opening it, and refusing what can't be done with it."""

from collections.abc import Sequence
from pathlib import Path

from analyzer.apply import require_same_device
from analyzer.result import RESULTS_FOLDER
from analyzer.subject import Subject, open_subject
from perf.commands.prompt_options import refuse_flags
from repotool.errors import RepotoolError
from repotool.llm.requests import generates_text
from repotool.output.console import stderr
from repotool.repository import Model


def open_subjects(path: Path, names: Sequence[str], variants: Sequence[str], scratch: Path) -> list[Subject]:
    subjects = [open_subject(path, names, scratch / "0")]
    for index, variant in enumerate(variants, 1):
        if subjects[0].from_file or Path(variant).is_file():
            subjects.append(open_subject(Path(variant), [], scratch / str(index)))
        else:
            subjects.append(open_subject(subjects[0].entries[0].folder.parent, [variant], scratch / str(index)))
    for note in (note for subject in subjects for note in subject.notes):
        stderr.print(f"note: {note}")
    return subjects


def is_of_tokens(subjects: Sequence[Subject], tensor_flags: dict[str, object]) -> bool:
    kinds = [_generates_text(entry) for subject in subjects for entry in subject.entries]
    if not any(kinds):
        return False
    if not all(kinds) or len(subjects[0].entries) > 1:
        raise RepotoolError("A language model is analysed alone, or beside its own variants.", "Name one --model.")
    refuse_flags(tensor_flags, "this is a language model")
    return True


def _generates_text(model: Model) -> bool:
    return generates_text([each.name for each in model.config.input], model.config.model_transaction_policy.decoupled)


def check_use(subjects: Sequence[Subject], on_other_device: bool, apply: bool, rate: float | None) -> None:
    """Refuse before the long work what would be refused after it."""
    for subject in subjects:
        if apply and subject.from_file:
            raise RepotoolError(
                "--apply needs a repository, and this is a bare model file.",
                "Make one with `repotool init MODEL_FILE --repo DIR`, and analyze that.",
            )
        if apply or rate:
            require_same_device(subject.models, on_other_device, "--apply" if apply else "--rate")


def choose_out(out: Path | None, path: Path, subject: Subject) -> Path:
    """Not inside the repository, unless the user says so, since Triton takes every folder there for a model."""
    folder = subject.entries[0].folder.resolve()
    inside = next((each for each in (path.resolve(), folder) if Path.cwd().is_relative_to(each)), None)
    base = folder.parent.parent if inside and not subject.from_file else Path()
    return out or base / RESULTS_FOLDER / "+".join(entry.name for entry in subject.entries)
