"""The server's side of a run, from two readings of its cumulative statistics."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from perf.clients.base import Client, RefusedError, UnreachableError
from perf.measurement import BatchCost, ServerSide

_COMPUTE_STAGES = ("compute_input", "compute_infer", "compute_output")
# For each model, its counters under flat names; those of a batch size are under (name, size).
Reading = dict[str, Counter[str | tuple[str, int]]]


def read_statistics(client: Client, models: Iterable[str] = ("",)) -> Reading:
    """Empty where the server has no statistics extension, or has gone. A model's versions are added up.

    The empty name stands for all models.
    """
    try:
        entries = [entry for model in models for entry in client.statistics(model).get("model_stats", [])]
    except (RefusedError, UnreachableError):
        return {}
    reading: Reading = defaultdict(Counter)
    for entry in entries:
        counters = reading[entry["name"]]
        # int(), since gRPC's JSON form quotes 64-bit numbers.
        counters.update({key: int(entry.get(key, 0)) for key in ("inference_count", "execution_count")})
        for stage, totals in entry.get("inference_stats", {}).items():
            counters.update({f"{stage}_count": int(totals.get("count", 0)), stage: int(totals.get("ns", 0))})
        for batch in entry.get("batch_stats", []):
            size = int(batch["batch_size"])
            counters["executions", size] += int(batch.get("compute_infer", {}).get("count", 0))
            counters["ns", size] += sum(int(batch.get(stage, {}).get("ns", 0)) for stage in _COMPUTE_STAGES)
    return reading


def server_sides(before: Reading, after: Reading) -> dict[str, ServerSide]:
    """Of each model that answered a request between the readings."""
    changes = {name: counters - before.get(name, Counter()) for name, counters in after.items()}
    return {name: _server_side(change) for name, change in changes.items() if change["success_count"]}


def _server_side(change: Counter[str | tuple[str, int]]) -> ServerSide:
    requests = change["success_count"]
    # Each request is charged its whole batch's time, so the divisor is requests and not executions.
    queue, copy_in, compute, copy_out, total = (
        change[stage] / requests / 1e6 for stage in ("queue", *_COMPUTE_STAGES, "success")
    )
    sizes = sorted(key[1] for key in change if isinstance(key, tuple) and key[0] == "executions")
    return ServerSide(
        requests=requests,
        mean_batch_size=change["inference_count"] / change["execution_count"] if change["execution_count"] else None,
        queue_ms=queue,
        input_ms=copy_in,
        compute_ms=compute,
        output_ms=copy_out,
        total_ms=total,
        cache_hit_ms=change["cache_hit"] / requests / 1e6,
        cache_miss_ms=change["cache_miss"] / requests / 1e6,
        batches={
            size: BatchCost(change["executions", size], change["ns", size] / change["executions", size] / 1e6)
            for size in sizes
        },
    )
