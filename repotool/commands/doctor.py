"""`repotool doctor`: what is installed, and what each missing piece would allow."""

import typer
from rich.text import Text

from repotool import __version__
from repotool.environment import State, check_environment
from repotool.errors import ExitStatus
from repotool.output.console import show

_STYLES = {State.OK: "green", State.MISSING: "dim", State.WARNING: "yellow", State.BROKEN: "bold red"}


def doctor() -> None:
    """Say what is installed, which device will be used, and what each missing piece would allow.

    Exits with 1 if something that is installed is broken.
    """
    show(f"repotool {__version__}")
    broken = False
    for name, state, detail in check_environment():
        show(Text.assemble((f"{state:<8}", _STYLES[state]), (f"{name:<17}", "bold"), detail))
        broken |= state is State.BROKEN
    raise typer.Exit(ExitStatus.FAILED if broken else ExitStatus.OK)
