"""Shows benchmark results to people."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from rich import box
from rich.console import RenderableType
from rich.table import Table

from hpcdl.bench.suite import Results
from hpcdl.bench.units import format_number, format_seconds, format_size
from hpcdl.bench.worker.plan import (
    COPY,
    MULTI_WORKER,
    NO_COMMUNICATION,
    PACKED_BYTES,
    PACKED_TENSORS,
)

_ALLREDUCE_COLUMNS = {
    "hpcdl": "hpcdl",
    "horovod": "Horovod",
    "gloo": "Gloo",
    "nccl": "NCCL",
    "mpi4py": "mpi4py",
    COPY: "One copy",
}
_STEP_COLUMNS = {
    "hpcdl": "hpcdl",
    "horovod": "Horovod",
    "gloo": "DDP on Gloo",
    "nccl": "DDP on NCCL",
    MULTI_WORKER: "MultiWorker-\nMirroredStrategy",
    NO_COMMUNICATION: "Alone",
    f"horovod_{NO_COMMUNICATION}": "Alone, in\nHorovod's job",
}


def render(results: Results) -> Iterator[RenderableType]:
    host = results["host"]
    yield f"{results['ranks']} ranks of one thread on {host['cpus']} CPUs ({host['cpu']})."
    yield f"Medians of {results['trials']} trials; a ratio is the peer's time over hpcdl's."
    if results["ranks"] > host["cpus"]:
        yield "There are more ranks than CPUs, which is hardest on libraries that spin."
    if rows := results["allreduce"]:
        yield "\nAllreduce: float32 sum in place"
        yield _table("Size", [format_size(row["bytes"]) for row in rows], rows, _ALLREDUCE_COLUMNS)
    if rows := results["steps"]:
        yield "\nTraining step; alone means without communication"
        yield _table("Model", [row["model"] for row in rows], rows, _STEP_COLUMNS)
    yield ""
    if gpu := results["gpu"]:
        yield f"On {gpu['name']}, by the route {gpu['route']}."
        if gpu["packing_seconds"]:
            yield (
                f"Packing and unpacking {PACKED_TENSORS} tensors of {PACKED_BYTES / 1e6:.0f} MB "
                f"in all took {format_seconds(gpu['packing_seconds'])}, which is "
                f"{2 * gpu['copy_seconds'] / gpu['packing_seconds']:.0%} of the copy bandwidth."
            )
    if memory := results["memory"]:
        yield (
            f"hpcdl's extra peak memory per rank for {format_size(memory['tensor_bytes'])}: "
            f"{format_size(memory['extra_peak_bytes'])}, shared pages included "
            f"({format_size(memory['shared_mapped_bytes'])} of shared memory is mapped)."
        )
    for name, version in results["versions"].items():
        yield f"{name}: {version}"
    for name, reason in results["absent"].items():
        yield f"{name} was not measured: {reason}"


def _table(
    heading: str, labels: Sequence[str], rows: Sequence[Results], columns: Mapping[str, str]
) -> Table:
    present = [name for name in columns if name in rows[0]["timings"]]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(heading, justify="right", overflow="fold")
    for name in present:
        table.add_column(columns[name], justify="right", overflow="fold")
        if name in rows[0]["speedup"]:
            table.add_column(justify="right", style="bold", overflow="fold")
    for label, row in zip(labels, rows):
        cells = [label]
        for name in present:
            cells.append(format_seconds(row["timings"][name]["seconds"]))
            if name in row["speedup"]:
                cells.append(f"{format_number(row['speedup'][name])}x")
        table.add_row(*cells)
    return table
