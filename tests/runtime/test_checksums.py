"""The checksum by which ranks notice that their gradients differ."""

import itertools

import numpy as np
import pytest

from hpcdl.runtime.training.checksums import LARGEST, checksum


def of(array):
    return checksum(array.view(np.uint8).data)


@pytest.mark.parametrize("size", [0, 1, 3, 4, 31, 32, 67])
def test_only_zeros_give_0_and_each_byte_counts_at_any_address(size):
    for start in range(4):
        memory = np.zeros(start + size, np.uint8)[start:]
        found = {of(memory)}
        for place in range(size):
            memory[place] = 1
            assert of(memory) == of(memory.copy())
            found.add(of(memory))
        assert len(found) == size + 1 and min(found) == 0 and max(found) <= LARGEST


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_two_changes_do_not_cancel(dtype):
    values = np.arange(1, 41).astype(dtype)
    for pair in map(list, itertools.combinations(range(len(values)), 2)):
        negated, swapped = values.copy(), values.copy()
        negated[pair], swapped[pair] = -values[pair], values[pair[::-1]]
        assert of(values) not in (of(negated), of(swapped))
