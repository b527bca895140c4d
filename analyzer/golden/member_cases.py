"""The requests that an ensemble's cases become by the time they reach one of its members."""

from collections.abc import Iterator, Mapping
from functools import cache

from analyzer.checks.server import ModelServer
from analyzer.golden.cases import Case, CaseStep, Goldens
from analyzer.golden.playing import play_alone
from perf.members import Ensembles
from perf.workload import Tensors


def cases_reaching(server: ModelServer, member: str, callers: Mapping[str, Goldens]) -> Iterator[Case]:
    """Streams and sequences are left out."""
    needs, serve = server.selection.needs, cache(server.serve)

    def infer(name: str, version: str, inputs: Tensors) -> Tensors | None:
        [answer] = play_alone(serve(name), Case("", [CaseStep(inputs)], version))
        return next(iter(answer.responses), None)

    ensembles = Ensembles(lambda name: needs[name][0].config, infer)
    for name, goldens in callers.items():
        if not any(each.name == member for each in needs[name]):
            continue
        interfaces = [serve(each.name).interface for each in needs[name] if each.name in needs]
        if len(interfaces) < len(needs[name]) or any(each.stateful or each.decoupled for each in interfaces):
            continue
        for case in (case for case in goldens.cases if not case.version):
            for number, inputs in enumerate(ensembles.follow(name, member, case.steps[0].inputs), 1):
                again = f", call {number}" if number > 1 else ""
                yield Case(f"{name}: {case.name}{again}", [CaseStep(inputs)], in_load=case.in_load)
