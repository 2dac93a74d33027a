"""Ratios and differences from paired trials, with how sure they are."""

from __future__ import annotations

import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hpcdl.bench.worker.plan import BACKEND, BARRIER

_DDP_PEERS = ("gloo", "nccl")
_RESAMPLES = 400

Estimate = dict[str, Any]


def step_overheads(timings: Mapping[str, Any]) -> dict[str, Any]:
    """What each step takes beyond one with only a barrier.

    `ratio` is hpcdl's overhead over DDP's, or None where that is lost in the noise.
    """
    base = timings[BARRIER]["trials"]
    extra = {
        name: [own - bare for own, bare in zip(timings[name]["trials"], base)]
        for name in ("hpcdl", BACKEND, *_DDP_PEERS)
        if name in timings
    }
    peer = next((extra[name] for name in _DDP_PEERS if name in extra), None)
    return {
        "seconds": {name: statistics.median(each) for name, each in extra.items()},
        "ratio": _ratio_of_medians(extra["hpcdl"], peer) if peer else None,
    }


def time_over_ddp(timings: Mapping[str, Any]) -> Estimate | None:
    peer = next((timings[name] for name in _DDP_PEERS if name in timings), None)
    return paired_ratio(timings["hpcdl"]["trials"], peer["trials"]) if peer else None


def paired_ratio(own: Sequence[float], base: Sequence[float]) -> Estimate:
    ratios = [one / other for one, other in zip(own, base)]
    return _estimate(lambda trials: statistics.median(ratios[n] for n in trials), len(ratios))


def format_estimate(estimate: Estimate | None, style: str = ".2f") -> str:
    if estimate is None:
        return "unclear"
    low, high = estimate["interval"]
    return f"{estimate['value']:{style}} ({low:{style}} to {high:{style}})"


def format_change(ratio: Estimate) -> str:
    interval = [end - 1 for end in ratio["interval"]]
    return format_estimate({"value": ratio["value"] - 1, "interval": interval}, "+.1%")


def _ratio_of_medians(own: Sequence[float], peer: Sequence[float]) -> Estimate | None:
    def below(trials: Sequence[int]) -> float:
        return statistics.median(peer[n] for n in trials)

    def ratio(trials: Sequence[int]) -> float:
        return statistics.median(own[n] for n in trials) / max(below(trials), 1e-9)

    peer_is_clear = _estimate(below, len(peer))["interval"][0] > 0
    return _estimate(ratio, len(peer)) if peer_is_clear else None


def _estimate(statistic: Callable[[Sequence[int]], float], count: int) -> Estimate:
    """The statistic of all trials, and its 90% interval by resampling them."""
    trials, generator = range(count), random.Random(0)
    resampled = [statistic(generator.choices(trials, k=count)) for _ in range(_RESAMPLES)]
    low, *_, high = statistics.quantiles(resampled, n=20)
    return {"value": statistic(trials), "interval": [low, high]}
