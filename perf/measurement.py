"""What one run under load showed. Whatever was not measured is None."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Latencies:
    """Of the requests that succeeded after the warm-up, in milliseconds, by percentile."""

    samples: int
    latency_ms: dict[str, float | None]
    interval_ms: dict[str, tuple[float, float] | None]  # 95% confidence.
    likely_below_ms: dict[str, float | None]  # The true percentile is below this with 90% confidence.


@dataclass(frozen=True)
class BatchCost:
    executions: int
    mean_ms: float


@dataclass(frozen=True)
class ServerSide:
    """One model's own statistics over a run, its warm-up included. Times are means for a request."""

    requests: int
    mean_batch_size: float | None
    queue_ms: float
    input_ms: float
    compute_ms: float
    output_ms: float
    total_ms: float
    batches: dict[int, BatchCost]
    cache_hit_ms: float | None = None  # Older results lack these two.
    cache_miss_ms: float | None = None


@dataclass(frozen=True)
class GpuUse:
    memory_mib: float | None  # The peak.
    memory_source: str | None
    utilization: float | None  # The mean, from 0 to 1.
    power_watts: float | None


@dataclass(frozen=True)
class GeneratorLoad:
    processes: int
    cpu_share: float  # Of one core, in the busiest process.
    lag_p95_ms: float
    is_bottleneck: bool


@dataclass(frozen=True)
class StreamFigures:
    """Of a language model's answers. Each latency has one sample for a request."""

    ttft: Latencies  # From when the request was due to its first token.
    itl: Latencies  # The mean time for each token after the first chunk.
    longest_gap: Latencies  # Between two chunks.
    output_tokens_per_s: float | None
    mean_prompt_tokens: float | None
    mean_output_tokens: float | None
    goodput_rps: float | None  # Requests that each met every limit. None without limits.
    tokens_counted_by: str | None


@dataclass(frozen=True)
class Measurement(Latencies):
    offered_rps: float | None  # None in a closed loop.
    concurrency: int | None  # None in an open loop.
    throughput_rps: float
    duration_s: float  # Without the warm-up.
    elapsed_s: float  # From the first request to the last answer.
    errors: int
    error_messages: dict[str, int]
    overloaded: bool  # The queue grew, or the run was abandoned.
    generator: GeneratorLoad
    by_model: dict[str, Latencies]
    server: dict[str, ServerSide] = field(default_factory=dict)
    gpu: GpuUse | None = None
    stream: StreamFigures | None = None
    machine_cpu_share: float | None = None  # Of all the cores of the measuring machine.
    drift_ms: tuple[float, float] | None = None  # The median latency early and late, where they are far apart.
    inconclusive: list[str] = field(default_factory=list)  # Why some of these figures should not be relied on.
    # With `offered_rps`, these give the arrivals again. Older results lack them.
    seed: int | None = None
    scheduled_s: float | None = None  # The warm-up included, and the rest of a run that was abandoned.
    warmup_s: float | None = None

    @property
    def gpu_memory_mib(self) -> float | None:
        return self.gpu.memory_mib if self.gpu else None

    @property
    def rate(self) -> float:
        """What was offered, or in a closed loop what was answered."""
        return self.offered_rps or self.throughput_rps
