"""`import horovod.tensorflow as hvd` gives the objects of `hpcdl.tensorflow`."""

from hpcdl import tensorflow as _front_end
from hpcdl.tensorflow import *  # noqa: F403

from ..common.timeline import start_timeline, stop_timeline
from . import compression, functions, mpi_ops, sync_batch_norm, util

__all__ = [
    "compression",
    "functions",
    "mpi_ops",
    "start_timeline",
    "stop_timeline",
    "sync_batch_norm",
    "util",
]
__all__ += _front_end.__all__
