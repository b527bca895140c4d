"""A served model against its goldens: readiness, the contract, each case alone, and each inside batches."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from analyzer.checks.result import Check, CheckStatus
from analyzer.checks.selection import GOLDEN_FILE, Selection
from analyzer.checks.server import ModelServer, NotServedError, Served
from analyzer.golden.answers import AnswerChecker
from analyzer.golden.batch_verdict import BATCHED, check_batches, failure
from analyzer.golden.batches import play_in_batches
from analyzer.golden.cases import Case, Goldens, expected_tensors
from analyzer.golden.comparing import Mismatch, describe_mismatches
from analyzer.golden.contract import as_variant_of, find_breaks, label_changes
from analyzer.golden.playing import fetch_labels, play_alone
from analyzer.golden.reading import GoldenFile
from analyzer.golden.rules import OutputRule, applicable, complete_rules, has_values, toothless_rules
from analyzer.golden.versions import for_older_versions, lost_versions
from perf.clients.base import StuckModelError, UnreachableError
from repotool.errors import RepotoolError
from repotool.repository import Model
from repotool.units import counted

READY, CONTRACT, ALONE, SERVER = "ready", "contract", "goldens alone", "server"
# No version may answer so, whatever its weights.
_BROKEN = {"error", "config", "nan", "missing"}


@dataclass(frozen=True)
class GoldenOptions:
    rules: Mapping[str, OutputRule] = field(default_factory=dict)  # From --compare.
    is_variant: bool = False
    check_contract: bool = True
    check_answers: bool = True


def try_to_serve(server: ModelServer, name: str) -> tuple[Check, Served | None]:
    try:
        served = server.serve(name)
    except NotServedError as error:
        return Check(name, READY, CheckStatus.FAILED, str(error)), None
    if server.is_ours:
        return Check(name, READY, CheckStatus.PASSED, "it is loaded and ready"), served
    if behind := server.unserved_versions(name):
        return Check(name, READY, CheckStatus.INCONCLUSIVE, "the server does not run this repository", behind), served
    note = "The server as a whole says that it is not ready, as Triton does while any version of any model has failed."
    return Check(name, READY, CheckStatus.PASSED, "it is ready", [] if served.client.is_ready() else [note]), served


def no_goldens(name: str) -> Check:
    return Check(
        name, ALONE, CheckStatus.INCONCLUSIVE, f"it has no {GOLDEN_FILE}; make one with `repotool golden record`"
    )


def left_out(selection: Selection) -> Iterator[Check]:
    return (Check(name, READY, CheckStatus.SKIPPED, "the settings exclude it") for name in selection.excluded)


def check_callee(server: ModelServer, model: Model) -> Check:
    """Of a model without goldens, once its callers have been checked. A caller's code may name it and never call it."""
    name, unreached = model.name, {str(version.number) for version in model.versions}
    if len(unreached) == 1 and name in server.selection.members:
        unreached.clear()
    with suppress(RepotoolError):
        for entry in server.target.client.statistics(name).get("model_stats", []):
            unreached -= {entry["version"]} if int(entry.get("inference_count", 0)) else set()
    if unreached:
        return replace(no_goldens(name), details=[f"No caller was seen to reach version {min(unreached)}."])
    return Check(name, ALONE, CheckStatus.SKIPPED, f"it has no {GOLDEN_FILE}, and runs only through its callers")


def checker_for(goldens: Goldens, served: Served, options: GoldenOptions) -> AnswerChecker:
    given = dict(goldens.rules)
    if options.is_variant:  # What is not compared, or not as numbers, stays so.
        given = {
            name: rule if rule.ignore or rule.joins_text else rule.without_tests() for name, rule in given.items()
        } | dict(goldens.variant_rules)
    given |= applicable(options.rules, served.interface.outputs)
    expected = expected_tensors(goldens.cases)
    return AnswerChecker(served.interface, complete_rules(given, expected, for_variant=options.is_variant))


def check_goldens(server: ModelServer, served: Served, file: GoldenFile, options: GoldenOptions) -> Iterator[Check]:
    goldens = file.read(served.interface)
    if options.is_variant:  # Its versions are numbered apart.
        goldens = replace(goldens, cases=[case for case in goldens.cases if not case.version], versions=())
    try:
        if options.check_contract:
            broken, contract = _check_contract(served, goldens, options.is_variant)
            yield contract
            if broken:
                yield Check(served.name, ALONE, CheckStatus.SKIPPED, "not sent, since the contract is broken")
                return
        if options.check_answers:
            yield from _check_answers(server, served, goldens, checker_for(goldens, served, options))
    except UnreachableError as error:
        if not server.is_ours and not isinstance(error, StuckModelError):
            raise
        yield Check(served.name, SERVER, CheckStatus.FAILED, server.target.death_notice() or error.cause)


