"""Writing a winner into the user's own configs."""

from collections.abc import Sequence
from pathlib import Path

from analyzer.result import Best, ConfigChange, unified_diff
from repotool.authoring.layout import Contents, holds
from repotool.config import encode_config_text, parse_config, read_config_text, rewrite_config
from repotool.config.devices import asks_for_gpu
from repotool.errors import RepotoolError
from repotool.files import write_together
from repotool.repository import Model


def require_same_device(models: Sequence[Model], on_cpu: bool, flag: str) -> None:
    """What is best on a CPU says nothing about a GPU."""
    for model in models:
        if on_cpu and asks_for_gpu(model.written):
            raise RepotoolError(
                f"{model.config_path} asks for a GPU, and {flag} would use figures measured with --device cpu.",
                "Measure on a GPU, or add --force.",
            )


def apply_best(best: Best, models: Sequence[Model], additions: Contents | None = None) -> list[Path]:
    """Returns the configs that changed. Comments stay, and so does the kind of device that each config asks for.

    `additions` are new files, such as a build's version. They appear first, and all of it or none.
    """
    texts = {}
    for model in models:
        change, path = best.configs[model.name], model.config_path or model.folder / "config.pbtxt"
        if (read_config_text(path) if path.exists() else "") != model.text:
            raise RepotoolError(
                f"{path} was edited during the analysis, so nothing was applied.", "Merge best/ by hand."
            )
        wanted = parse_config(change.text)
        swept = dict(best.settings[model.name].fields) if model.name in best.settings else {}
        if asks_for_gpu(model.written) and "instance_group" not in swept:
            for group, own in zip(wanted.instance_group, model.written.instance_group, strict=True):
                group.kind, group.gpus[:] = own.kind, own.gpus
        if wanted != model.written:
            texts[path] = rewrite_config(model.text, wanted)
        texts |= _engine_files(change, model) if change.diff else {}
    additions = {path: source for path, source in (additions or {}).items() if not holds(path, source)}
    if taken := next((path for path in additions if path.exists()), None):
        raise RepotoolError(f"{taken} exists, so nothing was applied.", "Copy from best/ by hand.")
    configs = {path: encode_config_text(text) for path, text in texts.items()}
    # A server that polls must see no half version.
    write_together({**additions, **configs}, sorted({path.parent for path in additions if not path.parent.exists()}))
    return list(texts)


def _engine_files(change: ConfigChange, model: Model) -> dict[Path, str]:
    for place, text in change.files.items():
        path = model.folder / place
        if unified_diff(path.read_text("utf-8"), text, f"{model.name}/{place}") != change.diff:
            raise RepotoolError(
                f"{path} was edited during the analysis, so nothing was applied.", "Merge best/ by hand."
            )
    return {model.folder / place: text for place, text in change.files.items()}
