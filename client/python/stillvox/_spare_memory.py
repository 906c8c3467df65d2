"""The memory of results that the caller has dropped, for the next ones.

The kernel zeroes each page of a new array as it is first written, which adds a sixth to a job on a
fast link.
"""

from __future__ import annotations

import collections
import contextlib
import weakref

import numpy as np

from stillvox._arrays import Array

# The C library itself reuses smaller blocks.
_LEAST_BYTES, _MOST_BYTES = 16 << 20, 256 << 20
_MOST_BLOCKS = 2


class SpareMemory:
    """It takes no lock, since a block comes back wherever the garbage collector runs."""

    def __init__(self) -> None:
        self._blocks: collections.deque[Array] = collections.deque(maxlen=_MOST_BLOCKS)

    def take(self, size: int) -> Array:
        """Bytes with any values."""
        if not _LEAST_BYTES <= size <= _MOST_BYTES:
            return np.empty(size, np.uint8)
        block = self._find(size)
        # Views of an array keep the one that owns the memory alive, but they stop at a memoryview.
        lent = np.frombuffer(block.data, np.uint8)
        weakref.finalize(lent, self._keep, weakref.ref(self._blocks), block)
        return lent

    def clear(self) -> None:
        """Frees the blocks, and those that are lent once they are dropped."""
        self._blocks = collections.deque(maxlen=_MOST_BLOCKS)

    def _find(self, size: int) -> Array:
        with contextlib.suppress(IndexError):
            for _ in range(_MOST_BLOCKS):
                if len(block := self._blocks.popleft()) == size:
                    return block
                self._blocks.append(block)
        return np.empty(size, np.uint8)

    @staticmethod
    def _keep(spare: weakref.ref[collections.deque[Array]], block: Array) -> None:
        if (blocks := spare()) is not None:
            blocks.append(block)
