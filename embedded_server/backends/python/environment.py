"""Which interpreter runs a model: the server's, or the one in the config's EXECUTION_ENV_PATH."""

import logging
import subprocess
import sys
import tarfile
import tempfile
import threading
from functools import cache
from pathlib import Path

from embedded_server.backends.interface import ModelSource
from repotool.config.schema import parameter
from repotool.errors import RepotoolError

_log = logging.getLogger(__name__)
_unpacking = threading.Lock()
_IS_RECENT = "import sys; sys.exit(sys.version_info < (3, 11))"


def find_interpreter(source: ModelSource) -> str:
    """An environment that is absent or too old is passed over: most exist only beside one deployment."""
    setting = parameter(source.config, "EXECUTION_ENV_PATH")
    if not setting:
        return sys.executable
    path = Path(setting.replace("$$TRITON_MODEL_DIRECTORY", str(source.folder))).absolute()
    if path.is_file():
        with _unpacking:
            path = Path(_unpack(path.resolve(), path.stat().st_mtime_ns).name)
    python = path / "bin" / "python"
    if _is_usable(python):
        return str(python)
    _log.warning(
        "model '%s': EXECUTION_ENV_PATH %s holds no working Python 3.11 or later, so the server's own is used",
        source.config.name,
        setting,
    )
    return sys.executable


def _is_usable(python: Path) -> bool:
    try:
        return subprocess.run([python, "-c", _IS_RECENT], capture_output=True, timeout=60).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


@cache
def _unpack(archive: Path, modified_ns: int) -> tempfile.TemporaryDirectory[str]:
    """Once for all the models that share it. The cache keeps the folder until the server exits."""
    folder = tempfile.TemporaryDirectory(prefix="repotool-environment-")
    try:
        with tarfile.open(archive) as packed:
            packed.extractall(folder.name, filter="tar")
    except (OSError, EOFError, tarfile.TarError) as error:
        folder.cleanup()
        raise RepotoolError(f"{archive} could not be unpacked ({error}).", "Make it with conda-pack.") from error
    return folder
