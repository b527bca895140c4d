"""What an analysis is asked."""

from dataclasses import dataclass

from perf.slo import Objective


@dataclass(frozen=True)
class Question:
    """With no objectives, it is the lowest p95 at `rate_rps`, or without that the highest throughput."""

    shares: dict[str, float]  # Of the traffic, for each model that gets any. They add up to 1.
    objectives: list[Objective]
    rate_rps: float | None = None  # With objectives, asks for the cheapest config that carries this.
    max_gpu_memory_mib: float | None = None

    @property
    def wants_lowest_latency(self) -> bool:
        return self.rate_rps is not None and not self.objectives

    @property
    def tightest_limit_ms(self) -> float | None:
        return min((objective.limit_ms for objective in self.objectives), default=None)

    def describe_slo(self) -> str:
        if len(self.shares) == 1:
            return " and ".join(map(str, self.objectives))
        return ", ".join(f"{objective.model} {objective}" for objective in self.objectives)
