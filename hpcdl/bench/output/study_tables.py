"""Shows the results that are not a time beside a peer's: counts, growth and shares."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import RenderableType

from hpcdl.bench.estimates import format_change, format_estimate
from hpcdl.bench.output.grid import LIBRARY_TITLES, grid
from hpcdl.bench.results import Results
from hpcdl.bench.worker.plan import (
    BACKEND,
    GRADIENTS,
    NO_COMMUNICATION,
    SHARD_BYTES,
    TIMELINE,
)
from hpcdl.common.units import format_number, format_seconds, format_size

Output = Iterator[RenderableType]

_NAMES = {**LIBRARY_TITLES, BACKEND: "hpcdl's torch backend", NO_COMMUNICATION: "Alone"}
_STEP_KINDS = {
    "together": f"{GRADIENTS} empty gradients, submitted together",
    "stragglers": f"{GRADIENTS} empty gradients, in bursts that differ from rank to rank",
    "blocked": "Two empty allreduces, with all ranks blocked on a late one",
    "one_by_one": "Two empty allreduces in opposite orders, with the ranks spread over 100 ms",
    "data": f"One allreduce of {format_size(SHARD_BYTES)}",
}


def render_studies(results: Results) -> Output:
    for key, show in _VIEWS.items():
        if results[key]:
            yield ""
            yield from show(results[key])


def _link(rows: Sequence[Results]) -> Output:
    yield "Bytes that a node sends to the others in one allreduce"
    counts = ((row["bytes"], *row["sent_by_a_node"].values()) for row in rows)
    yield grid(
        ["Size", "One rank a node", "Two ranks a node", ""],
        (
            [format_size(size), f"{one:,}", f"{two:,}", f"{two / one:.2f}x"]
            for size, one, two in counts
        ),
    )


def _timeline(found: Results) -> Output:
    without, recorded = (found["timings"][name]["seconds"] for name in ("hpcdl", TIMELINE))
    yield (
        f"The timeline changes the {found['model']} step by {format_change(found['cost'])}: "
        f"{format_seconds(recorded)} against {format_seconds(without)}."
    )


def _waiting(found: Results) -> Output:
    shares = (f"{_name(name)} {share:.1%}" for name, share in found["core_share"].items())
    yield f"Share of a core used in a wait of {found['seconds']:g} s: {', '.join(shares)}."


def _startup(seconds: Results) -> Output:
    times = (f"{_name(name)} {format_seconds(each)}" for name, each in seconds.items())
    yield f"Time to initialise on one host: {', '.join(times)}."


def _growth(rows: Sequence[Results]) -> Output:
    def label(row: Results) -> str:
        amount = row["amounts"][0]
        return format_size(amount) if row["work"] == "bytes" else f"{amount} tensors, {row['work']}"

    yield "Ten times the work; the factor has its 90% interval"
    yield grid(
        ["Work", "Library", "Once", "Ten times", "Factor"],
        (
            [label(row), _name(name), *map(format_seconds, pair), format_estimate(factor, ".1f")]
            for row in rows
            for (name, pair), factor in zip(row["seconds"].items(), row["factor"].values())
        ),
    )


def _memory_over_names(found: Results) -> Output:
    operations, resident = found["operations"], found["resident_bytes"]
    yield (
        f"From operation {operations[0]:,} to {operations[-1]:,}, each under a new name, resident "
        f"memory changed by {(resident[-1] - resident[0]) / 1024:+,.0f} KiB."
    )


def _scale(found: Results) -> Output:
    def cells(ranks: int, counts: Results) -> list[str]:
        figures = [counts["messages"], counts["bytes"]]
        shares = (each / math.log2(ranks) for each in figures)
        return [f"{each:,.0f}" for each in (ranks, counts["rounds"], *figures, *shares)]

    yield "What the busiest rank sends in a step, with ranks as threads and one to a node"
    headings = ["Ranks", "Rounds", "Messages", "Bytes", "Messages / log2", "Bytes / log2"]
    for kind, title in _STEP_KINDS.items():
        yield f"\n{title}"
        yield grid(headings, (cells(world["ranks"], world[kind]) for world in found["worlds"]))


def _recovery(found: Results) -> Output:
    yield (
        f"From the SIGKILL of one of {found['ranks']} ranks to the next step: hpcdl "
        f"{format_seconds(found['hpcdl_seconds'])}, a restart by torchrun "
        f"{format_seconds(found['torchrun_seconds'])} ({format_number(found['ratio'])}x)."
    )


def _name(library: str) -> str:
    return _NAMES.get(library, library)


_VIEWS: dict[str, Any] = {
    "link": _link,
    "timeline": _timeline,
    "waiting": _waiting,
    "startup": _startup,
    "growth": _growth,
    "memory_over_names": _memory_over_names,
    "scale": _scale,
    "recovery": _recovery,
}
