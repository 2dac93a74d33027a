"""hpcdl for Keras 3 and tf-keras, with Horovod's names: `import hpcdl.keras as hvd`."""

from hpcdl.keras import callbacks as callbacks
from hpcdl.keras import elastic as elastic
from hpcdl.keras.backends import backend
from hpcdl.keras.functions import *  # noqa: F403
from hpcdl.keras.optimizer import DistributedOptimizer as DistributedOptimizer
from hpcdl.keras.optimizer import PartialDistributedOptimizer as PartialDistributedOptimizer
from hpcdl.runtime.api import namespaces
from hpcdl.runtime.api.exports import *  # noqa: F403

Compression = backend.Compression

namespaces.export_imports(__name__, "callbacks", "elastic")
