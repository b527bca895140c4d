"""What the answers from shared batches say, and which sizes they cover."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from analyzer.checks.result import Check, CheckStatus
from analyzer.golden.answers import AnswerChecker
from analyzer.golden.batches import Batched
from analyzer.golden.comparing import Mismatch, describe_mismatches
from analyzer.golden.stacked_rows import most_rows
from repotool.units import counted

BATCHED = "goldens in batches"


def check_batches(batched: Batched, checker: AnswerChecker, cases: int) -> Check:
    name = checker.model.name
    if mismatches := [each for pair in batched.answers for each in checker.mismatches(*pair)]:
        return failure(name, BATCHED, mismatches, cases, " beside other requests, and not alone")
    in_rows = {
        rows: [each for pair in pairs for each in checker.mismatches(*pair)] for rows, pairs in batched.in_rows.items()
    }
    if wrong := [rows for rows, found in in_rows.items() if found]:
        mismatches = [each for found in in_rows.values() for each in found]
        return failure(name, BATCHED, mismatches, cases, f" in requests of {_ranges(wrong)} rows, and not alone")
    requests = sum(len(answers) for _, answers in batched.answers)
    figures = {
        "requests": requests,
        "largest_batch": {each: max(sizes) for each, sizes in batched.sizes.items()},
        "batch_sizes": {each: sorted(sizes) for each, sizes in batched.sizes.items()},
        "request_rows": sorted(in_rows),
    }
    sent = f"{counted(requests, 'concurrent request')} as recorded"
    if len({case.name for case, _ in batched.answers}) < cases:
        doubt, why = "the queue turned some cases away each time", []
    elif batched.batchers and not batched.sizes:
        doubt = f"{sent}, but the statistics show no batch"
        why = ["A queue delay of a few milliseconds, or a nearer client, lets batches form. A cache hides them."]
    elif not batched.shows_leaks:
        doubt = "every request that could share a batch gets the same answer, so a mix-up would not show"
        why = ["Record cases of one shape that get different answers, with --input-data."]
    else:
        sizes = [
            f"in batches of {_ranges(sizes)}" + ("" if each == name else f" in {each}")
            for each, sizes in batched.sizes.items()
        ]
        unseen = "the server hides its config" if checker.model.max_batch_size is None else "the config has no batcher"
        parts = [", ".join([sent, *sizes]) if batched.batchers else f"{sent}; {unseen}"]
        parts += [f"and requests of {_ranges(in_rows)} rows"] if in_rows else []
        return Check(name, BATCHED, CheckStatus.PASSED, "; ".join(parts), list(_notes(batched, checker)), figures)
    return Check(name, BATCHED, CheckStatus.INCONCLUSIVE, doubt, why, figures)


def failure(model: str, check: str, mismatches: Sequence[Mismatch], cases: int, when: str) -> Check:
    failed = list(dict.fromkeys(each.case for each in mismatches))
    summary = f"{len(failed)} of {counted(cases, 'case')} went wrong{when}"
    figures = {"cases": cases, "failed_cases": failed}
    return Check(model, check, CheckStatus.FAILED, summary, describe_mismatches(mismatches), figures)


def _notes(batched: Batched, checker: AnswerChecker) -> Iterator[str]:
    for name, limit in batched.batchers.items():
        if (largest := max(batched.sizes.get(name, {1}))) < limit:
            yield f"Not covered: batches of more than {counted(largest, 'request')} in {name}, which takes {limit}."
    limit = (checker.model.max_batch_size or 1) if checker.model.decoupled else most_rows(checker.model)
    if (largest := max(batched.in_rows, default=1)) < limit:
        yield f"Not covered: cases stacked to more than {counted(largest, 'row')}, though it takes {limit}."
    if batched.held_open:
        yield "Some batches formed only with a longer queue delay, set for this check alone."


def _ranges(sizes: Iterable[int]) -> str:
    """Such as "2 to 8, 16"."""
    runs = [[size for _, size in run] for _, run in itertools.groupby(enumerate(sorted(sizes)), lambda p: p[1] - p[0])]
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
