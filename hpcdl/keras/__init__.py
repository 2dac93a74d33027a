"""hpcdl for Keras 3 and tf-keras, with Horovod's names: `import hpcdl.keras as hvd`."""

from hpcdl.keras import callbacks, elastic, functions
from hpcdl.keras.backends import backend
from hpcdl.keras.functions import *  # noqa: F403
from hpcdl.keras.optimizer import DistributedOptimizer, PartialDistributedOptimizer
from hpcdl.runtime.api import exports
from hpcdl.runtime.api.exports import *  # noqa: F403

Compression = backend.Compression

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "PartialDistributedOptimizer",
    "callbacks",
    "elastic",
]
__all__ += exports.__all__
__all__ += functions.__all__
