"""What the user asks `hpcdl bench` for, and what there is to choose from."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hpcdl.bench.job import BenchError
from hpcdl.bench.worker.plan import MULTI_WORKER, Plan

PEERS = {"pytorch": ("horovod", "gloo", "mpi4py"), "tensorflow": (MULTI_WORKER,)}
# MultiWorkerMirroredStrategy starts a server that listens on all interfaces, for anyone.
DEFAULT_PEERS = {**PEERS, "tensorflow": ("none",)}
GPU_PEERS = ("nccl",)
SIZES = "4,1KiB,16KiB,64KiB,256KiB,1MiB,4MiB,16MiB,128MiB"
QUICK_SIZES = "4,64KiB,1MiB,16MiB"
PART_SIZES = "8,1KiB,64KiB,1MiB,16MiB"
TUNING_SIZES = "1MiB,16MiB"
LADDER_SIZES = "1KiB,4KiB,16KiB,64KiB,256KiB,1MiB,4MiB,16MiB"
DEFAULT_STEPS = ("wide", "deep")
DEFAULT_PARTS = ("allreduce", "steps")
EXTRA_PARTS = (
    *("memory", "collectives", "reductions", "timeline", "waiting"),
    *("startup", "growth", "scale", "recovery", "sharding"),
)
PARTS = (*DEFAULT_PARTS, *EXTRA_PARTS)

_PACKAGES = {"pytorch": "torch", "tensorflow": "tensorflow"}
_CASE_SECONDS = 20.0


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
    part_models: Sequence[str] = ()
    trials: int | None = None
    hosts: Sequence[str] = ()
    link_bits_per_second: int | None = None

    def plan(self, libraries: list[str], parts: Sequence[str] = ()) -> Plan:
        """`parts` are those that the job can measure, besides allreduce and steps."""
        trials, trial_seconds = (3, 0.005) if self.quick else (25, 0.025)
        return Plan(
            self.ranks,
            list(self.sizes_bytes),
            list(self.models),
            self.trials or trials,
            trial_seconds,
            libraries,
            program=f"{self.framework}_rank",
            device=self.device,
            nodes=len(self.hosts),
            quick=self.quick,
            case_seconds=None if self.trials else _CASE_SECONDS,
            parts=[part for part in parts if part in self.parts],
            part_sizes_bytes=list(self.part_sizes_bytes),
            part_models=list(self.part_models),
        )

    def require_framework(self) -> None:
        if not importlib.util.find_spec(package := _PACKAGES[self.framework]):
            raise BenchError(f"the benchmarks need {package}: pip install 'hpcdl[{package}]'")


def default_framework() -> str:
    """That of the loaded module, or else the first that is installed."""
    if (loaded := os.environ.get("HPCDL_FRAMEWORK", "")) in PEERS:
        return loaded
    installed = (name for name, package in _PACKAGES.items() if importlib.util.find_spec(package))
    return next(installed, "pytorch")
