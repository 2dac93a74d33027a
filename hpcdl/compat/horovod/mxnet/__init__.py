"""`import horovod.mxnet as hvd` gives the objects of `hpcdl.mxnet`."""

from hpcdl import mxnet as _front_end
from hpcdl.mxnet import *  # noqa: F403

from ..common.timeline import start_timeline, stop_timeline
from . import compression, functions, mpi_ops

__all__ = ["compression", "functions", "mpi_ops", "start_timeline", "stop_timeline"]
__all__ += _front_end.__all__
