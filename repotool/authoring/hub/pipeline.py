"""`init` on a checkpoint, from its name to the drafts of a checked pipeline."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from repotool.authoring.batch_axis import DEFAULT_MAX_BATCH_SIZE
from repotool.authoring.drafting import Draft, check_name, draft_model
from repotool.authoring.hints import Hints
from repotool.authoring.hub.download import Snapshot, fetch_weights, open_snapshot
from repotool.authoring.hub.export import check_export, export_network, preprocessed
from repotool.authoring.hub.layout import draft_pipeline
from repotool.authoring.hub.pretrained import Pretrained, import_library, require_no_code
from repotool.authoring.hub.tasks import Task, find_task, is_of_timm
from repotool.errors import RepotoolError
from repotool.graphs.files import save_graph
from repotool.graphs.ragged import Padding, with_ragged_inputs
from repotool.llm.checkpoint import CONFIG, read_json
from repotool.output.progress import Progress
from repotool.output.silence import without_warnings

SOURCE_FILE = "source.json"


@dataclass(frozen=True)
class PipelineOptions:
    name: str
    revision: str | None
    task: Task | None
    max_batch_size: int | None


def draft_from_checkpoint(path: Path, options: PipelineOptions, scratch: Path, progress: Progress) -> list[Draft]:
    check_name(options.name)
    if options.max_batch_size == 0:
        raise RepotoolError("A pipeline's tensors have a batch axis.", "Give --max-batch-size 1 for no batching.")
    with progress.step("Reading the checkpoint"):
        snapshot = open_snapshot(path, options.revision)
        task = find_task(snapshot.folder, snapshot.source, options.task)
        import_library("torch")  # Before the download, where the extra is missing.
        require_no_code(snapshot)
    with progress.step("Fetching the weights"):
        fetch_weights(snapshot)
    with progress.step("Loading the model"), _in_library(f"{snapshot.source} could not be loaded"):
        original = _load(snapshot, task)
        expected, samples = list(map(original.answer, original.trials)), preprocessed(original, scratch)
    with progress.step("Exporting to ONNX"), _in_library(f"{snapshot.source} could not be exported"):
        output = "logits" if original.postprocess else "embedding"
        graph = export_network(original, samples[0], output, scratch)
        if task is not Task.IMAGE_CLASSIFICATION:
            by_token, pad_id = task is Task.TOKEN_CLASSIFICATION, int(original.preprocess.parameters["pad_id"])
            graph = with_ragged_inputs(
                graph, Padding(pad_id, [output] if by_token else [], {output: [expected[0].shape[-1]]})
            )
    with progress.step("Checking the export"), _in_library(f"The export of {snapshot.source} does not run"):
        error = check_export(graph, samples, expected, snapshot.source)
        save_graph(graph, scratch / "model.onnx")
        # The check has shown that its rows are independent, so no doubt about the first axis may turn batching off.
        hints = Hints(options.max_batch_size or DEFAULT_MAX_BATCH_SIZE)
        model = draft_model(scratch / "model.onnx", f"{options.name}_model", hints)
    library = f"{original.library} {metadata.version(original.library)}"
    record = {"source": snapshot.source, "revision": snapshot.revision, "task": task, "library": library}
    model = replace(model, files={**model.files, SOURCE_FILE: json.dumps(record, indent=2) + "\n"})
    origin = snapshot.source + (f" at {snapshot.revision}" if snapshot.revision else "") + f" (task: {task})"
    *steps, ensemble = draft_pipeline(options.name, task, original, model, f"From {origin}.")
    notes = (
        f"{options.name} is made from {origin}.",
        f"On {len(samples)} inputs, alone and in one batch, it is within {error:.0e} of {library}.",
        f"Triton's Python needs {original.preprocess.requirements[0]}, as the step's requirements.txt says.",
    )
    return [*steps, replace(ensemble, notes=notes)]


def _load(snapshot: Snapshot, task: Task) -> Pretrained:
    if task is Task.IMAGE_CLASSIFICATION:
        import_library("PIL")
        from repotool.authoring.hub.image_models import load_image_classifier, load_timm_classifier

        is_timm = is_of_timm(read_json(snapshot.folder / CONFIG))
        return load_timm_classifier(snapshot) if is_timm else load_image_classifier(snapshot)
    from repotool.authoring.hub.text_models import load_embedder, load_text_classifier

    return load_embedder(snapshot) if task is Task.EMBEDDING else load_text_classifier(snapshot, task)


@contextmanager
def _in_library(failure: str) -> Iterator[None]:
    import_library("transformers").utils.logging.disable_progress_bar()
    try:
        with without_warnings():
            yield
    except Exception as error:  # The libraries raise every kind.
        if isinstance(error, RepotoolError) and error.help:
            raise
        lines = str(error.__cause__ or error).strip().splitlines() or [type(error).__name__]
        raise RepotoolError(
            f"{failure}: {lines[0][:400]}",
            "Check that its files are whole. Or export it with Optimum, and give the ONNX file to `repotool init`.",
        ) from error
