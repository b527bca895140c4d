"""Keeping some of a run's answers, as they came over the wire, to be decoded once the clock has stopped."""

_MOST_BYTES = 32 << 20
# Its multiples spread evenly and have no period, so the sample never falls in step with the script.
_GOLDEN_RATIO = 0.6180339887498949


class AnswerSample:
    """Spread over the whole run, however long that turns out to be: when it is full, every other answer goes."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._share = 1.0
        self._largest = 1
        self._kept: dict[int, tuple[int, bytearray]] = {}

    def place_for(self, number: int, request: int) -> bytearray | None:
        """Where the sender is to put the answer, if it is wanted. `request` is its place among all the scripts'."""
        if len(self._kept) >= max(2, min(self._most, _MOST_BYTES // self._largest)):
            self._share /= 2
            self._kept = {each: entry for each, entry in self._kept.items() if self._is_wanted(each)}
        if not self._is_wanted(number):
            return None
        self._kept[number] = request, bytearray()
        return self._kept[number][1]

    def on_answer(self, number: int) -> None:
        if entry := self._kept.get(number):
            self._largest = max(self._largest, len(entry[1]))

    def answers(self, failed: set[int]) -> list[tuple[int, bytes]]:
        return [(request, bytes(raw)) for number, (request, raw) in self._kept.items() if number not in failed]

    def _is_wanted(self, number: int) -> bool:
        return number * _GOLDEN_RATIO % 1 < self._share
