"""The benchmark of the other collectives. A size is that of each rank's float32 input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from ..plan import FLOAT32_BYTES, Plan
from ..pytorch.allreduce import pattern
from ..pytorch.libraries import Collective, Library
from ..timing import Variant, World, WrongResultError, time_interleaved


def time_collective(
    kind: str, size_bytes: int, libraries: Sequence[Library], world: World, plan: Plan
) -> dict[Variant, list[float]]:
    share = max(1, size_bytes // FLOAT32_BYTES // world.size)
    source = torch.empty(share * world.size)
    forms = {
        Variant(library.name, form): collective
        for library in libraries
        for form, collective in library.collective_forms(kind, source).items()
    }
    _verify(kind, forms, source, world)
    source.zero_()  # A reduction in place would overflow.
    calls = {who: form.call for who, form in forms.items()}
    seconds = time_interleaved(calls, world, plan.shortened(2))
    _verify(kind, forms, source, world)
    return seconds


def _verify(
    kind: str, forms: Mapping[Variant, Collective], source: torch.Tensor, world: World
) -> None:
    first = pattern(source.numel())  # Rank 0's input. Each other rank adds its number.
    share, ranks = first.chunk(world.size)[world.rank], torch.arange(world.size).unsqueeze(1)
    if kind == "broadcast":
        expected = first
    elif kind == "reducescatter":
        expected = share * world.size + ranks.sum()
    else:
        expected = ((first if kind == "allgather" else share) + ranks).flatten()
    for who, form in forms.items():
        torch.add(first, world.rank, out=source)
        if not torch.equal(form.result(), expected):
            raise WrongResultError(f"{who.library} ({who.form}) gave a wrong {kind}")
