"""Seeded permutations that are computed, not stored."""

import hashlib
import math

import numpy as np

from tfrfs.format.frames import Offsets

_ROUNDS = 6
_LEAST_SIDE = 16  # A Feistel network over fewer values is measurably uneven.


def draw(key: str, count: int, limit: int) -> Offsets:
    """`count` random numbers below `limit`. NumPy's generators may change with its version, and break a resume."""
    words = np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * count), "<u8")
    numbers: Offsets = (words % np.uint64(limit)).astype(np.int64)
    return numbers


class Permutation:
    """A random bijection on `range(size)`, in memory proportional to the square root of `size`.

    It is a Feistel network over a square that covers the range. What lands outside goes through again.
    """

    def __init__(self, size: int, key: str) -> None:
        self._size = size
        self._side = max(_LEAST_SIDE, math.isqrt(size) + 1)
        self._tables = draw(key, _ROUNDS * self._side, self._side).astype(np.uint32).reshape(_ROUNDS, -1)

    def between(self, start: int, stop: int) -> Offsets:
        """Items `start` to `stop` of the permutation."""
        return self.at(np.arange(start, min(stop, self._size)))

    def at(self, places: Offsets) -> Offsets:
        if self._size < self._side**2 // 2:  # Most would land outside, again and again. Dropping those is as even.
            every = self._scramble(np.arange(self._side**2))
            return every[every < self._size][places]
        values = self._scramble(places)
        outside = np.flatnonzero(values >= self._size)
        while len(outside):
            values[outside] = self._scramble(values[outside])
            outside = outside[values[outside] >= self._size]
        return values

    def _scramble(self, values: Offsets) -> Offsets:
        side, rows = np.uint32(self._side), values // self._side
        left, right = rows.astype(np.uint32), (values - rows * self._side).astype(np.uint32)
        for table in self._tables:
            left += table.take(right)
            left, right = right, np.minimum(left, left - side)  # A remainder without a division: unsigned sums wrap.
        return left.astype(np.int64) * self._side + right
