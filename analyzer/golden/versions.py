"""Goldens for every served version. A case that names none goes to the newest, as a client's request does."""

from collections.abc import Sequence
from dataclasses import replace

from analyzer.checks.server import Served
from analyzer.golden.cases import Case, Goldens


def for_older_versions(served: Served, cases: Sequence[Case]) -> list[Case]:
    """Copies of the newest version's cases, for each older one that has none of its own."""
    named = {case.version for case in cases}
    return [
        replace(case, name=f"{case.name} (version {version})", version=version)
        for version in served.versions[:-1]
        if version not in named
        for case in cases
        if not case.version
    ]


def lost_versions(goldens: Goldens, served: Served) -> list[str]:
    """The newest version is there to be replaced. An older one was served because clients ask for it by number."""
    asked = dict.fromkeys([*goldens.versions[:-1], *(case.version for case in goldens.cases if case.version)])
    return [version for version in asked if served.versions and version not in served.versions]
