"""Keeps new ranks out of the slots in which ranks have failed."""

from __future__ import annotations

import math
import random
import time
from collections import Counter
from collections.abc import Sequence
from typing import Optional

Place = tuple[str, Optional[int]]
"""A host and one of its slots, or None for all of them."""


class Blacklist:
    def __init__(self, cooldown: Sequence[int] | None) -> None:
        self._cooldown = cooldown
        self._failures: Counter[Place] = Counter()
        self._until: dict[Place, float] = {}

    def bar(self, host: str, slot: int | None) -> None:
        """Each failure in one place doubles the time."""
        self._failures[host, slot] += 1
        seconds = math.inf
        if self._cooldown:
            low, high = self._cooldown
            doubled = low * 2 ** min(self._failures[host, slot], 12)
            seconds = min(doubled + random.uniform(0, low), high)
        self._until[host, slot] = time.monotonic() + seconds

    def allows(self, host: str, slot: int) -> bool:
        until = max(self._until.get((host, slot), 0), self._until.get((host, None), 0))
        return time.monotonic() >= until
