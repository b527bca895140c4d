"""Finding a repository's analysis, and deciding whether it may size a deployment."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from analyzer.result import RESULT_FILE, RESULTS_FOLDER, Outcome, Result, load_result
from repotool.config import parse_config
from repotool.config.devices import moved_to_cpu
from repotool.errors import RepotoolError
from repotool.repository import Model


def find_analyses(models: Sequence[Model], folders: Sequence[Path]) -> dict[Path, Result]:
    """The results of these models that `analyze` left in its default place, in any of `folders`."""
    names = {model.name for model in models}
    paths = {path.resolve() for folder in folders for path in (folder / RESULTS_FOLDER).glob(f"*/{RESULT_FILE}")}
    ours = [path for path in sorted(paths) if path.parent.name in names or names >= set(path.parent.name.split("+"))]
    return {path: load_result(path) for path in ours}


def require_same_models(result: Result, path: Path, models: Sequence[Model]) -> None:
    analysed = {*result.question.shares, *(result.best.configs if result.best else ())}
    if others := sorted(analysed - {model.name for model in models}):
        raise RepotoolError(
            f"{path} is an analysis of '{others[0]}', which is not among the models to export.",
            "Give the analysis of these models with --analysis.",
        )


def objections(result: Result, models: Sequence[Model], gpus: int, force: bool) -> Iterator[RepotoolError]:
    """Why the measured rate would not hold for a replica of these models with this many GPUs."""
    if result.best is None or result.outcome is not Outcome.CONFIRMED:
        what = "found no config within the SLO" if result.best is None else "was not confirmed"
        yield RepotoolError(f"The analysis {what}, so it sizes nothing.", "Run `repotool analyze` until it passes.")
        return
    if force:
        return
    if result.setup.device != ("gpu" if gpus else "cpu"):
        yield RepotoolError(
            f"The analysis was measured on a {result.setup.device.upper()}, "
            f"and can't size replicas that run on a {'GPU' if gpus else 'CPU'}.",
            "Analyze on the kind of device that will serve, or add --force.",
        )
    elif 0 < gpus < measured_gpus(result, models):
        yield RepotoolError(
            f"The analysis was measured on {measured_gpus(result, models)} GPUs, and a replica has {gpus}.",
            "Leave --gpus out, analyze with CUDA_VISIBLE_DEVICES set, or add --force.",
        )
    for model in models:
        best = result.best.configs.get(model.name)
        if best and moved_to_cpu(parse_config(best.text)) != moved_to_cpu(model.written):
            yield RepotoolError(
                f"The config of '{model.name}' is not the one that the analysis confirmed.",
                "Run `repotool analyze` again with --apply, or add --force if that config is what will be deployed.",
            )


def ran_here(result: Result) -> bool:
    """Whether the result's hardware is the server's. For a remote target it is only the load generator's."""
    return result.setup.target in ("embedded", "triton")


def measured_gpus(result: Result, models: Sequence[Model]) -> int:
    """An instance group that names no GPU has instances on every one."""
    placed = [model.config.instance_group for model in models if not model.is_ensemble]
    spreads = any(
        not groups or any(group.kind in (group.KIND_AUTO, group.KIND_GPU) and not group.gpus for group in groups)
        for groups in placed
    )
    return len(result.setup.hardware.gpus) if spreads and ran_here(result) and result.setup.device == "gpu" else 0
