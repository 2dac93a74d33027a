"""The benchmark of the five collectives. A size is that of each rank's float32 input."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from ..plan import BACKEND, SHARED_OUT, Plan, input_elements
from ..pytorch.allreduce import pattern
from ..pytorch.libraries import Collective, Library
from ..timing import SingleCalls, Variant, World, WrongResultError, time_interleaved


def time_collective(
    kind: str, size_bytes: int, libraries: Sequence[Library], world: World, plan: Plan
) -> dict[Variant, list[float]]:
    works, verify = checked_collectives(kind, size_bytes, libraries, world)
    seconds = time_interleaved(works, world, plan.shortened(2))
    verify()
    return seconds


def checked_collectives(
    kind: str, size_bytes: int, libraries: Sequence[Library], world: World
) -> tuple[dict[Variant, SingleCalls], Callable[[], None]]:
    """Every form has given the right result. The function checks that again."""
    elements = input_elements(kind, size_bytes, world.size)
    source, forms, works = torch.empty(elements), {}, {}
    for library in libraries:
        for name, form in library.collective_forms(kind, source).items():
            who = Variant("hpcdl" if library.name == BACKEND else library.name, name)
            forms[who], works[who] = form, library.single_calls(form.call, form.source)
    verify = partial(_verify, kind, forms, elements, world)
    verify()
    return works, verify


def _verify(kind: str, forms: Mapping[Variant, Collective], elements: int, world: World) -> None:
    first = pattern(elements)  # Rank 0's input. Each other rank adds its number.
    part = first.chunk(world.size)[world.rank] if kind in SHARED_OUT else first
    ranks = torch.arange(world.size).unsqueeze(1)
    if kind == "broadcast":
        expected = part
    elif kind in ("allreduce", "reducescatter"):
        expected = part * world.size + ranks.sum()
    else:
        expected = (part + ranks).flatten()
    for who, form in forms.items():
        if form.output is not None:
            form.output.zero_()  # Or a form could pass on what the one before it left.
        torch.add(first, world.rank, out=form.source)
        returned = form.call()
        output = torch.as_tensor(returned) if form.output is None else form.output
        if not torch.equal(output, expected):
            raise WrongResultError(f"{who.library} ({who.form}) gave a wrong {kind}")
