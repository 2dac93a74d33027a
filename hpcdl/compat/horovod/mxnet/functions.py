from hpcdl.runtime.objects import allgather_object, broadcast_object

__all__ = ["allgather_object", "broadcast_object"]
