"""From a URL to a local copy of what it names, and of whatever else that needs."""

import posixpath
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from repotool.cloud.copies import standing_for
from repotool.cloud.mirror import Mirror
from repotool.cloud.store import Objects, Store, StoreError
from repotool.cloud.urls import parse_url
from repotool.errors import RepotoolError
from repotool.formats.errors import ModelFileError
from repotool.formats.reading import read_declared_signature
from repotool.output.progress import Progress, show_progress
from repotool.repository.discovery import locate
from repotool.repository.folders import list_folder
from repotool.repository.model import CONFIG_FILE
from repotool.settings import SETTINGS_FILE
from repotool.spelling import did_you_mean


@contextmanager
def open_copy(argument: str, lazy: bool, models: Collection[str]) -> Iterator[Path]:
    store = Store(parse_url(argument))
    with tempfile.TemporaryDirectory(prefix="repotool-cloud-") as name:
        scratch = Path(name).resolve()
        mirror = Mirror(store, scratch)
        copied = _CopiedKeys(store, mirror)
        with standing_for(scratch, store.url.base, (lambda: None) if lazy else partial(copied.download, Progress())):
            copied.choose(() if lazy else models)
            if not lazy:
                with show_progress(log=False) as progress:
                    copied.download(progress)
            yield mirror.lazy_path(store.url.key) if lazy else mirror.path(store.url.key)


class _CopiedKeys:
    """The keys that the copy covers, each an object or a folder of them."""

    def __init__(self, store: Store, mirror: Mirror) -> None:
        self._store = store
        self._mirror = mirror
        self._keys: list[str] = []

    def choose(self, models: Collection[str]) -> None:
        key = self._store.url.key
        if not self._cover([key]):
            raise self._nothing_there()
        path = self._mirror.lazy_path(key)
        if path.name == CONFIG_FILE and path.is_file():
            key, path = posixpath.dirname(key), path.parent
            self._cover([key])
        if path.is_file():
            self._cover_companions(key, path)
        elif locate(path)[1] is None:
            self._narrow(key, path, models)
        elif root := posixpath.dirname(key):
            self._cover_surroundings(root, path)

    def download(self, progress: Progress) -> None:
        self._mirror.download(lambda: self._list(self._keys), progress)

    def _list(self, keys: Sequence[str]) -> Objects:
        return {name: entry for key in keys for name, entry in self._store.list(key).items()}

    def _cover(self, keys: Sequence[str]) -> bool:
        objects = self._list(keys)
        self._mirror.outline(objects)
        self._keys += keys
        return bool(objects)

    def _cover_companions(self, key: str, file: Path) -> None:
        """A plan's sidecar, OpenVINO's weights, and the external data that a model file names."""
        self._cover([f"{key}.json", f"{posixpath.splitext(key)[0]}.bin"])
        with suppress(ModelFileError):  # The command will meet the same fault, and report it.
            locations = [posixpath.normpath(each.location) for each in read_declared_signature(file).data_files]
            beside = [each for each in locations if not each.startswith(("/", "../")) and each not in (".", "..")]
            self._cover([posixpath.join(posixpath.dirname(key), each) for each in beside])

    def _cover_surroundings(self, root: str, model: Path) -> None:
        if _may_call_others(model):
            self._cover([root])
        else:
            with suppress(StoreError):  # Rights are often granted for one model's prefix alone.
                self._cover([f"{root}/{SETTINGS_FILE}"])

    def _narrow(self, key: str, repository: Path, models: Collection[str]) -> None:
        present = list_folder(repository).folders
        if unknown := [name for name in models if name not in present]:
            raise RepotoolError(f"{repository} has no model '{unknown[0]}'.", did_you_mean(unknown[0], present))
        if models and not any(_may_call_others(repository / name) for name in models):
            self._keys = [f"{key}/{name}" for name in (*models, *list_folder(repository).files)]

    def _nothing_there(self) -> StoreError:
        url = self._store.url
        if not self._store.has_bucket():
            kind = "container" if url.scheme == "as" else "bucket"
            return StoreError(f"The {kind} {url.base}{url.bucket} does not exist.", "Check its name, and the account.")
        return StoreError(f"{url} holds no objects.", "Check the path; letter case matters.")


def _may_call_others(model: Path) -> bool:
    """True of ensembles, and of Python models that send requests of their own."""
    configs = [*model.glob(CONFIG_FILE), *model.glob("configs/*.pbtxt")]
    signs = [(path, b"ensemble_scheduling") for path in configs]
    signs += [(path, b"InferenceRequest") for path in model.glob("*/*.py")]
    return any(path.is_file() and sign in path.read_bytes() for path, sign in signs)
