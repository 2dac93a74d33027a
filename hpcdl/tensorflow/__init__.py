"""hpcdl for TensorFlow, with Horovod's names: `import hpcdl.tensorflow as hvd`."""

from hpcdl.runtime.api import exports
from hpcdl.runtime.api.exports import *  # noqa: F403
from hpcdl.tensorflow import elastic, objects
from hpcdl.tensorflow.consistency import check_consistency
from hpcdl.tensorflow.objects import *  # type: ignore[assignment]  # noqa: F403
from hpcdl.tensorflow.optimizer import DistributedOptimizer
from hpcdl.tensorflow.sync_batch_norm import SyncBatchNormalization
from hpcdl.tensorflow.tape import DistributedGradientTape, PartialDistributedGradientTape
from hpcdl.tensorflow_ops import broadcasting, collectives, xla
from hpcdl.tensorflow_ops.broadcasting import *  # noqa: F403
from hpcdl.tensorflow_ops.collectives import *  # type: ignore[assignment]  # noqa: F403
from hpcdl.tensorflow_ops.compression import Compression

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
__all__ += objects.__all__
__all__ += broadcasting.__all__
__all__ += collectives.__all__

xla.keep_xla_from_training_steps()
