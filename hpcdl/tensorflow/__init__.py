"""hpcdl for TensorFlow, with Horovod's names: `import hpcdl.tensorflow as hvd`."""

from hpcdl.runtime.api import exports
from hpcdl.runtime.api.exports import *  # noqa: F403
from hpcdl.runtime.api.submodules import add_submodules
from hpcdl.tensorflow import elastic, objects
from hpcdl.tensorflow.consistency import check_consistency
from hpcdl.tensorflow.objects import *  # type: ignore[assignment]  # noqa: F403
from hpcdl.tensorflow.optimizer import DistributedOptimizer
from hpcdl.tensorflow.tape import DistributedGradientTape, PartialDistributedGradientTape
from hpcdl.tensorflow_ops import broadcasting, collectives, xla
from hpcdl.tensorflow_ops.broadcasting import *  # noqa: F403
from hpcdl.tensorflow_ops.collectives import *  # type: ignore[assignment]  # noqa: F403
from hpcdl.tensorflow_ops.compression import Compression
from hpcdl.tensorflow_ops.sync_batch_norm import SyncBatchNormalization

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

add_submodules(__name__, {"functions": __name__, "mpi_ops": __name__})
# Pickles and saved models name these two.
_SAVED = ["compression", "sync_batch_norm"]
add_submodules(__name__, {name: f"hpcdl.tensorflow_ops.{name}" for name in _SAVED})

xla.keep_xla_from_training_steps()
