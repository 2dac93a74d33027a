"""The allreduce benchmark: a float32 sum in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import torch

from ..plan import COPY, FLOAT32_BYTES, Plan
from ..timing import Call, Variant, World, WrongResultError, time_interleaved
from .libraries import Library

# A prime, so that a chunk in the wrong place shows; small, so that every sum is exact.
_PATTERN_PERIOD = 1021


def time_allreduce(
    size_bytes: int, libraries: Sequence[Library], world: World, plan: Plan
) -> dict[Variant, list[float]]:
    tensor = torch.empty(size_bytes // FLOAT32_BYTES, dtype=torch.float32, device=plan.device)
    works = {
        Variant(library.name, form): library.single_calls(call, tensor)
        for library in libraries
        for form, call in library.allreduce_forms(tensor).items()
    }
    sums = {who: work.call for who, work in works.items()}
    copy = partial(torch.empty_like(tensor).copy_, tensor)
    works[Variant(COPY, "Tensor.copy_")] = libraries[0].single_calls(copy, tensor)

    verify_sums(sums, tensor, world)
    seconds = time_interleaved(works, world, plan)
    verify_sums(sums, tensor, world)  # Again, now that the libraries' caches are warm.
    return seconds


def pattern(elements: int, period: int = _PATTERN_PERIOD) -> torch.Tensor:
    return torch.arange(1.0, period + 1).repeat(elements // period + 1)[:elements]


def verify_sums(sums: Mapping[Variant, Call], tensor: torch.Tensor, world: World) -> None:
    first = pattern(tensor.numel()).to(tensor.device)
    expected = (first * world.size).add_(sum(range(world.size)))
    for who, call in sums.items():
        torch.add(first, world.rank, out=tensor)
        call()
        if not torch.equal(tensor, expected):
            size_bytes = tensor.numel() * FLOAT32_BYTES
            raise WrongResultError(f"{who.library} ({who.form}) summed {size_bytes} B wrongly")
