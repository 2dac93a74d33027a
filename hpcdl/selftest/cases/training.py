"""Trains in each way, and compares with one process on all the data."""

from __future__ import annotations

import contextlib
import copy
import importlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import hpcdl.torch as hvd
from hpcdl import torch_backend
from hpcdl.selftest.cases.world import World, case


@contextlib.contextmanager
def process_group() -> Iterator[None]:
    torch_backend.register()
    dist.init_process_group("hpcdl")
    try:
        yield
    finally:
        dist.destroy_process_group()


def _model(world: World) -> Any:
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 1)
    return nn.Sequential(*layers).to(world.front.device, torch.float64)


def _adam(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), 0.01)


def _train(world: World, model: nn.Module, optimizer: Any, rows: slice) -> list[Any]:
    for step in range(4):
        generator = torch.Generator().manual_seed(step)
        batch = torch.randn(world.size * 2, 2, 4, 4, dtype=torch.float64, generator=generator)
        optimizer.zero_grad()
        model(batch[rows].to(world.front.device)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    whole = (getattr(each, "full_tensor", each.detach) for each in model.parameters())
    return [gather() for gather in whole]


def _check_training(world: World, model: nn.Module, optimizer: Any) -> None:
    alone, mine = _model(world), slice(2 * world.rank, 2 * world.rank + 2)
    expected = _train(world, alone, _adam(alone), slice(None))
    assert_close(_train(world, model, optimizer, mine), expected)


@case(any_size=True)
def distributed_optimizer(world: World) -> None:
    model = _model(world).to(memory_format=torch.channels_last)
    model[0].weight.data += world.rank
    hvd.broadcast_parameters(model.state_dict(), 0)
    optimizer = hvd.DistributedOptimizer(_adam(model), model.named_parameters())
    _check_training(world, model, optimizer)

    resumed = _adam(model)
    if world.rank == 0:
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    hvd.broadcast_optimizer_state(resumed, 0)
    assert_close(resumed.state_dict()["state"], optimizer.state_dict()["state"])


@case(any_size=True)
def sharded_optimizer(world: World) -> None:
    model = _model(world)
    optimizer = hvd.DistributedOptimizer(_adam(model), model.named_parameters(), shard=True)
    _check_training(world, model, optimizer)


@case(any_size=True)
def the_gradient_of_a_collective(world: World) -> None:
    value = torch.ones(world.rank + 1, 2, device=world.front.device, requires_grad=True)
    torch.autograd.backward(hvd.allgather(value).sum())
    assert_close(value.grad, torch.ones_like(value))


@case(any_size=True)
def ddp(world: World) -> None:
    with process_group():
        model = _model(world).to(memory_format=torch.channels_last)
        _check_training(world, nn.parallel.DistributedDataParallel(model), _adam(model))


@case(any_size=True, when=lambda _: torch.__version__ >= "2.6")
def fsdp2(world: World) -> None:
    fully_shard = importlib.import_module("torch.distributed.fsdp").fully_shard
    with process_group():
        kind = torch.device(world.front.device).type
        mesh = dist.device_mesh.init_device_mesh(kind, (world.size,))
        model = _model(world)
        for module in (model[0], model[3], model):
            fully_shard(module, mesh=mesh)
        _check_training(world, model, _adam(model))
