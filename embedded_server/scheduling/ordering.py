"""Holds responses back until those of every earlier request have gone."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from embedded_server.messages import Response

Respond = Callable[[Response], None]


@dataclass(slots=True)
class _Turn:
    respond: Respond
    held: deque[Response] = field(default_factory=deque)


class ResponseOrder:
    def __init__(self) -> None:
        self._turns: deque[_Turn] = deque()

    def reserve(self, respond: Respond) -> Respond:
        """Take the next place in line. What is returned stands in for `respond`, and must get a final response."""
        turn = _Turn(respond)
        self._turns.append(turn)
        return partial(self._release, turn)

    def withdraw_last(self) -> None:
        """Give up the place that was just reserved."""
        self._turns.pop()

    def _release(self, turn: _Turn, response: Response) -> None:
        turn.held.append(response)
        while self._turns and (first := self._turns[0]).held:
            response = first.held.popleft()
            if response.final:
                self._turns.popleft()
            first.respond(response)
