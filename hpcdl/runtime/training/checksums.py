"""A number by which ranks can tell whether they hold the same bits, without sending them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from hpcdl import _core

LARGEST = 2**32


def checksum(memory: memoryview) -> int:
    """From 1 to LARGEST for some bytes, or 0 if all are zero."""
    return _core.checksum(_core.address_of(memory), memory.nbytes)


def combined(checksums: Iterable[int]) -> int:
    return checksum(np.fromiter(checksums, np.uint64).view(np.uint8).data)


def bounds(number: int | None) -> tuple[int, int]:
    """To be reduced with Max. None abstains, as a rank that has joined does."""
    return (0, 0) if number is None else (number, LARGEST - number)


def ranks_differ(most: int, complement_of_least: int) -> bool:
    return most + complement_of_least > LARGEST
