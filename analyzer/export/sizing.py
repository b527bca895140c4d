"""What a replica needs, and how many a rate needs. Measured where there is an analysis, and estimated otherwise."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from math import ceil

from analyzer.export.evidence import measured_gpus, ran_here
from analyzer.export.metrics import is_timed
from analyzer.export.plan import Size
from analyzer.result import Best, Result
from perf.slo import Metric, Objective
from repotool.config.devices import asks_for_gpu
from repotool.errors import RepotoolError
from repotool.repository import Model
from repotool.repository.folders import folder_bytes
from repotool.units import counted

_SERVER_MIB = {False: 1024, True: 4096}  # Without and with CUDA's libraries.
_PYTHON_INSTANCE_MIB = 256
_LANGUAGE_MODEL_MIB = 16384  # Its weights may come from a hub, where they can't be seen from here.
_LOAD_MIB_PER_SECOND = 10
_DEFAULT_QUEUE_US = 50_000
_SHARE_OF_MEASURED_QUEUE = 0.7
_SHARE_OF_SLO = 0.25


class ReplicaDevice(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    GPU = "gpu"


@dataclass(frozen=True)
class SizeOptions:
    """What the user gave. It comes before what is measured or estimated."""

    device: ReplicaDevice = ReplicaDevice.AUTO
    gpus: int | None = None
    cores: float | None = None
    memory_mib: int | None = None
    rate_rps: float | None = None
    replicas: int | None = None
    max_replicas: int | None = None


def count_gpus(models: Sequence[Model], options: SizeOptions, result: Result | None) -> int:
    """For one replica."""
    neediest = max(models, key=_gpus_needed)
    needed = _gpus_needed(neediest)
    given = 0 if options.device is ReplicaDevice.CPU else options.gpus
    if given is not None:
        if given < needed:
            raise RepotoolError(
                f"'{neediest.name}' needs {counted(needed, 'GPU')}, and a replica would have {given}.",
                "Leave out --device cpu and --gpus, or change its instance_group.",
            )
        return given
    prefers_gpu = result.setup.device == "gpu" if result else any(map(_would_use_gpu, models))
    if needed or options.device is ReplicaDevice.GPU or (prefers_gpu and not all(map(_is_bound_to_cpu, models))):
        return max(1, needed, measured_gpus(result, models) if result else 0)
    return 0


def _gpus_needed(model: Model) -> int:
    listed = [gpu + 1 for group in model.config.instance_group for gpu in group.gpus]
    sharded = 0
    if model.spec.engine and model.versions and (file := model.versions[-1].file):
        with suppress(ValueError, TypeError, AttributeError):  # Those are for validate to report.
            engine = json.loads(file.read_bytes())
            sharded = int(engine.get("tensor_parallel_size", 1)) * int(engine.get("pipeline_parallel_size", 1))
    return max([int(model.spec.needs_gpu or asks_for_gpu(model.config) or model.engine is not None), sharded, *listed])


def _is_bound_to_cpu(model: Model) -> bool:
    groups = model.config.instance_group
    return model.is_ensemble or (bool(groups) and all(group.kind == group.KIND_CPU for group in groups))


def _would_use_gpu(model: Model) -> bool:
    places_itself = any(group.kind == group.KIND_MODEL for group in model.config.instance_group)
    return places_itself or (model.spec.computes_on_gpu and not _is_bound_to_cpu(model))


def choose_size(
    models: Sequence[Model], options: SizeOptions, gpus: int, result: Result | None, objectives: Sequence[Objective]
) -> Size:
    """`result` is one that nothing speaks against."""
    best = result.best if result else None
    rate = options.rate_rps or (result.question.rate_rps if result else None)
    replicas = options.replicas or (ceil(rate / best.max_rate_rps) if rate and best else 1)
    # A sequence's state is lost with the replica that holds it, so none is removed unless the user asks.
    is_stateful = any(model.config.HasField("sequence_batching") for model in models)
    is_fixed = is_stateful or not all(map(is_timed, models))
    most = options.max_replicas or (replicas if is_fixed else max(2 * replicas, replicas + 2))
    if most < replicas:
        raise RepotoolError(f"--max-replicas {most} is fewer than the {replicas} replicas to run.", "Raise it.")
    has_language_model = any(model.engine for model in models)
    weights_mib = {model.name: sum(folder_bytes(each.folder) for each in model.versions) / 2**20 for model in models}
    memory_mib = _SERVER_MIB[bool(gpus)] + (_LANGUAGE_MODEL_MIB if has_language_model else 0)
    memory_mib += sum(_memory_mib(model, weights_mib[model.name]) for model in models)
    return Size(
        gpus=gpus,
        cores=options.cores or (_measured_cores(result) if result else None) or 2,
        memory_mib=options.memory_mib or 512 * ceil(memory_mib / 512),
        replicas=replicas,
        max_replicas=most,
        queue_target_us=_queue_target_us(models, best, objectives),
        load_seconds=(1800 if has_language_model else 300) + ceil(sum(weights_mib.values()) / _LOAD_MIB_PER_SECOND),
        capacity_rps=best.max_rate_rps if best else None,
        gpu_memory_mib=best.gpu_memory_mib if best and gpus else None,
    )


def _memory_mib(model: Model, weights_mib: float) -> int:
    """A copy of the weights for each instance, and one more while they load."""
    default = model.spec.default_cpu_instances
    instances = sum(group.count or default for group in model.config.instance_group) or default
    copies = 1 if model.spec.needs_gpu else instances + 1
    return ceil(weights_mib * copies) + (_PYTHON_INSTANCE_MIB * instances if model.spec.runs_script else 0)


def _measured_cores(result: Result) -> int | None:
    """On a CPU the rate holds for as many cores as it was measured with; on a GPU, for as many as were busy."""
    if not (ran_here(result) and result.best):
        return None
    cores, busy = result.setup.hardware.cores, result.best.run.machine_cpu_share
    return cores if result.setup.device == "cpu" else min(cores, ceil(busy * cores) + 1) if busy else None


def _queue_target_us(models: Sequence[Model], best: Best | None, objectives: Sequence[Objective]) -> int:
    """Always above the batcher's delay: an idle replica waits that long too, and no added one would shorten it."""
    delay_us = max(model.config.dynamic_batching.max_queue_delay_microseconds for model in models)
    queued = {model.name for model in models if not model.is_ensemble}
    sides = [side for name, side in best.run.server.items() if name in queued and side.requests] if best else []
    if sides:
        at_limit_us = 1e3 * sum(side.queue_ms * side.requests for side in sides) / sum(side.requests for side in sides)
        return ceil(max(_SHARE_OF_MEASURED_QUEUE * at_limit_us, 1.25 * delay_us + 500))
    limits_us = [1e3 * each.limit_ms for each in objectives if each.metric is not Metric.ITL]
    allowance_us = _SHARE_OF_SLO * min(limits_us) if limits_us else _DEFAULT_QUEUE_US
    return ceil(float(delay_us + allowance_us))


