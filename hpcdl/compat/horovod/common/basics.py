"""The life cycle and topology calls, as methods."""

from hpcdl.runtime.api import exports
from hpcdl.runtime.api.exports import ProcessSet, global_process_set

from . import timeline

__all__ = ["HorovodBasics", "ProcessSet", "global_process_set"]


class HorovodBasics:
    Average, Sum, Adasum = exports.Average, exports.Sum, exports.Adasum
    Min, Max, Product = exports.Min, exports.Max, exports.Product

    init = staticmethod(exports.init)
    shutdown = staticmethod(exports.shutdown)
    is_initialized = staticmethod(exports.is_initialized)
    rank = staticmethod(exports.rank)
    size = staticmethod(exports.size)
    local_rank = staticmethod(exports.local_rank)
    local_size = staticmethod(exports.local_size)
    cross_rank = staticmethod(exports.cross_rank)
    cross_size = staticmethod(exports.cross_size)
    is_homogeneous = staticmethod(exports.is_homogeneous)
    mpi_built = staticmethod(exports.mpi_built)
    mpi_enabled = staticmethod(exports.mpi_enabled)
    mpi_threads_supported = staticmethod(exports.mpi_threads_supported)
    gloo_built = staticmethod(exports.gloo_built)
    gloo_enabled = staticmethod(exports.gloo_enabled)
    nccl_built = staticmethod(exports.nccl_built)
    ddl_built = staticmethod(exports.ddl_built)
    ccl_built = staticmethod(exports.ccl_built)
    cuda_built = staticmethod(exports.cuda_built)
    rocm_built = staticmethod(exports.rocm_built)
    start_timeline = staticmethod(timeline.start_timeline)
    stop_timeline = staticmethod(timeline.stop_timeline)

    def __init__(self, *library_path: str) -> None:
        """Horovod has a library for each framework. Here all share one runtime."""
