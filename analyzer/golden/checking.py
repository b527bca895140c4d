"""A served model against its goldens: readiness, the contract, each case alone, and each inside batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from analyzer.checks.result import Check, CheckStatus
from analyzer.checks.server import ModelServer, NotServedError, Served
from analyzer.golden.batches import Batched, play_in_batches
from analyzer.golden.cases import Goldens, expected_tensors
from analyzer.golden.comparing import Mismatch, compare_case, describe_mismatches
from analyzer.golden.contract import as_variant_of, find_breaks, label_changes
from analyzer.golden.playing import fetch_labels, play_alone
from analyzer.golden.reading import GOLDEN_FILE, GoldenFile
from analyzer.golden.rules import OutputRule, applicable, complete_rules
from perf.clients.base import UnreachableError
from repotool.units import counted

READY, CONTRACT, ALONE, BATCHED = "ready", "contract", "goldens alone", "goldens in batches"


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
    if server.is_ours or served.client.is_ready():
        return Check(name, READY, CheckStatus.PASSED, "it is loaded and ready"), served
    note = "The server as a whole says that it is not ready, as Triton does while any version of any model has failed."
    return Check(name, READY, CheckStatus.PASSED, "it is ready", [note]), served


def no_goldens(name: str) -> Check:
    return Check(
        name, ALONE, CheckStatus.INCONCLUSIVE, f"it has no {GOLDEN_FILE}; make one with `repotool golden record`"
    )


def check_goldens(server: ModelServer, served: Served, file: GoldenFile, options: GoldenOptions) -> Iterator[Check]:
    goldens = file.read(served.interface)
    try:
        if options.check_contract:
            broken, contract = _check_contract(served, goldens, options.is_variant)
            yield contract
            if broken:
                yield Check(served.name, ALONE, CheckStatus.SKIPPED, "not sent, since the contract is broken")
                return
        if options.check_answers:
            yield from _check_answers(server, served, goldens, options)
    except UnreachableError as error:
        if not server.is_ours:
            raise
        yield Check(served.name, "server", CheckStatus.FAILED, server.target.death_notice() or error.cause)


def _check_contract(served: Served, goldens: Goldens, is_variant: bool) -> tuple[bool, Check]:
    """Also says whether the cases can no longer be sent or compared."""
    recorded, interface = goldens.contract, served.interface
    if recorded is None and not goldens.labels:
        return False, Check(served.name, CONTRACT, CheckStatus.SKIPPED, "none is recorded; `golden record` adds it")
    if recorded and is_variant:
        recorded = as_variant_of(recorded, interface)
    if recorded and (breaks := find_breaks(recorded, interface)):
        help = "If clients are ready for this, record again with `repotool golden record --force`."
        return True, Check(served.name, CONTRACT, CheckStatus.FAILED, "clients would break", [*breaks, help])
    labels = goldens.labels if goldens.cases else {}
    if labels and (changes := list(label_changes(labels, fetch_labels(served, goldens.cases[0])))):
        return False, Check(served.name, CONTRACT, CheckStatus.FAILED, "clients would get other labels", changes)
    kept = [*(["names", "types", "shapes"] if recorded else []), *(["labels"] if labels else [])]
    return False, Check(served.name, CONTRACT, CheckStatus.PASSED, f"as recorded: {', '.join(kept)}")


def _check_answers(server: ModelServer, served: Served, goldens: Goldens, options: GoldenOptions) -> Iterator[Check]:
    name, cases, streams = served.name, goldens.cases, served.interface.decoupled
    # What is not compared, or not as numbers, stays so in a variant.
    kept = {
        key: rule for key, rule in goldens.rules.items() if rule.ignore or rule.joins_text or not options.is_variant
    }
    given = {**kept, **(goldens.variant_rules if options.is_variant else {})}
    given |= applicable(options.rules, served.interface.outputs)
    rules = complete_rules(given, expected_tensors(cases), for_variant=options.is_variant)
    if all(rule.ignore for rule in rules.values()):
        yield Check(name, ALONE, CheckStatus.INCONCLUSIVE, f"{GOLDEN_FILE} holds no output to compare")
        return
    alone = [each for case in cases for each in compare_case(case, play_alone(served, case), rules, streams)]
    if alone:
        yield _failure(name, ALONE, alone, len(cases), "")
        yield Check(name, BATCHED, CheckStatus.SKIPPED, "not sent, since the answers are wrong already")
        return
    if blank := [case.name for case in cases if all(step.responses is None for step in case.steps)]:
        summary = f"{counted(len(blank), 'case')} without outputs, such as {blank[0]!r}; `golden record` adds them"
        yield Check(name, ALONE, CheckStatus.INCONCLUSIVE, summary)
    else:
        by_rule = "; ".join(f"{output}: {rule}" for output, rule in rules.items())
        summary = f"{counted(len(cases), 'case')} as recorded ({by_rule})"
        yield Check(name, ALONE, CheckStatus.PASSED, summary, figures={"cases": len(cases)})
    yield check_batches(served, play_in_batches(server, served, cases), rules, len(cases))


def check_batches(served: Served, batched: Batched, rules: Mapping[str, OutputRule], cases: int) -> Check:
    name, streams = served.name, served.interface.decoupled
    requests = sum(len(answers) for _, answers in batched.answers)
    figures = {"requests": requests, "largest_batch": batched.largest}
    if mismatches := [each for case, got in batched.answers for each in compare_case(case, got, rules, streams)]:
        return _failure(name, BATCHED, mismatches, cases, " beside other requests, and not alone")
    if len({case.name for case, _ in batched.answers}) < cases:
        return Check(
            name, BATCHED, CheckStatus.INCONCLUSIVE, "the queue turned some cases away each time", figures=figures
        )
    sent = f"{counted(requests, 'concurrent request')} as recorded"
    if not batched.batchers:
        return Check(name, BATCHED, CheckStatus.PASSED, f"{sent}; the config has no batcher", figures=figures)
    if not batched.largest:
        why = (
            "A queue delay of a few milliseconds, or a client nearer the server, lets batches form. A cache hides them."
        )
        return Check(
            name, BATCHED, CheckStatus.INCONCLUSIVE, f"{sent}, but the statistics show no batch", [why], figures
        )
    sizes = ", ".join(
        f"{rows} rows" if each == name else f"{rows} rows in {each}" for each, rows in batched.largest.items()
    )
    notes = [f"No batch formed in {', '.join(batched.unbatched)}."] if batched.unbatched else []
    if batched.held_open:
        notes.append("Some batches formed only with a longer queue delay, set for this check alone.")
    return Check(name, BATCHED, CheckStatus.PASSED, f"{sent}, in batches of up to {sizes}", notes, figures)


def _failure(model: str, check: str, mismatches: Sequence[Mismatch], cases: int, when: str) -> Check:
    failed = list(dict.fromkeys(each.case for each in mismatches))
    summary = f"{len(failed)} of {counted(cases, 'case')} went wrong{when}"
    figures = {"cases": cases, "failed_cases": failed}
    return Check(model, check, CheckStatus.FAILED, summary, describe_mismatches(mismatches), figures)
