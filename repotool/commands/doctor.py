"""`repotool doctor`: what is installed, and what each missing piece would allow."""

from typing import Annotated

import typer
from rich.text import Text

from repotool import __version__
from repotool.doctor.environment import State, check_environment
from repotool.doctor.probes import ProbeStatus, probe
from repotool.errors import ExitStatus
from repotool.gpus import visible_gpus
from repotool.output.console import show

_STYLES = {State.OK: "green", State.MISSING: "dim", State.WARNING: "yellow", State.BROKEN: "bold red"}
_OUTCOME_STYLES = {ProbeStatus.PASSED: "green", ProbeStatus.FAILED: "bold red"}
_RUNS = {
    "ONNX Runtime": "onnx",
    "TensorRT FP16": "tensorrt-fp16",
    "TensorRT FP8": "tensorrt-fp8",
    "PyTorch": "pytorch",
    "NVML memory": "memory",
}


def doctor(
    run: Annotated[bool, typer.Option("--run", help="Also try each path on the GPU, against the CPU.")] = False,
) -> None:
    """Say what is installed, which device will be used, and what each missing piece would allow.

    Exits with 1 if something that is installed is broken, and with 3 if --run finds no GPU.
    """
    show(f"repotool {__version__}")
    broken = False
    for name, state, detail in check_environment():
        show(Text.assemble((f"{state:<8}", _STYLES[state]), (f"{name:<17}", "bold"), detail))
        broken |= state is State.BROKEN
    status = _try_each_path() if run else ExitStatus.OK
    raise typer.Exit(ExitStatus.FAILED if broken else status)


def _try_each_path() -> ExitStatus:
    if not (gpus := visible_gpus()):
        show("", "There is no GPU, so nothing was run on one.")
        return ExitStatus.INCONCLUSIVE
    show("", f"On GPU 0, {gpus[0].name}:")
    failed = False
    for label, name in _RUNS.items():
        outcome, detail = probe(name)
        show(Text.assemble((f"{outcome:<15}", _OUTCOME_STYLES.get(outcome, "dim")), (f"{label:<15}", "bold"), detail))
        failed |= outcome is ProbeStatus.FAILED
    return ExitStatus.FAILED if failed else ExitStatus.OK
