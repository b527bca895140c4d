"""Running TensorRT in a child process, so that Ctrl-C stops it at once and a crash in it is only an error."""

import json
import signal
import subprocess
import sys
import tempfile
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from repotool.engine.toolchain import Toolchain
from repotool.errors import RepotoolError
from repotool.formats.sidecar import tensor_from_json
from repotool.formats.signature import ModelTensor, Profile
from repotool.output.progress import Progress
from repotool.processes import child_environment


@dataclass(frozen=True)
class EngineTensors:
    inputs: tuple[ModelTensor, ...]
    outputs: tuple[ModelTensor, ...]


@dataclass(frozen=True)
class Builder:
    toolchain: Toolchain
    profile: Profile
    source: Path  # For messages.
    workspace: int | None
    timing_cache: Path | None
    progress: Progress

    def check(self, onnx: Path) -> None:
        """Only parse, which finds an unsupported operator in seconds."""
        self._run(onnx, None)

    def build(self, onnx: Path, plan: Path) -> EngineTensors:
        result = self._run(onnx, plan)
        return EngineTensors(*(tuple(map(tensor_from_json, result[side])) for side in ("inputs", "outputs")))

    def _run(self, onnx: Path, plan: Path | None) -> dict[str, Any]:
        job = {
            "module": self.toolchain.module,
            "capabilities": self.toolchain.capabilities,
            "source": self.source,
            "onnx": onnx,
            "plan": plan,
            "profile": {name: astuple(shapes) for name, shapes in self.profile.items()},
            "workspace": self.workspace,
            "timing_cache": self.timing_cache,
        }
        command = [sys.executable, "-P", "-m", "repotool.engine.build_worker"]
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            with subprocess.Popen(command, text=True, env=child_environment(), **pipes) as worker:
                try:
                    result = self._converse(worker, job)
                finally:
                    worker.kill()
            if result is not None:
                return result
            log.seek(0)
            raise self._crash(worker.returncode, log.read())

    def _converse(self, worker: "subprocess.Popen[str]", job: dict[str, Any]) -> dict[str, Any] | None:
        assert worker.stdin and worker.stdout
        json.dump(job, worker.stdin, default=str)
        worker.stdin.close()
        for line in worker.stdout:
            event: dict[str, Any] = json.loads(line)
            if event["event"] == "error":
                raise RepotoolError(event["cause"], event["help"])
            if event["event"] == "done":
                return event
            self.progress.update(event["step"], event["done"], event["total"])
        worker.wait()
        return None

    def _crash(self, status: int, log: str) -> RepotoolError:
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        last_words = log.strip().rpartition("\n")[2]
        return RepotoolError(
            f"{self.toolchain.runtime.label} stopped while it worked on {self.source} ({how}). {last_words}".rstrip(),
            "Nothing was installed. If memory ran out, lower --max-shapes or --workspace; else see `repotool doctor`.",
        )
