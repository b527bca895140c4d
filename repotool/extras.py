"""Optional packages, which fail only where they are used."""

import importlib
from typing import Any

from repotool.errors import MissingDependencyError


def install_command(extra: str) -> str:
    return f'pip install ".[{extra}]"'


def require(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingDependencyError(
            f"{purpose} needs {module}, which could not be imported ({error}).",
            f"Run `{install_command(extra)}` in a clone of repotool.",
        ) from error
