"""The look and the titles that the benchmark's tables share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from hpcdl.bench.worker.plan import COPY

LIBRARY_TITLES = {
    "hpcdl": "hpcdl",
    "horovod": "Horovod",
    "gloo": "Gloo",
    "nccl": "NCCL",
    "mpi4py": "mpi4py",
    COPY: "One copy",
}


def grid(headings: Sequence[str], rows: Iterable[Iterable[str]]) -> Table:
    """A column without a heading holds the ratios of the one before it."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold", style="" if heading else "bold")
    for cells in rows:
        table.add_row(*map(Text, cells))
    return table
