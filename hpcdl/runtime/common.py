"""The names that every front end exports as they are."""

from hpcdl.runtime.collectives import barrier, join
from hpcdl.runtime.errors import CollectiveError, InitError, MismatchError, StoppedError
from hpcdl.runtime.handles import poll, synchronize
from hpcdl.runtime.lifecycle import (
    abort,
    cross_rank,
    cross_size,
    init,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
)
from hpcdl.runtime.operations import Average, Max, Min, Product, Sum
from hpcdl.runtime.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)

__all__ = [
    "Average",
    "CollectiveError",
    "InitError",
    "Max",
    "Min",
    "MismatchError",
    "ProcessSet",
    "Product",
    "StoppedError",
    "Sum",
    "abort",
    "add_process_set",
    "barrier",
    "cross_rank",
    "cross_size",
    "global_process_set",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "poll",
    "rank",
    "remove_process_set",
    "shutdown",
    "size",
    "synchronize",
]
