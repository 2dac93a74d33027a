"""hpcdl for MXNet, with Horovod's names: `import hpcdl.mxnet as hvd`."""

from hpcdl.mxnet import collectives
from hpcdl.mxnet.broadcasting import broadcast_parameters
from hpcdl.mxnet.collectives import *  # noqa: F403
from hpcdl.mxnet.compression import Compression
from hpcdl.mxnet.consistency import check_consistency
from hpcdl.mxnet.optimizer import DistributedOptimizer, DistributedTrainer
from hpcdl.runtime.api import exports
from hpcdl.runtime.api.exports import *  # noqa: F403
from hpcdl.runtime.api.submodules import add_submodules

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "DistributedTrainer",
    "broadcast_parameters",
    "check_consistency",
]
__all__ += exports.__all__
__all__ += collectives.__all__

add_submodules(__name__, {"functions": __name__, "mpi_ops": __name__})
