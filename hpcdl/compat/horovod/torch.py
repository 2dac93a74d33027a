"""`import horovod.torch as hvd` gives the objects of `hpcdl.torch`."""

from hpcdl.runtime.api.namespaces import add_submodules
from hpcdl.torch import *  # noqa: F403

_NAMES = ["compression", "functions", "mpi_ops", "optimizer", "sync_batch_norm"]
_NAMES += ["elastic", "elastic.sampler", "elastic.state"]
add_submodules(__name__, {name: f"hpcdl.torch.{name}" for name in _NAMES})
