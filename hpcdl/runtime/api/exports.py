"""The names that every front end exports as they are."""

from hpcdl.common.errors import (
    CollectiveError,
    DriftError,
    InitError,
    MismatchError,
    StalledError,
    StoppedError,
)
from hpcdl.runtime.api.lifecycle import (
    abort,
    cross_rank,
    cross_size,
    init,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
)
from hpcdl.runtime.api.probes import (
    ccl_built,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rocm_built,
)
from hpcdl.runtime.api.timeline import start_timeline, stop_timeline
from hpcdl.runtime.gpu import gpu_index, gpu_route
from hpcdl.runtime.ops.collectives import barrier, join
from hpcdl.runtime.ops.handles import poll, synchronize
from hpcdl.runtime.ops.objects import allgather_object, broadcast_object
from hpcdl.runtime.ops.operations import Adasum, Average, Max, Min, Product, Sum
from hpcdl.runtime.ops.set_registry import add_process_set, remove_process_set
from hpcdl.runtime.process_sets import ProcessSet, global_process_set
from hpcdl.runtime.training.preemption import preempted

HorovodInternalError = CollectiveError

__all__ = [
    "Adasum",
    "Average",
    "CollectiveError",
    "DriftError",
    "HorovodInternalError",
    "InitError",
    "Max",
    "Min",
    "MismatchError",
    "ProcessSet",
    "Product",
    "StalledError",
    "StoppedError",
    "Sum",
    "abort",
    "add_process_set",
    "allgather_object",
    "barrier",
    "broadcast_object",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "gpu_index",
    "gpu_route",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "poll",
    "preempted",
    "rank",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
    "synchronize",
]
