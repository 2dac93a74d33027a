"""Shows benchmark results to people: first the times beside the peers', then the rest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from rich.console import RenderableType
from rich.table import Table

from hpcdl.bench.estimates import format_estimate
from hpcdl.bench.output.grid import LIBRARY_TITLES, grid
from hpcdl.bench.output.study_tables import render_studies
from hpcdl.bench.results import Results
from hpcdl.bench.worker.plan import (
    ADASUM,
    BACKEND,
    BARRIER,
    MULTI_WORKER,
    NO_COMMUNICATION,
    PACKED_BYTES,
    PACKED_TENSORS,
    SUMS,
)
from hpcdl.common.units import format_number, format_seconds, format_size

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
    if results["versions"]:  # Scale and recovery have ranks of their own.
        yield from _setting(results)
    if rows := results["allreduce"]:
        yield "\nAllreduce: float32 sum in place"
        yield _table("Size", [format_size(row["bytes"]) for row in rows], rows, LIBRARY_TITLES)
    if rows := results["steps"]:
        yield "\nTraining step; alone means without communication"
        yield _table("Model", [row["model"] for row in rows], rows, _STEP_COLUMNS)
    yield from _overheads([row for row in results["steps"] if "overhead" in row])
    yield from _backend(results)
    if rows := results["collectives"]:
        yield "\nOther collectives: float32, by the size of a rank's input"
        labels = [f"{row['collective']} {format_size(row['bytes'])}" for row in rows]
        yield _table("Collective", labels, rows, LIBRARY_TITLES)
    if rows := results["reductions"]:
        yield "\nOther reductions; a ratio is the time over a float32 sum's of as many bytes"
        columns = {**{name: name for name in SUMS}, ADASUM: "Adasum"}
        yield _table("Size", [format_size(row["bytes"]) for row in rows], rows, columns, "cost")
    yield from render_studies(results)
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


def _setting(results: Results) -> Iterator[str]:
    host = results["host"]
    place = ", ".join(results["hosts"]) or f"{host['cpus']} CPUs ({host['cpu']})"
    yield f"{results['ranks']} ranks of one thread on {place}."
    yield f"Medians of up to {results['trials']} trials; a ratio is the peer's time over hpcdl's."
    if not results["hosts"] and results["ranks"] > host["cpus"]:
        yield "There are more ranks than CPUs, which is hardest on libraries that spin."


def _overheads(rows: Sequence[Results]) -> Iterator[RenderableType]:
    if not rows:
        return
    yield "\nTime beyond a step with only a barrier, and hpcdl's over DDP's (90% interval)"
    names = list(rows[0]["overhead"]["seconds"])
    headings = [{**_STEP_COLUMNS, BACKEND: "DDP on hpcdl"}[name] for name in names]
    yield grid(
        ["Model", "Barrier step", *headings, "Ratio"],
        (
            [
                row["model"],
                format_seconds(row["timings"][BARRIER]["seconds"]),
                *(format_seconds(row["overhead"]["seconds"][name]) for name in names),
                format_estimate(row["overhead"]["ratio"]),
            ]
            for row in rows
        ),
    )


def _backend(results: Results) -> Iterator[RenderableType]:
    cases = {f"all_reduce {format_size(row['bytes'])}": row for row in results["allreduce"]}
    cases |= {f"DDP {row['model']}": row for row in results["steps"]}
    rows = {label: row for label, row in cases.items() if BACKEND in row["timings"]}
    if rows:
        yield "\nThe backends of torch.distributed"
        columns = {BACKEND: "hpcdl", "gloo": "Gloo"}
        yield _table("Case", list(rows), list(rows.values()), columns, "backend_speedup")


def _table(
    heading: str,
    labels: Sequence[str],
    rows: Sequence[Results],
    columns: Mapping[str, str],
    ratios: str = "speedup",
) -> Table:
    present = [name for name in columns if name in rows[0]["timings"]]
    headings = [heading]
    for name in present:
        headings += [columns[name], ""] if name in rows[0][ratios] else [columns[name]]

    def cells(label: str, row: Results) -> Iterator[str]:
        yield label
        for name in present:
            yield format_seconds(row["timings"][name]["seconds"])
            if name in row[ratios]:
                yield f"{format_number(row[ratios][name])}x"

    return grid(headings, map(cells, labels, rows))
