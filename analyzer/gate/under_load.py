"""Whether the answers that a model gives while it is being timed are right."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from analyzer.checks.result import Check, CheckStatus
from analyzer.checks.server import Served
from analyzer.golden.answers import AnswerChecker
from analyzer.golden.cases import Case, CaseStep
from analyzer.golden.comparing import Mismatch, describe_mismatches
from analyzer.golden.playing import play_alone
from perf.clients.base import Answer, InferRequest, UnreachableError
from repotool.units import counted

UNDER_LOAD = "goldens under load"


class LoadedAnswers:
    """An answer to other inputs than the goldens' can only be held to the config, and to having no NaN."""

    def __init__(self, served: Served, cases: Sequence[Case], checker: AnswerChecker) -> None:
        self._served, self._cases, self._checker = served, cases, checker
        # The load is made of these very mappings. It leaves out parameters, which may change an answer.
        self._by_inputs = {
            id(step.inputs): replace(case, steps=[step])
            for case in cases
            if not any(step.parameters for step in case.steps)
            for step in case.steps
        }
        self._mismatches: list[Mismatch] = []
        self._afterwards: list[Mismatch] = []
        self._sampled = self._compared = self._wrong = 0

    def add(self, request: InferRequest, answer: Answer) -> None:
        case = self._by_inputs.get(id(request.inputs))
        found = self._checker.mismatches(case or Case("a request of the load", [CaseStep(request.inputs)]), [answer])
        self._sampled += 1
        self._compared += case is not None
        self._wrong += bool(found)
        self._mismatches += found

    def ask_again(self) -> None:
        """After a load, which may have left the model broken."""
        with suppress(UnreachableError):  # The load's own check says that the server has gone.
            for case in self._cases if self._sampled else ():
                answers = play_alone(self._served, case)
                # A queue that an overload has filled may still turn requests away.
                if all(answer.error is None for answer in answers):
                    self._afterwards += self._checker.mismatches(case, answers)

    @property
    def was_loaded(self) -> bool:
        return self._sampled > 0

    def check(self) -> Check:
        name, sampled = self._served.name, counted(self._sampled, "sampled answer")
        figures = {"sampled": self._sampled, "compared": self._compared}
        if self._mismatches or self._afterwards:
            summary = (
                f"{self._wrong:,} of {sampled} went wrong" if self._wrong else "the load left it answering wrongly"
            )
            details = describe_mismatches(self._mismatches or self._afterwards)
            return Check(name, UNDER_LOAD, CheckStatus.FAILED, summary, details, figures)
        if self._compared == self._sampled:
            return Check(name, UNDER_LOAD, CheckStatus.PASSED, f"{sampled} as recorded", (), figures)
        note = f"Not compared: the values of {self._sampled - self._compared:,}, whose requests are no goldens."
        return Check(name, UNDER_LOAD, CheckStatus.PASSED, f"{sampled} fit the config, without NaN", [note], figures)
