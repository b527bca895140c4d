"""Optional packages, which fail only where they are used."""

import importlib
import json
import shlex
from typing import Any

from repotool.errors import MissingDependencyError


def cuda_major() -> int:
    """Of the libraries that suit this machine's driver."""
    from repotool.gpus import installed_driver  # Slow to load, and needed only for a message.

    driver = installed_driver()
    return 12 if driver and driver.cuda[0] < 13 else 13


def install_command(extra: str) -> str:
    source = _source()
    extra = "gpu-cu12" if extra == "gpu" and cuda_major() == 12 else extra
    return f"pip install {shlex.quote(f'repotool[{extra}] @ {source}')}" if source else f'pip install ".[{extra}]"'


def install_advice(extra: str) -> str:
    return f"Run `{install_command(extra)}`{'' if _source() else ' in a clone of repotool'}."


def unused_gpu_notice(model: str) -> str:
    return (
        f"'{model}' runs on the CPU, since its library can't use the GPU as installed. `repotool doctor` says why; "
        f"for ONNX, run `{install_command('gpu')}`."
    )


def _source() -> str | None:
    """The wheel or the git URL that repotool was installed from (PEP 610). None for a clone."""
    import importlib.metadata  # Slow to load, and needed only for a message.

    try:
        origin = json.loads(importlib.metadata.distribution("repotool").read_text("direct_url.json") or "{}")
    except importlib.metadata.PackageNotFoundError:
        return None
    if checkout := origin.get("vcs_info"):
        return f"{checkout['vcs']}+{origin['url']}@{checkout['commit_id']}"
    return str(origin["url"]) if "archive_info" in origin else None


def require(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingDependencyError(
            f"{purpose} needs {module}, which could not be imported ({error}).",
            install_advice(extra),
        ) from error
