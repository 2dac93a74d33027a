"""The benchmark of the other collectives. A size is that of each rank's float32 input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from ..plan import FLOAT32_BYTES, Plan
from ..pytorch.allreduce import pattern
from ..pytorch.libraries import Collective, Library
from ..timing import Contender, Team, WrongResultError, race


def time_collective(
    kind: str, size_bytes: int, libraries: Sequence[Library], team: Team, plan: Plan
) -> dict[Contender, list[float]]:
    share = max(1, size_bytes // FLOAT32_BYTES // team.size)
    source = torch.empty(share * team.size)
    forms = {
        Contender(library.name, form): collective
        for library in libraries
        for form, collective in library.collective_forms(kind, source).items()
    }
    _verify(kind, forms, source, team)
    source.zero_()  # A reduction in place would overflow.
    seconds = race({who: form.call for who, form in forms.items()}, team, plan.pace.shortened(2))
    _verify(kind, forms, source, team)
    return seconds


def _verify(
    kind: str, forms: Mapping[Contender, Collective], source: torch.Tensor, team: Team
) -> None:
    first = pattern(source.numel())  # Rank 0's input. Each other rank adds its number.
    share, ranks = first.chunk(team.size)[team.rank], torch.arange(team.size).unsqueeze(1)
    if kind == "broadcast":
        expected = first
    elif kind == "reducescatter":
        expected = share * team.size + ranks.sum()
    else:
        expected = ((first if kind == "allgather" else share) + ranks).flatten()
    for who, form in forms.items():
        torch.add(first, team.rank, out=source)
        if not torch.equal(form.result(), expected):
            raise WrongResultError(f"{who.library} ({who.form}) gave a wrong {kind}")