def sizing_notes(models: Sequence[Model], options: SizeOptions, size: Size, result: Result | None) -> Iterator[str]:
    if not options.memory_mib:
        is_guess = any(model.engine for model in models)
        basis = "a flat guess for a language model" if is_guess else "estimated from the weights"
        yield f"The {size.memory_mib} MiB of memory are {basis}, not measured; --memory sets it."
    if result is None or result.best is None:
        return
    slo = f" within {result.question.describe_slo()}" if result.question.objectives else ", at any latency"
    where = str(result.setup.hardware) if ran_here(result) else f"a remote server's {result.setup.device.upper()}"
    yield f"One replica held {size.capacity_rps:.4g} requests/s{slo}: measured on {result.setup.server}, {where}."
    if result.setup.target == "embedded":
        yield "That was the embedded server. Confirm it on Triton itself with `repotool analyze --target`."
    if not ran_here(result):
        yield "The analysis doesn't know that server's cores and GPUs: match them with --cpus and --gpus."
    elif options.cores and options.cores < (_measured_cores(result) or 0):
        yield f"--cpus {options.cores:g} is less than the analysis used, so a replica may hold less."
    if others := [model.name for model in models if model.name not in {*result.best.configs, *result.question.shares}]:
        yield f"The analysis sent no traffic to {', '.join(others)}, so the replicas leave no room for any."
