from hpcdl.runtime.ops.objects import allgather_object, broadcast_object
from hpcdl.torch.broadcasting import broadcast_optimizer_state, broadcast_parameters

__all__ = [
    "allgather_object",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
]
