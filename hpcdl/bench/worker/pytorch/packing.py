"""How fast a GPU fuses gradients. An allreduce among one rank only packs and unpacks them."""

from __future__ import annotations

import importlib
import statistics
from functools import partial
from typing import Any

import torch

from ..plan import FLOAT32_BYTES, PACKED_BYTES, PACKED_TENSORS
from ..timing import Call, WrongResultError

_HEAD_START_CYCLES = 50_000_000


def time_packing(device: torch.device, trials: int) -> dict[str, object]:
    hvd = importlib.import_module("hpcdl.torch")  # Horovod's job runs these files too.
    hvd.allreduce(torch.ones(1, device=device))
    facts = {"name": torch.cuda.get_device_name(), "route": hvd.gpu_route()}
    if facts["route"] is None:
        return {**facts, "route": "through the CPU (a CPU-only build)", "packing_seconds": None}

    alone = hvd.add_process_set([0])
    seconds = {}
    if alone.included():
        whole = torch.ones(PACKED_BYTES // FLOAT32_BYTES, device=device)
        # Reversed, or neighbours in memory would be fused without any work.
        gradients = whole.chunk(PACKED_TENSORS)[::-1]
        pack = partial(hvd.grouped_allreduce_, gradients, postscale_factor=-1, process_set=alone)
        pack()
        if not whole.eq(-1).all():
            raise WrongResultError("hpcdl packed or unpacked wrongly")
        copy = partial(torch.empty_like(whole).copy_, whole)
        for name, call in (("packing_seconds", pack), ("copy_seconds", copy)):
            seconds[name] = statistics.median(_gpu_seconds(call) for _ in range(trials))
    hvd.barrier()  # Other ranks may share the GPU.
    return {**facts, **seconds}


def _gpu_seconds(call: Call) -> float:
    cuda: Any = torch.cuda
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    cuda._sleep(_HEAD_START_CYCLES)  # Meanwhile the host queues everything.
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000
