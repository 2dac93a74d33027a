"""`import horovod.tensorflow as hvd` gives the objects of `hpcdl.tensorflow`."""

from hpcdl.runtime.api.namespaces import add_submodules
from hpcdl.tensorflow import *  # noqa: F403

from . import mpi_ops, util  # noqa: F401

_NAMES = ["compression", "elastic", "functions", "sync_batch_norm"]
add_submodules(__name__, {name: f"hpcdl.tensorflow.{name}" for name in _NAMES})
