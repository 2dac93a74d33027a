"""Carries the counts of the largest simulated world over to a cluster. Nothing here is measured."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from hpcdl.bench.worker.plan import BURSTS, SHARD_BYTES

_GPUS = (8, 64, 512, 4096)
_GPUS_PER_NODE = 4
_LATENCY_SECONDS = 2e-6
_NODE_BYTES_PER_SECOND = 25e9  # 200 Gb/s
_GRADIENT_BYTES = 102_228_128  # ResNet-50 in float32
_COMPUTE_SECONDS = 0.1


def project(world: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "model": {
            "gpus_per_node": _GPUS_PER_NODE,
            "latency_seconds": _LATENCY_SECONDS,
            "node_bytes_per_second": _NODE_BYTES_PER_SECOND,
            "gradient_bytes": _GRADIENT_BYTES,
            "compute_seconds": _COMPUTE_SECONDS,
        },
        "from_ranks": world["ranks"],
        "steps": [_step(gpus, world) for gpus in _GPUS],
    }


def _step(gpus: int, world: Mapping[str, Any]) -> dict[str, float]:
    """A simulated rank is a node. Its ranks each send a shard of a batch, over one link."""
    nodes, counted = gpus // _GPUS_PER_NODE, world["ranks"]
    doublings = math.log2(nodes) / math.log2(counted)
    others = (1 - 1 / nodes) / (1 - 1 / counted)
    batches = _GRADIENT_BYTES / (SHARD_BYTES * _GPUS_PER_NODE)

    # Each batch is matched like one burst of a step with stragglers.
    ballots, shard = world["stragglers"], world["data"]
    coordination = _seconds(ballots["messages"], ballots["bytes"]) * doublings * batches / BURSTS
    data = batches * _seconds(
        shard["messages"] * doublings, shard["bytes"] * others * _GPUS_PER_NODE
    )
    return {
        "gpus": gpus,
        "coordination_seconds": coordination,
        "data_seconds": data,
        "efficiency": _COMPUTE_SECONDS / (_COMPUTE_SECONDS + coordination + data),
    }


def _seconds(messages: float, sent_bytes: float) -> float:
    return messages * _LATENCY_SECONDS + sent_bytes / _NODE_BYTES_PER_SECOND
