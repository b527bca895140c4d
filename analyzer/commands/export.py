"""`repotool export`."""

from math import ceil, isfinite
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from analyzer.export.outputs import Output, render, write_all
from analyzer.export.plan import DeploymentPlan
from analyzer.export.planning import ExportOptions, make_plan
from analyzer.export.sizing import ReplicaDevice, SizeOptions
from perf.commands import options
from repotool.cloud import local_repository
from repotool.errors import RepotoolError
from repotool.output.console import stderr, stdout
from repotool.output.progress import show_step
from repotool.units import counted, parse_size
from repotool.validate.reports import printable

_DEFAULT_OUT = "repotool-deploy"


def export(
    repo: Annotated[str, Argument(metavar="REPO", help="A repository or one model's folder, by path or URL.")],
    model: Annotated[list[str] | None, Option(help="Serve only this, and what it calls. Repeatable.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help=f"For the files. [default: {_DEFAULT_OUT}]")] = None,
    output: Annotated[Output | None, Option("--format", help="Print this one, and write no files.")] = None,
    analysis: Annotated[
        Path | None, Option(metavar="DIR", help="What analyze wrote. [default: where it writes by default]")
    ] = None,
    rate: Annotated[float | None, Option(help="Run enough replicas for these requests/s.")] = None,
    replicas: Annotated[int | None, Option(min=1, max=10_000, help="Run this many, in place of --rate.")] = None,
    max_replicas: Annotated[int | None, Option(min=1, max=100_000, help="The autoscaler's ceiling.")] = None,
    slo_p50: options.SloP50 = None,
    slo_p95: options.SloP95 = None,
    slo_p99: options.SloP99 = None,
    device: Annotated[ReplicaDevice, Option(help="What the replicas run on.")] = ReplicaDevice.AUTO,
    gpus: Annotated[int | None, Option(min=1, max=1024, help="For each replica.")] = None,
    cpus: Annotated[float | None, Option(help="Cores for each replica.")] = None,
    memory: Annotated[str | None, Option(metavar="SIZE", help="For each replica, such as 8GiB.")] = None,
    triton_release: Annotated[
        str | None, Option(metavar="YY.MM", help="The image's release. [default: the newest that fits]")
    ] = None,
    image: Annotated[str | None, Option(metavar="NAME:TAG", help="An image of your own.")] = None,
    storage: Annotated[
        str | None, Option(metavar="URL", help="Where a cluster finds the repository: pvc://CLAIM/FOLDER, s3://...")
    ] = None,
    name: Annotated[str | None, Option(help="Of the deployment. [default: from the model or repository]")] = None,
    namespace: Annotated[str | None, Option(help="In Kubernetes.")] = None,
    force: Annotated[
        bool, Option("--force", help="Overwrite edited files, and size from another device's or config's analysis.")
    ] = False,
) -> None:
    """Write what runs a repository on Triton: Docker, Compose, Kubernetes, KServe, and Prometheus alerts."""
    for flag, value, least in (("--rate", rate, 1e-6), ("--cpus", cpus, 0.001)):
        if value is not None and not (isfinite(value) and least <= value < 1e9):
            raise RepotoolError(f"{flag} {value:g} is out of range.", "Give a positive number.")
    clashes = {
        "--rate and --replicas": rate and replicas,
        "--gpus and --device cpu": gpus and device is ReplicaDevice.CPU,
        "--out and --format, which prints,": out and output,
    }
    for flags, clash in clashes.items():
        if clash:
            raise RepotoolError(f"{flags} can't go together.", "Leave one out.")

    memory_mib = max(1, ceil(parse_size(memory, "--memory") / (1 << 20))) if memory else None
    sizing = SizeOptions(device, gpus, cpus, memory_mib, rate, replicas, max_replicas)
    slo = {"p50": slo_p50 or [], "p95": slo_p95 or [], "p99": slo_p99 or []}
    export_options = ExportOptions(
        repo, model or (), analysis, sizing, slo, name, namespace, image, triton_release, storage, force
    )
    with local_repository(repo, lazy=True) as path, show_step("Reading the repository"):
        plan = make_plan(path, export_options)
    for note in plan.notes:
        stderr.print(printable(f"note: {note}"))
    if output:
        print(render(plan, output), end="")
        return
    paths = write_all(plan, _choose_out(out, plan), force)
    stdout.print(_describe(plan))
    stdout.print(*(printable(f"Wrote {path}") for path in paths), sep="\n")


def _choose_out(out: Path | None, plan: DeploymentPlan) -> Path:
    """Triton takes every folder in a repository for a model."""
    root = Path(plan.source) if isinstance(plan.source, str) and not plan.only else None
    if out is None:
        return (root.parent if root and Path.cwd().is_relative_to(root) else Path()) / _DEFAULT_OUT
    if root and out.resolve().parent == root:
        raise RepotoolError(f"Triton would take {out} for a model, and fail to start.", "Give an --out outside REPO.")
    return out


def _describe(plan: DeploymentPlan) -> str:
    size = plan.size
    count = counted(size.replicas, "replica")
    if plan.autoscales:
        count += f", up to {size.max_replicas}"
    gpus = counted(size.gpus, "GPU") if size.gpus else "no GPU"
    return f"{plan.name}: {count}, each with {gpus}, {size.cores:g} cores and {size.memory_mib} MiB, from {plan.image}"
