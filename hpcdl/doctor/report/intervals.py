"""Adds up overlapping intervals into what rank 0 did when, in memory that does not grow."""

from __future__ import annotations

WAITING, TRANSFERRING, OVERLAPPED = range(3)
_MOST_EDGES = 100_000
_MOST_SLICES = 96


class IntervalTotals:
    """Time is waiting if the program is blocked, and transferring if data moves as well."""

    def __init__(self) -> None:
        self.origin: float | None = None
        self.slice_length = 1.0
        self.slices: list[list[float]] = []
        """The three kinds of time in each equal slice from the origin on."""
        self._edges: list[tuple[float, int, int]] = []
        self._flushed_until = float("-inf")
        self._blocked = self._moving = 0

    def note_moment(self, time: float) -> None:
        self._edges.append((time, 0, 0))

    def add(self, start: float, end: float, *, blocked: int = 0, moving: int = 0) -> None:
        if start < end:
            self._edges += ((start, blocked, moving), (end, -blocked, -moving))

    def close(self) -> float:
        """Returns the time from the first moment to the last."""
        self._flush(len(self._edges))
        return self._flushed_until - self.origin if self.origin is not None else 0

    def total(self, kind: int) -> float:
        return sum(each[kind] for each in self.slices)

    def flush_if_full(self) -> None:
        """Intervals come out of order, so the newer half stays open. One that reaches back past
        even that loses its beginning.
        """
        if len(self._edges) > _MOST_EDGES:
            self._flush(_MOST_EDGES // 2)

    def _flush(self, count: int) -> None:
        self._edges.sort()
        for time, blocked, moving in self._edges[:count]:
            if self.origin is None:
                self.origin = self._flushed_until = time
            if time > self._flushed_until:
                self._count(self._flushed_until - self.origin, time - self.origin)
                self._flushed_until = time
            self._blocked += blocked
            self._moving += moving
        del self._edges[:count]

    def _count(self, start: float, end: float) -> None:
        while end > self.slice_length * _MOST_SLICES:
            self.slice_length *= 2
            pairs = zip(self.slices[::2], [*self.slices[1::2], [0.0] * 3])
            self.slices = [[a + b for a, b in zip(*pair)] for pair in pairs]
        while len(self.slices) * self.slice_length < end:
            self.slices.append([0.0] * 3)
        if not (self._blocked or self._moving):
            return
        kind = OVERLAPPED if not self._blocked else TRANSFERRING if self._moving else WAITING
        while start < end:
            index = int(start // self.slice_length)
            stop = min(end, (index + 1) * self.slice_length)
            self.slices[index][kind] += stop - start
            start = stop
