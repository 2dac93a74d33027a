"""`import horovod.torch as hvd` gives the objects of `hpcdl.torch`."""

from hpcdl import torch as _front_end
from hpcdl.torch import *  # noqa: F403

from ..common.timeline import start_timeline, stop_timeline
from . import compression, functions, mpi_ops, optimizer, sync_batch_norm

__all__ = [
    "compression",
    "functions",
    "mpi_ops",
    "optimizer",
    "start_timeline",
    "stop_timeline",
    "sync_batch_norm",
]
__all__ += _front_end.__all__
