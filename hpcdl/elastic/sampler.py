"""Deals an epoch's samples to a number of ranks that may change in the middle of it."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sized

from hpcdl.runtime.api import lifecycle


class IndexSampler:
    """Yields this rank's indices among the samples that the epoch has yet to use.

    Ranks take turns through one order, so the used samples are always a prefix of it. One number,
    equal on all ranks, records them, and a lost rank takes no part of the record along.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.epoch = self.processed_num = 0
        self._resumes = False
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Begins an epoch. If that is the one which is about to be resumed, nothing changes."""
        if not (self._resumes and epoch == self.epoch):
            self.epoch, self.processed_num = epoch, 0
        self._resumes = False
        self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Notes that every rank has used its next `batch_size` samples."""
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self._resumes = True
        self.reset()

    def reset(self) -> None:
        """Deals what remains of the epoch to the present ranks."""
        self.num_replicas, self.rank = lifecycle.size(), lifecycle.rank()
        self._dealt = self.epoch, self.processed_num
        self._remaining: list[int] | None = None  # a recovery resets several times, so shuffle late
        remaining = max(0, len(self.dataset) - self.processed_num)
        self.num_samples = -(-remaining // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    @property
    def remaining_indices(self) -> list[int]:
        """Of all ranks together, as of the latest `reset()`."""
        if self._remaining is None:
            epoch, processed = self._dealt
            order = list(range(len(self.dataset)))
            if self.shuffle:
                random.Random(self.seed + epoch).shuffle(order)
            self._remaining = order[processed:]
        return self._remaining

    @property
    def indices(self) -> list[int]:
        """This rank's. Padding from the start of the remainder gives all ranks equally many."""
        remaining = self.remaining_indices
        places = range(self.rank, self.total_size, self.num_replicas)
        return [remaining[place % len(remaining)] for place in places]

    def __iter__(self) -> Iterator[int]:
        self._resumes = False
        return iter(self.indices)

    def __len__(self) -> int:
        return self.num_samples
