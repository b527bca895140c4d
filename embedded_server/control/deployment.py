"""Bringing one version of a model up and down. Whatever is slow or can fail comes before the swap, in `prepare`."""

import asyncio
import logging
import time
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

from embedded_server.backends.interface import Host, Instance, ModelSource, Placement
from embedded_server.backends.registry import can_use_gpu, find_backend
from embedded_server.control.catalog import Catalog
from embedded_server.control.folders import Stamp, Upload
from embedded_server.control.placement import place_groups, placements
from embedded_server.options import ServerOptions
from embedded_server.scheduling.cache import ResponseCache
from embedded_server.scheduling.ensemble import EnsembleScheduler
from embedded_server.scheduling.model import ServedModel
from embedded_server.scheduling.scheduler import DynamicScheduler, Scheduler
from embedded_server.scheduling.sequence import SequenceScheduler
from embedded_server.scheduling.sequence_inputs import SequenceInputs
from embedded_server.scheduling.statistics import Statistics
from embedded_server.scheduling.warmup import warm_up
from embedded_server.scheduling.worker import Worker
from repotool.backends import backend_spec
from repotool.config import ModelConfig, copy_config, normalized
from repotool.config.devices import leaves_device_open
from repotool.extras import unused_gpu_notice

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServerContext:
    """What all the models of one server share."""

    options: ServerOptions
    gpu_count: int
    host: Host
    catalog: Catalog
    cache: ResponseCache | None


@dataclass(eq=False)
class Deployment:
    source: ModelSource
    files: Stamp
    upload: Upload | None  # Kept, so that its files outlive the instances.
    workers: list[Worker] = field(default_factory=list)
    passive: list[Worker] = field(default_factory=list)
    labels: dict[str, list[str]] = field(default_factory=dict)
    sequence_inputs: SequenceInputs | None = None
    load_seconds: float = 0.0

    async def prepare(self, previous: "Deployment | None", context: ServerContext) -> None:
        """Load and warm up the instances, but for those that `previous` can hand over. It goes on serving meanwhile."""
        started = time.monotonic()
        await asyncio.to_thread(self._read_files, context)
        spare = (
            list(previous.workers) if previous and previous._instance_identity() == self._instance_identity() else []
        )
        for placement, passive in placements(self.source.config):
            worker = next((each for each in spare if replace(each.placement, name=placement.name) == placement), None)
            if worker:
                spare.remove(worker)
            else:
                worker = Worker(placement, partial(_load_instance, self.source, placement, context.host))
            self.workers.append(worker)
            self.passive += [worker] if passive else []
        loads = [asyncio.wrap_future(worker.loaded) for worker in self.workers]
        for outcome in await asyncio.gather(*loads, return_exceptions=True):
            if outcome is not None:
                raise outcome
        self.load_seconds = time.monotonic() - started

    def is_same_as(self, other: "Deployment") -> bool:
        """Whether the other's scheduler, with its queue and its sequences, can simply stay."""
        return self.workers == other.workers and self._identity("version_policy") == other._identity("version_policy")

    def start(self, config: ModelConfig, context: ServerContext) -> ServedModel:
        """`config` is the source's, but that an ensemble is decoupled if a member is."""
        statistics, decoupled = Statistics(), config.model_transaction_policy.decoupled
        active = [worker for worker in self.workers if worker not in self.passive]
        scheduler: Scheduler
        if config.HasField("ensemble_scheduling"):
            scheduler = EnsembleScheduler(config, context.catalog.find, statistics, decoupled)
        elif self.sequence_inputs:
            scheduler = SequenceScheduler(config, self.sequence_inputs, active, statistics)
        else:
            scheduler = DynamicScheduler(config, active, statistics)
        return ServedModel(
            config,
            str(self.source.version),
            scheduler,
            statistics,
            context.options.limits.queued_bytes,
            context.cache if config.response_cache.enable and not decoupled else None,
            self.load_seconds,
        )

    async def close(self, successor: "Deployment | None") -> None:
        """Close the instances that this doesn't share with the deployment that stays."""
        own = [worker for worker in self.workers if not successor or worker not in successor.workers]
        await asyncio.gather(*[asyncio.wrap_future(worker.close()) for worker in own])

    def _read_files(self, context: ServerContext) -> None:
        config, folder = self.source.config, self.source.folder
        if not config.HasField("ensemble_scheduling"):
            backend = find_backend(config)
            if context.options.auto_complete:
                config = normalized(backend.complete_config(self.source))
            gpu_count = context.gpu_count
            if gpu_count and leaves_device_open(config) and not can_use_gpu(backend):
                _log.warning("%s", unused_gpu_notice(config.name))
                gpu_count = 0
            config = place_groups(config, context.options.device, gpu_count)
            self.source = ModelSource(config, folder, self.source.version)
        self.labels = {
            out.name: _read_labels(folder / out.label_filename.lstrip("/"))
            for out in config.output
            if out.label_filename
        }
        if config.HasField("sequence_batching"):
            self.sequence_inputs = SequenceInputs(config, folder)

    def _identity(
        self, *ignored_fields: Literal["version_policy", "instance_group", "dynamic_batching", "response_cache"]
    ) -> Hashable:
        config = copy_config(self.source.config)
        for name in ignored_fields:
            config.ClearField(name)
        return self.files, config.SerializeToString(deterministic=True)

    def _instance_identity(self) -> Hashable:
        """Equal where an instance loaded for one deployment is just what the other would load."""
        config = self.source.config
        if backend_spec(config.backend).runs_script:  # Its code is shown the whole config.
            return self._identity("version_policy", "instance_group")
        alone = len(placements(config)) == 1  # An instance with company uses its cores differently.
        return alone, self._identity("version_policy", "instance_group", "dynamic_batching", "response_cache")


def _load_instance(source: ModelSource, placement: Placement, host: Host) -> Instance:
    instance = find_backend(source.config).load(source, placement, host)
    try:
        warm_up(instance, source)
    except Exception:
        instance.close()
        raise
    return instance


def _read_labels(path: Path) -> list[str]:
    """A line for each class. As in Triton, every byte but the LF reaches the client, a carriage return too."""
    return path.read_bytes().decode(errors="surrogateescape").split("\n")
