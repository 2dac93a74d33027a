"""hpcdl for MXNet, with Horovod's names: `import hpcdl.mxnet as hvd`."""

from hpcdl.mxnet import mpi_ops
from hpcdl.mxnet.compression import Compression
from hpcdl.mxnet.consistency import check_consistency
from hpcdl.mxnet.functions import broadcast_parameters
from hpcdl.mxnet.mpi_ops import *  # noqa: F403
from hpcdl.mxnet.optimizer import DistributedOptimizer, DistributedTrainer
from hpcdl.runtime.api import exports
from hpcdl.runtime.api.exports import *  # noqa: F403

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "DistributedTrainer",
    "broadcast_parameters",
    "check_consistency",
]
__all__ += exports.__all__
__all__ += mpi_ops.__all__