def _check_contract(served: Served, goldens: Goldens, is_variant: bool) -> tuple[bool, Check]:
    """Also says whether the cases can no longer be sent or compared."""
    recorded, interface = goldens.contract, served.interface
    if recorded and is_variant:
        recorded = as_variant_of(recorded, interface)
    breaks = find_breaks(recorded, interface) if recorded else []
    if breaks := breaks + [f"Version {version} is no longer served." for version in lost_versions(goldens, served)]:
        help = "If clients are ready for this, record again with `repotool golden record --force`."
        return True, Check(served.name, CONTRACT, CheckStatus.FAILED, "clients would break", [*breaks, help])
    labels = goldens.labels if goldens.cases else {}
    if labels and (changes := list(label_changes(labels, fetch_labels(served, goldens.cases[0])))):
        return False, Check(served.name, CONTRACT, CheckStatus.FAILED, "clients would get other labels", changes)
    if kept := [*(["names", "types", "shapes"] if recorded else []), *(["labels"] if labels else [])]:
        return False, Check(served.name, CONTRACT, CheckStatus.PASSED, f"as recorded: {', '.join(kept)}")
    return False, Check(served.name, CONTRACT, CheckStatus.SKIPPED, "none is recorded; `golden record` adds it")


def _check_answers(server: ModelServer, served: Served, goldens: Goldens, checker: AnswerChecker) -> Iterator[Check]:
    name, cases = served.name, [*goldens.cases, *for_older_versions(served, goldens.cases)]
    recorded = {"", *goldens.versions, *(case.version for case in goldens.cases)}
    wrong: list[Mismatch] = []
    other: dict[str, list[Mismatch]] = {}  # From each version that was not recorded, and may have its own answers.
    for case in cases:
        for each in checker.mismatches(case, play_alone(served, case)):
            if case.version in recorded or each.test in _BROKEN:
                wrong.append(each)
            else:
                other.setdefault(case.version, []).append(each)
    if wrong:
        yield failure(name, ALONE, wrong, len(cases), "")
        yield Check(name, BATCHED, CheckStatus.SKIPPED, "not sent, since the answers are wrong already")
        return
    expected = expected_tensors(cases)
    compared = [key for key, arrays in expected.items() if not checker.rules[key].ignore and has_values(arrays)]
    if not compared:
        yield Check(name, ALONE, CheckStatus.INCONCLUSIVE, f"{GOLDEN_FILE} holds no output to compare")
        return
    doubts = [*_gaps(served, cases), *toothless_rules(checker.rules, expected)]
    doubts += [f"version {each} has no goldens, and its answers differ; `golden record` adds them" for each in other]
    uncompared = [spec.name for spec in served.interface.outputs if spec.name not in compared]
    notes = [f"Not compared: the values of {', '.join(uncompared)}."] if uncompared else []
    sent = {key for case in cases for step in case.steps for key in step.inputs}
    if unsent := [spec.name for spec in served.interface.inputs if spec.name not in sent]:
        notes.append(f"Not covered: no case sends {', '.join(unsent)}.")
    figures = {"cases": len(cases), "versions": served.versions, "not_compared": uncompared}
    if doubts:
        differences = describe_mismatches(each for found in other.values() for each in found)
        yield Check(name, ALONE, CheckStatus.INCONCLUSIVE, doubts[0], [*doubts[1:], *differences, *notes], figures)
    else:
        by_rule = "; ".join(f"{output}: {checker.rules[output]}" for output in compared)
        versions = f" on versions {', '.join(served.versions)}" if len(served.versions) > 1 else ""
        summary = f"{counted(len(cases), 'case')} as recorded{versions} ({by_rule})"
        yield Check(name, ALONE, CheckStatus.PASSED, summary, notes, figures)
    cases = [case for case in cases if case.version not in other]
    yield check_batches(play_in_batches(server, served, cases, checker), checker, len(cases))


def _gaps(served: Served, cases: Sequence[Case]) -> Iterator[str]:
    if blank := [case.name for case in cases if all(step.responses is None for step in case.steps)]:
        yield f"{counted(len(blank), 'case')} without outputs, such as {blank[0]!r}; `golden record` adds them"
    reached = {case.version or newest for case in cases for newest in served.versions[-1:]}
    yield from (f"no case goes to version {version}" for version in served.versions if version not in reached)
