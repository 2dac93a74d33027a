"""The life cycle and topology calls, as methods."""

from hpcdl.runtime import common
from hpcdl.runtime.common import ProcessSet, global_process_set

from . import timeline

__all__ = ["HorovodBasics", "ProcessSet", "global_process_set"]


class HorovodBasics:
    Average, Sum, Adasum = common.Average, common.Sum, common.Adasum
    Min, Max, Product = common.Min, common.Max, common.Product

    init = staticmethod(common.init)
    shutdown = staticmethod(common.shutdown)
    is_initialized = staticmethod(common.is_initialized)
    rank = staticmethod(common.rank)
    size = staticmethod(common.size)
    local_rank = staticmethod(common.local_rank)
    local_size = staticmethod(common.local_size)
    cross_rank = staticmethod(common.cross_rank)
    cross_size = staticmethod(common.cross_size)
    is_homogeneous = staticmethod(common.is_homogeneous)
    mpi_built = staticmethod(common.mpi_built)
    mpi_enabled = staticmethod(common.mpi_enabled)
    mpi_threads_supported = staticmethod(common.mpi_threads_supported)
    gloo_built = staticmethod(common.gloo_built)
    gloo_enabled = staticmethod(common.gloo_enabled)
    nccl_built = staticmethod(common.nccl_built)
    ddl_built = staticmethod(common.ddl_built)
    ccl_built = staticmethod(common.ccl_built)
    cuda_built = staticmethod(common.cuda_built)
    rocm_built = staticmethod(common.rocm_built)
    start_timeline = staticmethod(timeline.start_timeline)
    stop_timeline = staticmethod(timeline.stop_timeline)

    def __init__(self, *library_path: str) -> None:
        """Horovod has a library for each framework. Here all share one runtime."""
