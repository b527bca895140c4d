"""The requests that an ensemble's cases become by the time they reach one of its members."""

from collections.abc import Iterator, Mapping
from functools import cache

from analyzer.checks.server import ModelServer
from analyzer.golden.cases import Case, CaseStep, Goldens
from analyzer.golden.playing import play_alone
from analyzer.subject import steps_in_order
from perf.workload import Tensors


def cases_reaching(server: ModelServer, member: str, callers: Mapping[str, Goldens]) -> Iterator[Case]:
    """A server shows no tensor between steps, so the steps are run one by one. Streams and sequences are left out."""
    needs, serve = server.selection.needs, cache(server.serve)

    def leads_to_member(name: str) -> bool:
        return any(each.name == member for each in needs[name])

    def follow(name: str, inputs: Tensors) -> Iterator[Tensors]:
        if name == member:
            yield inputs
            return
        tensors, steps = dict(inputs), list(steps_in_order(needs[name][0]))
        for position, step in enumerate(steps, 1):
            sent = {key: tensors[tensor] for key, tensor in step.input_map.items() if tensor in tensors}
            yield from follow(step.model_name, sent)
            if not any(leads_to_member(later.model_name) for later in steps[position:]):
                return
            version = str(step.model_version) if step.model_version > 0 else ""
            [answer] = play_alone(serve(step.model_name), Case("", [CaseStep(sent)], version))
            if not answer.responses:
                return
            response = answer.responses[0]
            tensors |= {tensor: response[key] for key, tensor in step.output_map.items() if key in response}

    for name, goldens in callers.items():
        if not leads_to_member(name):
            continue
        interfaces = [serve(each.name).interface for each in needs[name] if each.name in needs]
        if len(interfaces) < len(needs[name]) or any(each.stateful or each.decoupled for each in interfaces):
            continue
        for case in (case for case in goldens.cases if not case.version):
            for number, inputs in enumerate(follow(name, case.steps[0].inputs), 1):
                again = f", call {number}" if number > 1 else ""
                yield Case(f"{name}: {case.name}{again}", [CaseStep(inputs)], in_load=case.in_load)
