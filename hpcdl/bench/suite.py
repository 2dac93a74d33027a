"""Runs the benchmarks for hpcdl and every peer that is present, and joins their results."""

from __future__ import annotations

import importlib.util
import os
import platform
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpcdl.bench import launchers
from hpcdl.bench.job import BenchError
from hpcdl.bench.overheads import step_overheads
from hpcdl.bench.worker.plan import (
    BACKEND,
    BARRIER,
    COLLECTIVES,
    COPY,
    MULTI_WORKER,
    NO_COMMUNICATION,
    SUMS,
    Plan,
)
from hpcdl.bench.worker.records import Record

PEERS = {"pytorch": ("horovod", "gloo", "mpi4py"), "tensorflow": (MULTI_WORKER,)}
GPU_PEERS = ("nccl",)
_PACKAGES = {"pytorch": "torch", "tensorflow": "tensorflow"}
SIZES = "4,1KiB,16KiB,64KiB,256KiB,1MiB,4MiB,16MiB,128MiB"
QUICK_SIZES = "4,64KiB,1MiB,16MiB"
PART_SIZES = "64KiB,256KiB,1MiB,16MiB"
DEFAULT_PARTS = ("allreduce", "steps")
PARTS = (*DEFAULT_PARTS, "collectives", "reductions")
_RACE_SECONDS = 25.0

Results = dict[str, Any]
OnProgress = Callable[[str], None]


@dataclass(frozen=True)
class Request:
    ranks: int
    sizes_bytes: Sequence[int]
    models: Sequence[str]
    peers: Sequence[str]
    quick: bool = False
    mpi_home: Path | None = None
    horovod_python: Path | None = None
    framework: str = "pytorch"
    device: str = "cpu"
    parts: Sequence[str] = ()
    part_sizes_bytes: Sequence[int] = ()
    trials: int | None = None

    def plan(self, libraries: list[str], parts: Sequence[str] = ()) -> Plan:
        """`parts` are those that the job can measure besides allreduce and steps."""
        trials, trial_seconds = (3, 0.005) if self.quick else (25, 0.025)
        return Plan(
            self.ranks,
            list(self.sizes_bytes),
            list(self.models),
            self.trials or trials,
            trial_seconds,
            libraries,
            self.framework,
            self.device,
            race_seconds=None if self.trials else _RACE_SECONDS,
            parts=[part for part in parts if part in self.parts],
            part_sizes_bytes=list(self.part_sizes_bytes),
        )


def default_framework() -> str:
    """That of the loaded module, or else the first that is installed."""
    if (loaded := os.environ.get("HPCDL_FRAMEWORK", "")) in PEERS:
        return loaded
    installed = (name for name, package in _PACKAGES.items() if importlib.util.find_spec(package))
    return next(installed, "pytorch")


def run_suite(request: Request, on_progress: OnProgress) -> Results:
    """Returns what `--json` prints."""
    if not importlib.util.find_spec(package := _PACKAGES[request.framework]):
        raise BenchError(f"the benchmarks need {package}: pip install 'hpcdl[{package}]'")
    absent: dict[str, str] = {}
    launcher_name, own = _measure_hpcdl(request, absent, on_progress)
    horovod = _measure_horovod(request, absent, on_progress)

    versions = {r["library"]: r["version"] for r in _of_kind("version", own + horovod)}
    return {
        "framework": request.framework,
        "device": request.device,
        "ranks": request.ranks,
        "trials": request.plan([]).trials,
        "launcher": launcher_name,
        "host": {"cpu": _cpu_name(), "cpus": len(os.sched_getaffinity(0))},
        "versions": versions,
        "absent": absent | {r["peer"]: r["reason"] for r in _of_kind("absent", own)},
        "allreduce": _rows("bytes", _of_kind("allreduce", own), _of_kind("allreduce", horovod)),
        "steps": _rows("model", _of_kind("step", own), _of_kind("step", horovod)),
        "collectives": [
            {"collective": kind, **row}
            for kind in COLLECTIVES
            for row in _rows("bytes", _of_kind(kind, own), [])
        ],
        "reductions": list(map(_reduction_row, _of_kind("reductions", own))),
        "gpu": next((record["facts"] for record in _of_kind("gpu", own)), None),
        "memory": next((record["usage"] for record in _of_kind("memory", own)), None),
    }


def _measure_hpcdl(
    request: Request, absent: dict[str, str], on_progress: OnProgress
) -> tuple[str, list[Record]]:
    """hpcdl and all peers but Horovod share one job, so that their trials interleave."""
    libraries = [
        "hpcdl",
        *(name for name in ("gloo", *GPU_PEERS, MULTI_WORKER) if name in request.peers),
    ]
    if (request.framework, request.device) == ("pytorch", "cpu"):
        libraries.append(BACKEND)
    launcher = launchers.hpcdl_run(request.ranks)
    with tempfile.TemporaryDirectory(prefix="hpcdl-bench-") as links:
        if "mpi4py" in request.peers and (request.sizes_bytes or "collectives" in request.parts):
            try:
                launcher = launchers.mpi4py_mpiexec(request.ranks, request.mpi_home, Path(links))
                libraries.append("mpi4py")
            except BenchError as error:
                absent["mpi4py"] = str(error)
        plan = request.plan(libraries, ["collectives", "reductions"])
        return launcher.name, launcher.measure(plan, on_progress)


def _measure_horovod(
    request: Request, absent: dict[str, str], on_progress: OnProgress
) -> list[Record]:
    """Always a job of its own: its background thread would disturb the others' trials."""
    plan = request.plan(["horovod"])
    if "horovod" not in request.peers or not plan.cases:
        return []
    try:
        launcher = launchers.horovod_mpiexec(
            request.ranks, request.horovod_python, request.mpi_home
        )
        return launcher.measure(plan, on_progress)
    except BenchError as error:
        absent["horovod"] = str(error)
        return []


def _rows(case_name: str, own: list[Record], horovod: list[Record]) -> list[Results]:
    horovod_timings = {record["case"]: record["timings"] for record in horovod}
    rows = []
    for record in own:
        timings = dict(record["timings"])
        for name, timing in horovod_timings.get(record["case"], {}).items():
            # Horovod has another torch and ran at another time, so its baselines stay apart.
            timings[f"horovod_{name}" if name in (COPY, NO_COMMUNICATION) else name] = timing
        hpcdl_seconds = timings["hpcdl"]["seconds"]
        peers = (peer for each in (*PEERS.values(), GPU_PEERS) for peer in each if peer in timings)
        speedup = {peer: timings[peer]["seconds"] / hpcdl_seconds for peer in peers}
        rows.append({case_name: record["case"], "timings": timings, "speedup": speedup})
        if BACKEND in timings:
            over = timings[BACKEND]["seconds"]
            rows[-1]["backend_speedup"] = {
                peer: timings[peer]["seconds"] / over for peer in speedup if peer == "gloo"
            }
        if BARRIER in timings:
            rows[-1]["overhead"] = step_overheads(timings)
    return rows


def _reduction_row(record: Record) -> Results:
    timings = record["timings"]
    base = timings[SUMS[0]]["seconds"]
    cost = {name: timing["seconds"] / base for name, timing in timings.items() if name != SUMS[0]}
    return {"bytes": record["case"], "timings": timings, "cost": cost}


def _of_kind(kind: str, records: list[Record]) -> list[Record]:
    return [record for record in records if record["kind"] == kind]


def _cpu_name() -> str:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return model[1] if model else platform.machine()
