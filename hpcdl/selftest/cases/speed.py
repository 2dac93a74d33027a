"""Times hpcdl beside torch's own library and bare MPI, as `hpcdl bench --quick` does."""

from __future__ import annotations

import contextlib
import ctypes
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import hpcdl
from hpcdl.bench.worker import timing
from hpcdl.bench.worker.plan import BARRIER, COPY, RESNET, Plan
from hpcdl.bench.worker.pytorch.allreduce import time_allreduce
from hpcdl.bench.worker.pytorch.libraries import Gloo, Hpcdl, HpcdlBackend, Library
from hpcdl.bench.worker.pytorch.packing import time_packing
from hpcdl.bench.worker.pytorch.training import time_training
from hpcdl.common.units import format_size
from hpcdl.runtime import gpu, gpu_aware_mpi, mpi, session
from hpcdl.selftest.cases.world import World, case

_CPU_SIZES = [4 << 10, 256 << 10, 16 << 20]
_GPU_SIZES = [*_CPU_SIZES, 128 << 20, 1 << 30]
_TRIALS, _TRIAL_SECONDS = 5, 0.005
_MOST_RANKS_FOR_RESNET = 16  # each rank computes all ranks' gradients, to check them


class _Torchs(Gloo):
    def __init__(self, backend: str, store: str) -> None:
        self.name = backend
        dist.init_process_group(backend, store, rank=hpcdl.rank(), world_size=hpcdl.size())


class _BareMpi(Library):
    """Through ctypes, since few sites have an mpi4py that is built for this MPI."""

    name = "mpi"

    def __init__(self) -> None:
        found = mpi.load().found
        self._library = library = ctypes.CDLL(str(found.library))
        self._handles: list[Any] = [0x4C00040A, 0x58000003, 0x44000000]  # as in csrc's abi.h
        self._in_place = ctypes.c_void_p(1 if found.is_open_mpi else -1)
        if found.is_open_mpi:
            names = "ompi_mpi_float", "ompi_mpi_op_sum", "ompi_mpi_comm_world"
            self._handles = [ctypes.byref(ctypes.c_char.in_dll(library, name)) for name in names]

    def barrier(self) -> None:
        self._library.MPI_Barrier(self._handles[-1])

    def allreduce_forms(self, tensor: torch.Tensor) -> dict[str, timing.Call]:
        data = self._in_place, ctypes.c_void_p(tensor.data_ptr()), tensor.numel()

        def allreduce() -> None:
            if timing.wait_for_device:
                timing.wait_for_device()  # MPI knows no streams
            self._library.MPI_Allreduce(*data, *self._handles)

        return {"MPI_Allreduce": allreduce}


def _has_bare_mpi(world: World) -> bool:
    if session.current().mpi_thread_level != mpi.THREAD_MULTIPLE:
        return False
    return not world.front.on_gpu or gpu_aware_mpi.why_not(gpu.vendor()) is None


@contextlib.contextmanager
def _libraries(world: World) -> Iterator[tuple[Hpcdl, list[Library], Plan]]:
    own, device = Hpcdl(), torch.device(world.front.device).type
    own.init()
    torch.set_num_threads(1)
    timing.wait_for_device = torch.cuda.synchronize if device == "cuda" else None
    with tempfile.TemporaryDirectory() as folder:
        store = hpcdl.broadcast_object(f"file://{folder}/store") if own.nodes == 1 else "env://"
        torchs = _Torchs("nccl" if device == "cuda" else "gloo", store)
        backend = HpcdlBackend(own.rank, own.size, Path(folder))
        libraries = [own, torchs, backend, *([_BareMpi()] if _has_bare_mpi(world) else [])]
        try:
            yield own, libraries, Plan(own.size, [], [], _TRIALS, _TRIAL_SECONDS, [], device=device)
        finally:
            torchs.close()
        own.barrier()


def _medians(seconds: dict[timing.Variant, list[float]]) -> dict[str, float]:
    fastest = timing.fastest_forms(seconds)
    return {name: each["seconds"] for name, each in fastest.items() if name not in (COPY, BARRIER)}


@case(any_size=True)
def beside_torch_and_mpi(world: World) -> dict[str, Any]:
    seconds = {}
    shares_gpu = os.environ.get("NCCL_HOSTID", "").startswith("hpcdl")
    with _libraries(world) as (own, libraries, plan):
        on_gpu = plan.device == "cuda"
        for size in () if shares_gpu else _GPU_SIZES if on_gpu else _CPU_SIZES:
            timed = time_allreduce(size, libraries, own, plan)
            seconds[f"allreduce of {format_size(size)}"] = _medians(timed)
        has_resnet = on_gpu and not shares_gpu and world.size <= _MOST_RANKS_FOR_RESNET
        for model in ["deep", *[RESNET] * has_resnet]:
            seconds[f"step of {model}"] = _medians(time_training(model, libraries, own, plan))
    if on_gpu and (packing := time_packing(torch.device("cuda"), _TRIALS)).get("copy_seconds"):
        both: Any = {"hpcdl": packing["packing_seconds"], "one_copy": packing["copy_seconds"]}
        seconds["packing and unpacking 100 MB"] = both
    return {"seconds": seconds}
