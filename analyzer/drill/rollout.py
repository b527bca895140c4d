"""The changes that a drill makes, to one model's folder in a scratch repository of links."""

import shutil
from pathlib import Path

from analyzer.targets.links import link_entry
from repotool.config import copy_config, parse_config, read_config_text, render_config
from repotool.repository import Model
from repotool.repository.folders import list_folder, version_numbers
from repotool.repository.model import CONFIG_FILE

_KEPT_BYTES = 1 << 20


class Rollout:
    """Each change appears all at once, as it should in a real deployment, so that a poll can't see half of it."""

    def __init__(self, model: Model, repository: Path, staging: Path) -> None:
        self.name = model.name
        self._source = model.versions[-1]
        self._folder = repository / model.name
        path = self._folder / CONFIG_FILE  # It differs from the user's where it was moved to the CPU.
        self._config = parse_config(read_config_text(path)) if path.exists() else model.written
        self._staging = staging
        self.original = self._source.number
        self.good = version_numbers(list_folder(self._folder))[-1] + 1
        self.corrupt = self.good + 1
        self._added: list[int] = []

    def add_good_version(self) -> None:
        staged = self._staging / "version"
        link_entry(self._source.folder, staged)
        staged.rename(self._folder / str(self.good))
        self._announce(self.good)

    def add_corrupt_version(self) -> None:
        """The model's file is cut short, as by an upload that broke off."""
        file, staged = self._source.file, self._staging / "version"
        assert file is not None
        damaged = file.relative_to(self._source.folder).parts[0]
        staged.mkdir()
        for entry in self._source.folder.iterdir():
            if entry.name != damaged:
                link_entry(entry, staged / entry.name)
        head = b""
        if file.is_file():
            with file.open("rb") as source:
                head = source.read(min(_KEPT_BYTES, file.stat().st_size // 2))
        (staged / damaged).write_bytes(head + b"\n)\n")  # Half of a Python file may well be valid without this.
        staged.rename(self._folder / str(self.corrupt))
        self._announce(self.corrupt)

    def roll_back(self) -> None:
        """Withdraw the newest version that was added."""
        gone = self._staging / "gone"
        (self._folder / str(self._added.pop())).rename(gone)
        if gone.is_symlink():
            gone.unlink()
        else:
            shutil.rmtree(gone)
        self._follow_with_policy()

    def break_config(self) -> None:
        self._write_config(self._config_text() + "\nmax_batch_size: {\n")

    def fix_config(self) -> None:
        self._write_config(self._config_text())

    def _write_config(self, text: str) -> None:
        """Replaces a link, and never writes through it to the user's file."""
        staged = self._staging / CONFIG_FILE
        staged.write_text(text)
        staged.replace(self._folder / CONFIG_FILE)

    def _announce(self, version: int) -> None:
        self._added.append(version)
        self._follow_with_policy()

    def _follow_with_policy(self) -> None:
        if self._config.version_policy.HasField("specific"):
            self.fix_config()

    def _config_text(self) -> str:
        """A policy that lists its versions gets the newest one in place of the original."""
        config = copy_config(self._config)
        if self._added and config.version_policy.HasField("specific"):
            versions = config.version_policy.specific.versions
            versions[:] = [self._added[-1] if each == self.original else each for each in versions]
        return render_config(config)
