"""The files of an export. Each is sealed with a checksum, so that a later export replaces only the unedited."""

import hashlib
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path

from analyzer.export import docker, kserve, kubernetes, packages, prometheus
from analyzer.export.plan import DeploymentPlan
from analyzer.export.text import as_comment
from repotool.errors import RepotoolError
from repotool.files import write_together

_SEAL = "# Written by `repotool export`, which won't overwrite your edits. Checksum "


class Output(StrEnum):
    DOCKER = "docker"
    COMPOSE = "compose"
    KUBERNETES = "kubernetes"
    KSERVE = "kserve"
    ALERTS = "alerts"
    MONITORING = "monitoring"
    ADAPTER = "adapter"
    DOCKERFILE = "dockerfile"


_OUTPUTS: dict[Output, tuple[str, Callable[[DeploymentPlan], str]]] = {
    Output.DOCKER: ("docker-run.sh", docker.docker_run),
    Output.COMPOSE: ("compose.yaml", docker.compose),
    Output.KUBERNETES: ("kubernetes.yaml", kubernetes.kubernetes),
    Output.KSERVE: ("kserve.yaml", kserve.kserve),
    Output.ALERTS: ("alerts.yaml", prometheus.alerts),
    Output.MONITORING: ("monitoring.yaml", prometheus.monitoring),
    Output.ADAPTER: ("prometheus-adapter.yaml", prometheus.adapter),
    Output.DOCKERFILE: ("Dockerfile", packages.dockerfile),
}


def render(plan: DeploymentPlan, output: Output) -> str:
    """Where a file asks for resources, it says what the figures rest on."""
    basis = as_comment(plan.notes) if output in (Output.KUBERNETES, Output.KSERVE) else ""
    return basis + _OUTPUTS[output][1](plan)


def write_all(plan: DeploymentPlan, folder: Path, force: bool) -> list[Path]:
    wanted = [output for output in Output if output is not Output.DOCKERFILE or plan.requirements]
    texts = {folder / _OUTPUTS[output][0]: _sealed(render(plan, output)) for output in wanted}
    if edited := [str(path) for path in texts if path.is_file() and not force and not _is_unedited(path)]:
        raise RepotoolError(
            f"Nothing was written, since these are not as export left them: {', '.join(edited)}.",
            "Choose another --out, or add --force to overwrite them.",
        )
    write_together(texts)
    return list(texts)


def _sealed(text: str) -> str:
    return f"{_SEAL}{hashlib.sha256(text.encode()).hexdigest()[:12]}\n{text}"


def _is_unedited(path: Path) -> bool:
    text = path.read_text(encoding="utf-8-sig", errors="replace")  # Git may have changed the line ends.
    return text == _sealed(text.partition("\n")[2])
