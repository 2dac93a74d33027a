"""A vote among all ranks, whether they train with hpcdl or with plain torch.distributed."""

from __future__ import annotations

import os
import sys
from typing import Any

import numpy as np

from hpcdl.common.errors import InitError
from hpcdl.runtime import discovery, session
from hpcdl.runtime.ops import arrays
from hpcdl.runtime.ops.operations import Sum

# Kept, since a program often exits next, and aborts if Gloo's thread is the one to free it then.
_votes: Any = None


def own_rank() -> int:
    if distributed := _torch_world():
        return int(distributed.get_rank())
    if session.place is not None:
        return session.place.rank
    launch = discovery.discover(os.environ)
    if launch.size != 1:
        raise InitError(
            f"{launch.launcher} started several ranks, which have to agree; "
            "call hpcdl.init() or torch.distributed.init_process_group() first"
        )
    return 0


def on_any_rank(flag: bool, name: str) -> bool:
    global _votes
    if distributed := _torch_world():
        backend = str(distributed.get_backend())
        device = "cuda" if "nccl" in backend and "cpu:" not in backend else "cpu"
        _votes = sys.modules["torch"].tensor([int(flag)], device=device)
        distributed.all_reduce(_votes)
        return bool(_votes.item())
    if session.place is None:
        return flag
    # A sum, because a rank that has joined contributes zeros.
    return bool(arrays.allreduce_(np.array([flag], np.int32), name=name, op=Sum)[0])


def _torch_world() -> Any:
    """torch.distributed, if that is what connects the ranks."""
    distributed = sys.modules.get("torch.distributed")
    in_use = distributed is not None and distributed.is_available() and distributed.is_initialized()
    return distributed if in_use and (session.place is None or session.place.size == 1) else None
