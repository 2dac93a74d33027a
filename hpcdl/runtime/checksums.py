"""A number by which ranks can tell whether they hold the same bits, without sending them."""

from __future__ import annotations

import zlib
from collections.abc import Iterable

import numpy as np

LARGEST = 2**32
# A CRC of everything would take longer than an allreduce, so rows of words are summed first.
_WEIGHTS = np.arange(1, 2 * 1023, 2, dtype=np.uint64) ** np.uint64(7)


def checksum(memory: memoryview) -> int:
    """From 1 to LARGEST for some bytes, or 0 if all are zero."""
    rows, rest = divmod(len(memory), _WEIGHTS.nbytes)
    summary = bytes(memory[len(memory) - rest :])
    if rows:
        words = np.ndarray((rows, len(_WEIGHTS)), np.uint64, memory)
        summary += np.einsum("ij,j", words, _WEIGHTS).tobytes()
    return 0 if summary == bytes(len(summary)) else zlib.crc32(summary) + 1


def combined(checksums: Iterable[int]) -> int:
    return checksum(np.fromiter(checksums, np.uint64).view(np.uint8).data)


def bounds(number: int | None) -> tuple[int, int]:
    """To be reduced with Max. None abstains, as a rank that has joined does."""
    return (0, 0) if number is None else (number, LARGEST - number)


def ranks_differ(most: int, complement_of_least: int) -> bool:
    return most + complement_of_least > LARGEST
