"""What every search asks of the configs that it may try."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from analyzer.candidate import Candidate
from analyzer.tuning.cost_table import CostTable
from perf.measurement import Measurement


@dataclass(frozen=True)
class Narrowing:
    """The values that the user allows, where they name any."""

    instances: Sequence[int] = ()
    threads: Sequence[int] = ()
    max_batch_sizes: Sequence[int] = ()
    queue_delays_us: Sequence[int] = ()
    preferred_sizes: Sequence[tuple[int, ...]] = ()

    @property
    def of_batching(self) -> bool:
        return bool(self.max_batch_sizes or self.queue_delays_us or self.preferred_sizes)

    @property
    def is_whole_grid(self) -> bool:
        return all((self.instances, self.max_batch_sizes, self.queue_delays_us, self.preferred_sizes))


@dataclass(frozen=True)
class Lead:
    """What is known when the sweep is planned."""

    candidates: Sequence[Candidate]  # The best of each placement, the leader first.
    run: Measurement  # The leader's latest.
    latency_ms: float  # What a request may take.
    bottleneck: str | None = None
    table: CostTable | None = None  # The bottleneck's.


class Space(Protocol):
    @property
    def own(self) -> Candidate: ...

    @property
    def unbatched(self) -> Candidate | None: ...

    def start(self) -> Candidate:
        """A plain config that is allowed, for a search that has no simulator to choose one."""

    def allows(self, candidate: Candidate) -> bool: ...

    def around(self, lead: Lead, *, only_given: bool) -> list[Candidate]:
        """The leader with its settings varied, the nearest first. `only_given` keeps to the values the user gave."""

    def grid(self, lead: Lead) -> list[Candidate]: ...

    def complexity(self, candidate: Candidate) -> tuple[int, ...]:
        """Among configs that are tied, the least wins."""

    def cost(self, candidate: Candidate) -> tuple[int, ...]:
        """What a config takes of its machine."""

    def sizes(self, candidate: Candidate) -> tuple[float, ...]:
        """A config needs at least the memory of one that is no larger in any of these."""

    def saturating(self, candidate: Candidate) -> int:
        """Enough requests in flight for a full batch on each instance, and another waiting."""

    def instances(self, candidate: Candidate) -> dict[str, int]: ...
