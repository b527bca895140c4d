"""The models that the baseline serves and the candidate does not. Their goldens have gone with them."""

from collections.abc import Collection, Iterator
from contextlib import closing

from analyzer.checks.result import Check, CheckStatus
from analyzer.checks.server import ModelServer
from analyzer.gate.baseline import Baseline
from analyzer.gate.options import GateCheck
from perf.clients import open_client
from perf.clients.base import RefusedError


def check_removals(baseline: Baseline, server: ModelServer, removed: Collection[str]) -> Iterator[Check]:
    if not server.selection.is_whole or baseline.selection is None:
        return
    if baseline.target.endpoint:
        try:
            with closing(open_client(baseline.target.endpoint)) as client:
                before = {entry["name"] for entry in client.repository_index() if entry.get("state") == "READY"}
        except RefusedError:
            yield Check("", GateCheck.CONTRACT, CheckStatus.SKIPPED, f"{baseline.name} does not list its models")
            return
        gone = {name for name in before if not server.is_ready(name)}
    else:
        gone = baseline.selection.needs.keys() - server.selection.needs.keys() - set(server.selection.excluded)
    for name in sorted(gone):
        if name in removed:
            yield Check(name, GateCheck.CONTRACT, CheckStatus.SKIPPED, "it is removed, as asked")
        else:
            help = f"If no client asks for it any more, add --removed {name}, or list it under `removed` in [gate]."
            yield Check(name, GateCheck.CONTRACT, CheckStatus.FAILED, f"it is gone, and {baseline.name} has it", [help])
