"""What the ranks post for each other while they form a world."""

from __future__ import annotations

import itertools
import threading
from typing import Any, Callable

from hpcdl.common.errors import InitError


class Bulletin:
    """`broadcast` must get each entry to `deliver` on every rank, this one too."""

    def __init__(self, rank: int, size: int, broadcast: Callable[[str, Any], None]) -> None:
        self.rank, self.size = rank, size
        self.post = broadcast
        self.why_cancelled: str | None = None
        self._entries: dict[str, Any] = {}
        self._changed = threading.Condition()
        self._rounds = itertools.count()

    def deliver(self, key: str, value: Any) -> None:
        with self._changed:
            self._entries[key] = value
            self._changed.notify_all()

    def cancel(self, reason: str) -> None:
        """Whoever waits for an entry, now or later, raises."""
        with self._changed:
            self.why_cancelled = self.why_cancelled or reason
            self._changed.notify_all()

    def check(self) -> None:
        if self.why_cancelled:
            raise InitError(f"init() failed because {self.why_cancelled}")

    def read(self, key: str) -> Any:
        with self._changed:
            while key not in self._entries:
                self.check()
                self._changed.wait()
            return self._entries[key]

    def gather(self, mine: Any) -> list[Any]:
        number = next(self._rounds)
        self.post(f"{number}/{self.rank}", mine)
        return [self.read(f"{number}/{peer}") for peer in range(self.size)]
