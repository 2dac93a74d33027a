"""hpcdl for PyTorch, with Horovod's names: `import hpcdl.torch as hvd`."""

import importlib

from hpcdl.runtime.api import exports
from hpcdl.runtime.api.exports import *  # noqa: F403
from hpcdl.runtime.api.submodules import add_submodules
from hpcdl.torch import collectives, elastic
from hpcdl.torch.broadcasting import broadcast_optimizer_state, broadcast_parameters
from hpcdl.torch.checkpoints import load_checkpoint, save_checkpoint
from hpcdl.torch.collectives import *  # noqa: F403
from hpcdl.torch.compression import Compression
from hpcdl.torch.consistency import check_consistency
from hpcdl.torch.optimizer import DistributedOptimizer
from hpcdl.torch.sync_batch_norm import SyncBatchNorm

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "SyncBatchNorm",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "check_consistency",
    "elastic",
    "load_checkpoint",
    "save_checkpoint",
]
__all__ += exports.__all__
__all__ += collectives.__all__

add_submodules(__name__, {"functions": __name__, "mpi_ops": __name__})

# torch loads this entry point by its name from 2.5 on. Do the same for an older one.
importlib.import_module("hpcdl.torch_backend").register()
