"""Counts the bytes that an allreduce sends between nodes."""

from __future__ import annotations

from pathlib import Path

import numpy as np

import hpcdl
from hpcdl.runtime import session

from ..plan import FLOAT32_BYTES, Plan
from ..records import append_record
from ..timing import WrongResultError


def run_plan(plan: Plan, folder: Path) -> None:
    hpcdl.init()
    job = session.current()
    nodes = len(set(job.hosts))
    plan.check_world(hpcdl.size(), nodes)
    for size_bytes in plan.sizes_bytes:
        for _ in range(2):  # The first call also sends the operation's description.
            own = np.full(size_bytes // FLOAT32_BYTES, job.rank + 1, np.float32)
            before = job.engine.counters()["network_bytes"]
            hpcdl.allreduce_(own, op=hpcdl.Sum)
            sent = job.engine.counters()["network_bytes"] - before
            if not (own == sum(range(plan.ranks + 1))).all():
                raise WrongResultError(f"hpcdl summed {size_bytes} B wrongly")
        by_all = sum(hpcdl.allgather_object(sent))
        append_record(folder, job.rank, "link", case=size_bytes, sent_bytes=by_all // nodes)
    hpcdl.barrier()
