"""Counts what a rank sends in one step as the world grows.

Where the tensors are empty, all that is sent is coordination.
"""

from __future__ import annotations

import random
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from hpcdl.runtime.ops.operations import BATCHED, BLOCKING, PROMPT

from ..plan import BURSTS, FLOAT32_BYTES, GRADIENTS, SHARD_BYTES, Plan
from ..records import append_record
from ..timing import WrongResultError
from .thread_world import ThreadRank, run_world

Counts = dict[str, int]

_NAMES = [f"layers.{number}.weight" for number in range(GRADIENTS)]
_EMPTY = np.empty(0, np.float32)
_STEPS = 3
_BURST_SPREAD_SECONDS, _ARRIVAL_SPREAD_SECONDS = 0.02, 0.1


def run_plan(plan: Plan, folder: Path) -> None:
    for size in plan.worlds:
        append_record(folder, 0, "scale", case=size, counts=count_world(size))


def count_world(size: int) -> dict[str, Counts]:
    """For each kind of step, the worst rank's counts in the median step."""
    sys.setswitchinterval(1)  # Or hundreds of threads keep waking to ask for the GIL.
    ranks = run_world(size, _count_steps)
    return {
        kind: {
            what: statistics.median_high(
                max(rank[kind][step][what] for rank in ranks) for step in range(len(steps))
            )
            for what in steps[0]
        }
        for kind, steps in ranks[0].items()
    }


def _count_steps(me: ThreadRank) -> dict[str, list[Counts]]:
    _verify_gradients(me)
    found: dict[str, list[Counts]] = {}
    for kind, step in _KINDS.items():
        for _ in range(1 + _STEPS):
            me.meet()
            before = me.counts()
            me.meet()
            step(me)
            me.meet()
            rise = {what: count - before[what] for what, count in me.counts().items()}
            found.setdefault(kind, []).append(rise)
        del found[kind][0]  # It may have filled the cache.
    return found


def _verify_gradients(me: ThreadRank) -> None:
    own = np.arange(GRADIENTS, dtype=np.float32).reshape(-1, 1) + me.rank
    expected = (own - me.rank) * me.size + sum(range(me.size))
    for handle in [me.allreduce(name, row, BATCHED) for name, row in zip(_NAMES, own)]:
        handle.wait()
    if not np.array_equal(own, expected):
        raise WrongResultError(f"{me.size} ranks summed their gradients wrongly")


def _together(me: ThreadRank) -> None:
    for handle in [me.allreduce(name, _EMPTY, BATCHED) for name in _NAMES]:
        me.wait_as_backward_does(handle)


def _stragglers(me: ThreadRank) -> None:
    """Gradients come in bursts, whose times and lengths differ from rank to rank."""
    generator, handles = random.Random(me.rank), []
    cuts = [0, *sorted(generator.sample(range(1, GRADIENTS), BURSTS - 1)), GRADIENTS]
    for start, end in zip(cuts, cuts[1:]):
        if me.rank == 0 and start:
            me.wait_until_idle()
        me.meet()
        time.sleep(generator.uniform(0, _BURST_SPREAD_SECONDS))
        handles += [me.allreduce(name, _EMPTY, BATCHED) for name in _NAMES[start:end]]
    for handle in handles:
        me.wait_as_backward_does(handle)


def _blocked(me: ThreadRank) -> None:
    """All ranks but one are blocked in a call, through rounds that the late one takes part in."""
    if me.rank == 0:
        pending = me.allreduce("accuracy", _EMPTY, PROMPT)
        me.wait_until_idle()
    me.allreduce("loss", _EMPTY, BLOCKING)
    if me.rank != 0:
        pending = me.allreduce("accuracy", _EMPTY, PROMPT)
    pending.wait()


def _one_by_one(me: ThreadRank) -> None:
    """The worst case: every rank has something pending, and each brings news at another time."""
    first, second = ("accuracy", "loss")[:: 1 if me.rank % 2 else -1]
    pending = me.allreduce(first, _EMPTY, PROMPT)
    time.sleep((me.rank + 1) / me.size * _ARRIVAL_SPREAD_SECONDS)
    me.wait_as_backward_does(me.allreduce(second, _EMPTY, PROMPT))
    me.wait_as_backward_does(pending)


def _data(me: ThreadRank) -> None:
    shard = np.full(SHARD_BYTES // FLOAT32_BYTES, me.rank, np.float32)
    me.allreduce("shard", shard, BLOCKING)
    if not (shard == sum(range(me.size))).all():
        raise WrongResultError(f"{me.size} ranks summed {SHARD_BYTES} B wrongly")


_KINDS = {
    "together": _together,
    "stragglers": _stragglers,
    "blocked": _blocked,
    "one_by_one": _one_by_one,
    "data": _data,
}
