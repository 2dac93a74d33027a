"""hpcdl's other reductions beside its float32 sum, all in place and on equally many bytes."""

from __future__ import annotations

from functools import partial

import torch

from ..plan import ADASUM, FLOAT32_BYTES, SUMS, Plan
from ..pytorch.allreduce import pattern
from ..pytorch.libraries import Hpcdl
from ..timing import Call, Variant, World, WrongResultError, time_interleaved

_EXACT_IN_BFLOAT16 = 251


def time_reductions(size_bytes: int, world: Hpcdl, plan: Plan) -> dict[Variant, list[float]]:
    # They share the memory, so that none is luckier with the cache.
    memory = torch.empty(size_bytes // FLOAT32_BYTES)
    tensors = {name: memory.view(getattr(torch, name)) for name in SUMS}
    allreduce_, hvd = world.hvd.allreduce_, world.hvd
    sums = {name: partial(allreduce_, tensor, op=hvd.Sum) for name, tensor in tensors.items()}
    adasum = partial(allreduce_, memory, op=hvd.Adasum)

    def verify() -> None:
        for name, call in sums.items():
            _verify_sum(call, tensors[name], world)
        _verify_adasum(adasum, memory, world)

    verify()
    works = {
        Variant(name, "allreduce_"): world.single_calls(call, tensors.get(name, memory))
        for name, call in {**sums, ADASUM: adasum}.items()
    }
    seconds = time_interleaved(works, world, plan.shortened(2))
    verify()
    return seconds


def _verify_sum(call: Call, tensor: torch.Tensor, world: World) -> None:
    values = pattern(tensor.numel(), _EXACT_IN_BFLOAT16)
    tensor.copy_(values + world.rank % 2)
    call()
    if not torch.equal(tensor, (values * world.size + world.size // 2).to(tensor.dtype)):
        raise WrongResultError(f"hpcdl summed {tensor.dtype} wrongly")


def _verify_adasum(call: Call, tensor: torch.Tensor, world: World) -> None:
    """Adasum adds orthogonal inputs and averages equal ones."""
    whole = pattern(tensor.numel())
    own_part = torch.zeros_like(whole)
    own_part[world.rank :: world.size] = whole[world.rank :: world.size]
    for given in (own_part, whole):
        tensor.copy_(given)
        call()
        if not torch.allclose(tensor, whole, rtol=1e-4):
            raise WrongResultError("hpcdl gave a wrong Adasum")
