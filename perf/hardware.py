"""The machine that a result was measured on."""

import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from repotool.gpus import visible_gpus
from repotool.processes import usable_cores


@dataclass(frozen=True)
class Hardware:
    cpu: str
    cores: int
    gpus: list[str]

    def __str__(self) -> str:
        return f"{self.cores} cores of {self.cpu}, {', '.join(self.gpus) or 'no GPU'}"


def describe_hardware() -> Hardware:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            cpu = match[1].strip()
    return Hardware(cpu, usable_cores(), [gpu.name for gpu in visible_gpus()])
