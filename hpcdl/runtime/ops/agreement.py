"""Decisions that all ranks take in the same call, with hpcdl or with plain torch.distributed."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcdl.common.errors import InitError
from hpcdl.runtime import discovery, session
from hpcdl.runtime.ops import arrays
from hpcdl.runtime.ops.operations import Sum


class _LatestFlags:
    """Kept, since a program often exits next, and aborts if Gloo's thread frees the tensor then."""

    tensor: Any = None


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


def on_any_rank(flags: Sequence[bool], name: str, *, or_torch: bool = False) -> list[bool]:
    """Which flags any rank has set. `or_torch` asks torch's world, if hpcdl has no other rank."""
    if or_torch and (distributed := _torch_world()):
        backend = str(distributed.get_backend())
        # Under `--backend hpcdl` the name may be NCCL's where there is no GPU.
        needs_gpu = "nccl" in backend and "cpu:" not in distributed.get_backend_config()
        device = "cuda" if needs_gpu else "cpu"
        counts = sys.modules["torch"].tensor(list(map(int, flags)), device=device)
        session.state[_LatestFlags].tensor = counts
        distributed.all_reduce(counts)
    elif session.place is None or session.place.size == 1:
        return list(flags)
    else:
        # A sum, because a rank that has joined contributes zeros.
        counts = arrays.allreduce_(np.array(flags, np.int32), name=f"hpcdl.{name}", op=Sum)
    return list(map(bool, counts.tolist()))


def _torch_world() -> Any:
    """torch.distributed, if that is what connects the ranks."""
    distributed = sys.modules.get("torch.distributed")
    in_use = distributed is not None and distributed.is_available() and distributed.is_initialized()
    return distributed if in_use and (session.place is None or session.place.size == 1) else None
