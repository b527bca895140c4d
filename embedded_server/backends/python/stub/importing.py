"""Importing a `model.py` as Triton does: as `VERSION.model`, with its own folder and the model's on `sys.path`."""

import importlib
import sys
from importlib import machinery
from pathlib import Path
from typing import Any

from embedded_server.backends.python import importable
from embedded_server.backends.python.stub.errors import TritonModelException

# Top-level packages of this project, which on Triton could not hide a model's own modules.
_OUR_PACKAGES = ("analyzer", "perf", "benchmarks", "tests")


class _LoaderWithoutCache(machinery.SourceFileLoader):
    """A `__pycache__` would change the user's repository, and a polling server would load the model again."""

    def set_data(self, path: str, data: Any, *, _mode: int = 0o666) -> None:
        return


class _ModelFinder:
    def __init__(self, version_folder: Path) -> None:
        self._root = version_folder.parent
        self.folders = [str(version_folder), str(self._root)]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> machinery.ModuleSpec | None:
        return machinery.PathFinder.find_spec(name, self.folders) if name in _OUR_PACKAGES else None

    def path_hook(self, folder: str) -> machinery.FileFinder:
        if not Path(folder).is_relative_to(self._root) or not Path(folder).is_dir():
            raise ImportError("not a folder of the model")
        return machinery.FileFinder(
            folder,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (_LoaderWithoutCache, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )


def import_model_class(version_folder: Path, file: Path) -> Any:
    finder = _ModelFinder(version_folder)
    sys.meta_path.insert(0, finder)
    sys.path_hooks.insert(0, finder.path_hook)
    sys.path += [*finder.folders, *importable.__path__]
    # Older models import the bindings under this name.
    sys.modules["c_python_backend_utils"] = importlib.import_module("triton_python_backend_utils")
    module = importlib.import_module(".".join(file.relative_to(version_folder.parent).with_suffix("").parts))
    if not hasattr(module, "TritonPythonModel"):
        raise TritonModelException(f"{file} defines no class TritonPythonModel.")
    return module.TritonPythonModel
