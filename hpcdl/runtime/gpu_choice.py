"""Which of the visible GPUs is this rank's."""

from __future__ import annotations

import os
from typing import Callable

from hpcdl.runtime import session

# ROCR_VISIBLE_DEVICES filters first, and the others choose among what it leaves.
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

count_gpus: Callable[[], int] | None = None
"""Set by a front end whose framework can count them without starting the driver."""


def gpu_index() -> int:
    """The local rank, or 0 where Slurm has bound each rank to one GPU and hidden the rest."""
    place = session.place
    if place is None and "LOCAL_RANK" in os.environ:
        local_rank = int(os.environ["LOCAL_RANK"])
    else:
        local_rank = session.current_place().local_rank
    counts = [len(os.environ[name].split(",")) for name in _VISIBLE if os.environ.get(name)]
    count = min(counts) if counts else count_gpus and count_gpus()
    return local_rank % count if count else local_rank
