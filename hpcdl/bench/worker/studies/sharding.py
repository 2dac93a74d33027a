"""AdamW steps with `shard=True`, beside one process's and beside ZeroRedundancyOptimizer's."""

from __future__ import annotations

import copy
import gc
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

import hpcdl.torch as hvd
from hpcdl.runtime import session

from ..plan import LEARNING_RATE, NO_COMMUNICATION, SHARDED, ZERO, Plan
from ..pytorch.libraries import Gloo, Hpcdl, Trainer
from ..pytorch.models import model_and_batches
from ..pytorch.training import step, step_calls, verify_replicas
from ..records import append_record
from ..timing import Variant, WrongResultError, fastest_forms, time_interleaved

# A smaller one would turn the rounding of a gradient near zero into a whole step.
_OPTIONS: dict[str, Any] = {"lr": LEARNING_RATE, "eps": 1e-4}
_CHECKED_STEPS = 2


def adamw(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, **_OPTIONS)


def sharded_trainer(model: Module, shard: bool = True) -> Trainer:
    plain = adamw(model.parameters())
    return Trainer(model, hvd.DistributedOptimizer(plain, model.named_parameters(), shard=shard))


def _zero_trainer(model: Module) -> Trainer:
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = ZeroRedundancyOptimizer(
        wrapped.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **_OPTIONS
    )
    return Trainer(wrapped, optimizer)


def run_plan(plan: Plan, folder: Path) -> None:
    torch.set_num_threads(1)
    world = Hpcdl()
    world.init()
    plan.check_world(world.size, world.nodes)
    has_gloo = Gloo.name in plan.libraries and not Gloo.why_absent(world.size)
    gloo = Gloo(world.rank, world.size, folder) if has_gloo else None
    for name in plan.models:
        gc.collect()  # Hooks keep the previous models alive in cycles.
        model, batches = model_and_batches(name, plan)
        trainers = {
            SHARDED: sharded_trainer(copy.deepcopy(model)),
            world.name: sharded_trainer(copy.deepcopy(model), shard=False),
        }
        if gloo:
            trainers[ZERO] = _zero_trainer(copy.deepcopy(model))
        alone = Trainer(model, adamw(model.parameters()))
        _verify(trainers, alone, batches, world.rank)
        sent = {who: _sent(trainers[who], batches, world) for who in (SHARDED, world.name)}
        distributed = {Variant(who, "AdamW"): trainer for who, trainer in trainers.items()}
        everyone = {**distributed, Variant(NO_COMMUNICATION, "AdamW"): alone}
        seconds = time_interleaved(step_calls(everyone, batches[world.rank]), world, plan)
        verify_replicas(distributed, world)
        figures = {"timings": fastest_forms(seconds), "sent_by_a_node": sent}
        append_record(folder, world.rank, "sharding", case=name, **figures)
    world.barrier()
    if gloo:
        gloo.close()


def _verify(trainers: dict[str, Trainer], alone: Trainer, batches: Tensor, rank: int) -> None:
    for _ in range(_CHECKED_STEPS):
        step(alone, batches.flatten(0, 1))
        for trainer in trainers.values():
            step(trainer, batches[rank])
    for who, trainer in trainers.items():
        for own, expected in zip(trainer.model.parameters(), alone.model.parameters()):
            if not torch.allclose(own, expected, rtol=0, atol=LEARNING_RATE / 10):
                raise WrongResultError(f"{who} has other weights than one process on all the data")


def _sent(trainer: Trainer, batches: Tensor, world: Hpcdl) -> int:
    """The bytes that a node hands to the network in a step."""
    counters = session.current().engine.counters
    before = counters()["network_bytes"]
    step(trainer, batches[world.rank])
    return int(sum(hvd.allgather_object(counters()["network_bytes"] - before)) // world.nodes)
