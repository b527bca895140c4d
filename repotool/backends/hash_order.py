"""The order in which GCC's `std::unordered_map` lists string keys, which is that of auto-completed ONNX tensors.

A client that takes the first output in a model's metadata depends on it.
"""

from collections.abc import Iterable

_BUCKET_COUNTS = (13, 29, 59, 127, 257, 541, 1109, 2357, 5087, 10273)
_MULTIPLIER, _SEED, _MASK = 0xC6A4A7935BD1E995, 0xC70F6907, (1 << 64) - 1


def in_hash_order(names: Iterable[str]) -> list[str]:
    """`names` are distinct, and in the order of their insertion."""
    order: list[str] = []
    pending = list(names)
    for count in _BUCKET_COUNTS:
        # A full table is emptied into the next, in its order. A key goes first in its bucket, and a new bucket first.
        room = count - len(order)
        buckets: dict[int, list[str]] = {}
        for name in (*order, *pending[:room]):
            buckets.setdefault(_murmur_hash(name.encode()) % count, []).append(name)
        order, pending = [name for bucket in buckets.values() for name in bucket][::-1], pending[room:]
        if not pending:
            break
    return order + pending


def _murmur_hash(data: bytes) -> int:
    """MurmurHash64A."""

    def mixed(value: int) -> int:
        return value ^ value >> 47

    state = _SEED ^ (len(data) * _MULTIPLIER & _MASK)
    for start in range(0, len(data), 8):
        word = int.from_bytes(data[start : start + 8], "little")
        if start + 8 <= len(data):
            word = mixed(word * _MULTIPLIER & _MASK) * _MULTIPLIER & _MASK
        state = (state ^ word) * _MULTIPLIER & _MASK
    return mixed(mixed(state) * _MULTIPLIER & _MASK)
