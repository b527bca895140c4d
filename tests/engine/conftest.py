import json
import signal
from dataclasses import dataclass

import pytest

from repotool.cli import main


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture
def repotool(capfd):
    """The command line, in this process: importing ONNX Runtime for each of many small cases would take longest."""
    handler = signal.getsignal(signal.SIGTERM)

    def run(*arguments, expect=0):
        with pytest.raises(SystemExit) as exited:
            main(list(map(str, arguments)))
        finished = Finished(exited.value.code, *capfd.readouterr())
        assert "error: unexpected" not in finished.stderr, finished.stderr
        assert finished.status == expect, finished.stdout + finished.stderr
        return finished

    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def quantize(repotool, tmp_path):
    """Quantizes to out.onnx, and returns the JSON result."""

    def run(*arguments, expect=0):
        flags = ["-o", tmp_path / "out.onnx", "--force", "--format", "json"]
        return repotool("quantize", *arguments, *flags, expect=expect).json

    return run


@pytest.fixture
def own_cache(tmp_path_factory, monkeypatch):
    """Keeps the default timing cache out of the user's home."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("cache")))
    return folder
