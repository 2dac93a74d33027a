"""Times contenders in interleaved trials, so that a noisy machine treats them alike."""

from __future__ import annotations

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

Call = Callable[[], object]

# DDP rebuilds its buckets in its second step.
_WARM_UP_CALLS = 2


class WrongResultError(Exception):
    """A time means nothing if the answer is wrong."""


class Contender(NamedTuple):
    library: str
    form: str


class Team(Protocol):
    """The ranks that are timed together."""

    rank: int
    size: int

    def barrier(self) -> None: ...

    def maximum(self, values: Sequence[float]) -> list[float]: ...


wait_for_device: Callable[[], None] | None = None
"""Set where calls return before their work is done."""


def race(
    calls: Mapping[Contender, Call], team: Team, trials: int, trial_seconds: float
) -> dict[Contender, list[float]]:
    """Each contender's seconds per call in every trial, on that trial's slowest rank."""
    counts = {who: _calls_per_trial(call, team, trial_seconds) for who, call in calls.items()}
    seconds: dict[Contender, list[float]] = {who: [] for who in calls}
    order = list(calls)
    same_on_every_rank = random.Random(0)
    for _ in range(trials):
        same_on_every_rank.shuffle(order)
        for who in order:
            seconds[who].append(_trial(calls[who], counts[who], team) / counts[who])
    return {who: team.maximum(own) for who, own in seconds.items()}


def fastest_forms(seconds: Mapping[Contender, list[float]]) -> dict[str, dict[str, object]]:
    """For each library, the form with the lowest median."""
    fastest: dict[str, dict[str, object]] = {}
    for who in sorted(seconds, key=lambda who: statistics.median(seconds[who])):
        first, median, third = statistics.quantiles(seconds[who], method="inclusive")
        timing = {"seconds": median, "quartiles": [first, third], "form": who.form}
        fastest.setdefault(who.library, timing)
    return fastest


def check_replicas(who: Contender, sums: list[float], team: Team) -> None:
    """`sums` has the sum of each of this rank's weights."""
    if team.maximum(sums) != sums or not all(map(math.isfinite, sums)):
        raise WrongResultError(f"{who.library} ({who.form}) let the ranks' weights diverge")


def _calls_per_trial(call: Call, team: Team, trial_seconds: float) -> int:
    for _ in range(_WARM_UP_CALLS):
        call()
    count = 1
    while True:
        # The better of two, or one hiccup would leave every trial too short.
        elapsed = min(team.maximum([_trial(call, count, team) for _ in range(2)]))
        if elapsed > trial_seconds / 4:
            return max(1, round(count * trial_seconds / elapsed))
        count *= 4


def _trial(call: Call, count: int, team: Team) -> float:
    team.barrier()
    if count > 1:
        call()  # Wakes the library's threads, and absorbs the skew that the barrier leaves.
    if wait_for_device:
        wait_for_device()
    started = time.perf_counter()
    for _ in range(count):
        call()
    if wait_for_device:
        wait_for_device()
    return time.perf_counter() - started
