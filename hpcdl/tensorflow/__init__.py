"""hpcdl for TensorFlow, with Horovod's names: `import hpcdl.tensorflow as hvd`."""

from hpcdl.runtime.api import exports
from hpcdl.runtime.api.exports import *  # noqa: F403
from hpcdl.tensorflow import elastic, functions, mpi_ops, xla
from hpcdl.tensorflow.compression import Compression
from hpcdl.tensorflow.consistency import check_consistency
from hpcdl.tensorflow.functions import *  # type: ignore[assignment]  # noqa: F403
from hpcdl.tensorflow.mpi_ops import *  # type: ignore[assignment]  # noqa: F403
from hpcdl.tensorflow.optimizer import DistributedOptimizer
from hpcdl.tensorflow.sync_batch_norm import SyncBatchNormalization
from hpcdl.tensorflow.tape import DistributedGradientTape, PartialDistributedGradientTape

__all__ = [
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "PartialDistributedGradientTape",
    "SyncBatchNormalization",
    "check_consistency",
    "elastic",
]
__all__ += exports.__all__
__all__ += functions.__all__
__all__ += mpi_ops.__all__

xla.keep_xla_from_training_steps()
