"""The peak resident size of training steps. A job measures one library on one model."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Callable
from pathlib import Path

import torch

from ..plan import NO_COMMUNICATION, SHARDED, Plan
from ..pytorch.libraries import Gloo, Hpcdl, Trainer, local_trainer
from ..pytorch.memory import peak_bytes, reset_peak, resident_bytes
from ..pytorch.models import model_and_batches
from ..pytorch.training import step, verify_replicas
from ..records import append_record
from ..timing import Variant
from .sharding import adamw, sharded_trainer

_STEPS = 4  # hpcdl and DDP have their final buckets after two.
_M_MMAP_THRESHOLD, _MAPPED_BYTES = -3, 64 << 10  # See mallopt(3).


def run_plan(plan: Plan, folder: Path) -> None:
    (library,), (name,) = plan.libraries, plan.part_models
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _MAPPED_BYTES)  # Or freed tensors would stay resident.
    torch.set_num_threads(1)
    world = Hpcdl()
    world.init()
    plan.check_world(world.size, world.nodes)

    # Every job starts every library and loads its code, so that all have the same baseline.
    makers: dict[str, Callable[[torch.nn.Module], Trainer]] = {
        NO_COMMUNICATION: local_trainer,
        world.name: world.trainer,
    }
    gloo = None if Gloo.why_absent(world.size) else Gloo(world.rank, world.size, folder)
    if gloo:
        makers[gloo.name] = _default_ddp
    if has_state := "sharding" in plan.parts:
        makers = {SHARDED: sharded_trainer, **({gloo.name: _ddp_with_adamw} if gloo else {})}
    torch.manual_seed(0)  # hpcdl reports weights that differ between ranks.
    for make in makers.values():
        step(make(torch.nn.Linear(1, 1)), torch.ones(1))

    if library in makers:
        model, batches = model_and_batches(name, plan)
        gc.collect()
        libc.malloc_trim(0)  # Or the steps could use freed pages unseen.
        reset_peak()
        baseline = resident_bytes()
        trainer = makers[library](model)
        for _ in range(_STEPS):
            step(trainer, batches[world.rank])
        (peak,) = world.maximum([peak_bytes() - baseline])
        if library != NO_COMMUNICATION:
            verify_replicas({Variant(library, "default settings"): trainer}, world)
        gradients = sum(each.nbytes for each in model.parameters())
        figures = {"library": library, "peak_bytes": int(peak), "gradient_bytes": gradients}
        if has_state:
            (state,) = world.maximum([_state_bytes(trainer.optimizer)])
            figures.update(ranks=world.size, state_bytes=int(state))
        kind = "shard_memory" if has_state else "step_memory"
        append_record(folder, world.rank, kind, case=name, **figures)
    else:
        append_record(
            folder, world.rank, "absent", peer=library, reason=Gloo.why_absent(world.size)
        )
    world.barrier()
    if gloo:
        gloo.close()


def _default_ddp(model: torch.nn.Module) -> Trainer:
    return local_trainer(torch.nn.parallel.DistributedDataParallel(model))


def _ddp_with_adamw(model: torch.nn.Module) -> Trainer:
    return Trainer(torch.nn.parallel.DistributedDataParallel(model), adamw(model.parameters()))


def _state_bytes(optimizer: torch.optim.Optimizer) -> int:
    return sum(each.nbytes for entry in optimizer.state.values() for each in entry.values())
