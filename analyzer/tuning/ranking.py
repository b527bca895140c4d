"""Which config wins. Among those that are tied, the simplest does."""

from collections.abc import Callable, Iterable

from analyzer.candidate import Candidate
from analyzer.tuning.constants import TIE
from analyzer.tuning.space import Space


def rank(
    candidates: Iterable[Candidate], score: Callable[[Candidate], float], space: Space, enough: float | None = None
) -> list[Candidate]:
    """The winner first: the cheapest whose score is `enough`, or else the highest. A score of zero is left out."""
    scores = {candidate: own for candidate in candidates if (own := score(candidate))}
    tied = (1 - TIE) * max(scores.values(), default=0.0)

    def order(candidate: Candidate) -> tuple[object, ...]:
        if enough and scores[candidate] >= enough:
            return 0, space.cost(candidate), space.complexity(candidate)
        return 1, -min(scores[candidate], tied), space.complexity(candidate)

    return sorted(scores, key=order)
