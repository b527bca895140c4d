"""Whether `validate` gives the real Triton's verdict on seeded, mutated repositories.

python -m benchmarks.validate_differential [--count 700] [--first 0] [--cache FILE]
"""

import argparse
import hashlib
import json
import re
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path

from benchmarks.mutants import Mutant, make_mutant
from benchmarks.triton_process import Triton, running_triton
from repotool.repository import LoadOptions, Severity
from repotool.validate import load_repository

HUNG = "Triton hung or died"
_OPTIONS = LoadOptions(triton_release="24.10")  # Triton 2.51.0, the build that PyPI has in nvidia-pytriton.
_FLAGS = ("--model-control-mode=explicit", "--strict-readiness=false", "--exit-timeout-secs=1")
# Refusals that depend on the server's machine. docs/validate.md lists them.
_OF_THE_MACHINE = {
    "the machine has no GPU": r"no GPUs are available|does not support GPUs|unsupported gpu id \d",
}


def triton_verdicts(mutants: list[Mutant], scratch: Path, timeout: float) -> Iterator[tuple[Mutant, str | None]]:
    """Each mutant with Triton's refusal, if any. One server loads them in turn, and is replaced if it hangs."""
    pending = mutants[::-1]
    while pending:
        repository = Path(tempfile.mkdtemp(dir=scratch))
        with running_triton(repository, *_FLAGS) as server:
            refusal = None
            while pending and refusal != HUNG:
                mutant = pending.pop()
                refusal = _load(server, mutant, repository, timeout)
                yield mutant, refusal


def _load(server: Triton, mutant: Mutant, repository: Path, timeout: float) -> str | None:
    mutant.write(repository)
    names = list(mutant.configs)[::-1]
    try:
        # Loading an ensemble loads its members, and a second load of an unchanged model costs nothing.
        refusal = next(filter(None, (server.refusal(name, timeout) for name in names)), None)
        for name in names:
            server.request("POST", f"/v2/repository/models/{name}/unload", timeout)
    except (OSError, HTTPException):
        return HUNG
    return refusal


def disagreement(mutant: Mutant, refusal: str | None, scratch: Path) -> str | None:
    repository = scratch / mutant.prefix
    mutant.write(repository)
    errors = [each for each in load_repository(repository, _OPTIONS).diagnostics if each.severity is Severity.ERROR]
    shutil.rmtree(repository)
    if bool(errors) == bool(refusal):
        return None
    known = next((name for name, sign in _OF_THE_MACHINE.items() if re.search(sign, refusal or "")), None)
    return known or f"{mutant.changes}\n  Triton: {refusal or 'loads'}\n  validate: {errors[0] if errors else 'loads'}"


def _key(mutant: Mutant) -> str:
    return hashlib.sha256(json.dumps(mutant.files, sort_keys=True).encode()).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=700)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--timeout", type=float, default=30, help="seconds after which a load counts as hung")
    parser.add_argument("--cache", type=Path, help="keep Triton's verdicts here, to run again without waiting for it")
    arguments = parser.parse_args()
    mutants = [make_mutant(seed) for seed in range(arguments.first, arguments.first + arguments.count)]
    cache = arguments.cache
    verdicts = json.loads(cache.read_text()) if cache and cache.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        unseen = [mutant for mutant in mutants if _key(mutant) not in verdicts]
        for mutant, refusal in triton_verdicts(unseen, Path(scratch), arguments.timeout):
            verdicts[_key(mutant)] = refusal
            if cache:
                cache.write_text(json.dumps(verdicts))
        outcomes = Counter(disagreement(mutant, verdicts[_key(mutant)], Path(scratch)) for mutant in mutants)
    refusals = [verdicts[_key(mutant)] for mutant in mutants]
    print(
        f"{len(mutants)} repositories; Triton loads {refusals.count(None)}, and hangs or dies on "
        f"{refusals.count(HUNG)}."
    )
    print(f"validate agrees on {outcomes.pop(None, 0)}.")
    for outcome, count in outcomes.items():
        print(f"{count} differ since {outcome}." if outcome in _OF_THE_MACHINE else f"DIFFERS: {outcome}")
    sys.exit(any(outcome not in _OF_THE_MACHINE for outcome in outcomes))


if __name__ == "__main__":
    main()
