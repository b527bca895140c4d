"""The scratch repository of links that stands in for the user's."""

from collections.abc import Sequence
from pathlib import Path

from repotool.config import render_config
from repotool.config.devices import asks_for_gpu, moved_to_cpu
from repotool.repository import Model


def link_repository(models: Sequence[Model], repository: Path, on_cpu: bool = False) -> None:
    """A server's logs and caches then land beside the links, and not in the user's model folders."""
    for model in models:
        folder = repository / model.name
        folder.mkdir(parents=True)
        for entry in model.folder.iterdir():
            if on_cpu and entry == model.config_path and asks_for_gpu(model.written):
                # Triton loads an ensemble's members from their files, before any override reaches them.
                (folder / entry.name).write_text(render_config(moved_to_cpu(model.written)))
            else:
                link_entry(entry, folder / entry.name)


def link_entry(source: Path, link: Path) -> None:
    """A folder of Python code is linked file by file, since Triton writes a `__pycache__` beside what it imports."""
    if source.is_dir() and any(source.glob("*.py")):
        link.mkdir()
        for entry in source.iterdir():
            link_entry(entry, link / entry.name)
    elif source.name != "__pycache__":
        link.symlink_to(source.resolve())
