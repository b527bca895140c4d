"""Replaces a model's versions under load. The new ones are warm before they take over, or nothing changes."""

import asyncio
import logging
from collections.abc import Sequence

from embedded_server.backends.interface import ModelSource
from embedded_server.control.deployment import Deployment, ServerContext
from embedded_server.control.entry import ModelEntry
from embedded_server.control.folders import stamp_version
from embedded_server.scheduling.model import ServedModel
from repotool.config import ModelConfig, copy_config

_log = logging.getLogger(__name__)


class Swapper:
    def __init__(self, context: ServerContext) -> None:
        self._catalog = context.catalog
        self._context = context
        self._retiring: set[asyncio.Task[None]] = set()

    async def prepare(self, current: ModelEntry, wanted: ModelEntry) -> dict[int, Deployment]:
        """Every version that `wanted` serves, or none: after a failure, nothing new stays loaded."""
        folder = wanted.model.folder
        prepared: dict[int, Deployment] = {}
        try:
            for version in wanted.model.versions:
                source = ModelSource(version.config, folder, version.number)
                files = stamp_version(wanted.stamp, folder, version.number)
                deployment = prepared[version.number] = Deployment(source, files, wanted.origin.upload)
                await deployment.prepare(current.deployment(version.number), self._context)
        except Exception:
            await asyncio.gather(*[each.close(current.deployment(number)) for number, each in prepared.items()])
            raise
        return prepared

    def swap(self, entry: ModelEntry, prepared: dict[int, Deployment]) -> None:
        """Never waits, so each request finds either the old versions or the new. The old finish what they hold."""
        name = entry.model.name
        old, entry.versions = entry.versions, {}
        streams = any(member.decoupled for each in entry.members for member in self._catalog.served(each)[-1:])
        for number, deployment in prepared.items():
            config = deployment.source.config
            if entry.members:  # Triton sets this for an ensemble, whatever its config says.
                config = copy_config(config)
                config.model_transaction_policy.decoupled = streams
            decoupled = config.model_transaction_policy.decoupled
            if number in old and deployment.is_same_as(old[number][0]) and old[number][1].decoupled == decoupled:
                served = old.pop(number)[1]
                served.config = config
            else:
                served = deployment.start(config, self._context)
                _log.info("Loaded '%s' version %d in %.2f s.", name, number, deployment.load_seconds)
            served.labels = {**self._inherited_labels(config), **deployment.labels}
            entry.versions[number] = deployment, served
        self._catalog.publish(name, [served for _, served in entry.versions.values()])
        for number, (deployment, served) in old.items():
            served.scheduler.close()
            task = asyncio.create_task(_retire(deployment, served, prepared.get(number)))
            self._retiring.add(task)
            task.add_done_callback(self._retiring.discard)

    def _inherited_labels(self, config: ModelConfig) -> dict[str, Sequence[str]]:
        """An ensemble's output has the labels of the member's output that feeds it."""
        return {
            tensor: member.labels[output]
            for step in config.ensemble_scheduling.step
            for member in self._catalog.served(step.model_name)[-1:]
            for output, tensor in step.output_map.items()
            if output in member.labels
        }

    async def retired(self, timeout: float | None = None) -> None:
        """Wait until the versions swapped out so far have closed."""
        if self._retiring:
            await asyncio.wait(self._retiring, timeout=timeout)


async def _retire(deployment: Deployment, served: ServedModel, successor: Deployment | None) -> None:
    await served.drained()
    await deployment.close(successor)
