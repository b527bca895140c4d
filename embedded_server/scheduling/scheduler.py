"""What every scheduler offers, and the one for models without sequences."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

from embedded_server.errors import ErrorStatus, ServerError
from embedded_server.messages import Request
from embedded_server.scheduling.dispatch import Dispatcher, answer, reject
from embedded_server.scheduling.policy import BatchingPolicy
from embedded_server.scheduling.queue import Ticket
from embedded_server.scheduling.settings import BatchSettings
from embedded_server.scheduling.statistics import Statistics
from embedded_server.scheduling.worker import Worker
from repotool.config import ModelConfig


class Scheduler(Protocol):
    """Used on the event loop only."""

    @property
    def pending(self) -> int:
        """Requests that have not started to execute."""

    def enqueue(self, request: Request) -> None:
        """Take an admitted request, and see that it gets a final response. Or refuse it, by raising ServerError."""

    def stop_waiting(self) -> None:
        """Clients are gone, so wait no longer for batches to fill, or for sequences to go on."""

    def close(self) -> None:
        """No request will follow. Finish those held, then let the workers go."""


class DynamicScheduler(Dispatcher):
    """The dynamic batcher; or, where the config has none, a plain queue in front of the instances."""

    def __init__(self, config: ModelConfig, workers: Sequence[Worker], statistics: Statistics) -> None:
        policy = BatchingPolicy[Request](BatchSettings.from_config(config, len(workers)))
        super().__init__(
            policy, workers, partial(answer, statistics=statistics), partial(reject, statistics=statistics)
        )

    def enqueue(self, request: Request) -> None:
        ticket = Ticket(request, request.rows, request.shape_key, request.priority, request.timeout_us / 1e6)
        if not self.add(ticket):
            raise ServerError(ErrorStatus.UNAVAILABLE, "Exceeds maximum queue size")
