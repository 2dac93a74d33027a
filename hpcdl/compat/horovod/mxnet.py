"""`import horovod.mxnet as hvd` gives the objects of `hpcdl.mxnet`."""

from hpcdl.mxnet import *  # noqa: F403
from hpcdl.runtime.api.namespaces import add_submodules

_NAMES = ["compression", "functions", "mpi_ops"]
add_submodules(__name__, {name: f"hpcdl.mxnet.{name}" for name in _NAMES})
