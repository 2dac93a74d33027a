"""The types of errors, and that the job goes on after them."""

import horovod.torch as hvd
import torch
from recording import case, noise, raised


@case
def mismatches():
    odd = hvd.rank() % 2
    x = torch.ones(4)
    return {
        "shape": raised(hvd.allreduce, torch.ones(2 + odd)),
        "dtype": raised(hvd.allreduce, x.double() if odd else x),
        "op": raised(hvd.allreduce, x, op=hvd.Min if odd else hvd.Max),
        "prescale": raised(hvd.allreduce, x, prescale_factor=1.0 + odd),
        "root": raised(hvd.broadcast, x, odd),
        "broadcast shape": raised(hvd.broadcast, torch.ones(2 + odd), 0),
        "allgather columns": raised(hvd.allgather, torch.ones(2, 2 + odd)),
        "reducescatter shape": raised(hvd.reducescatter, torch.ones(4 + odd)),
        "afterwards": hvd.allreduce(noise(2)),
    }


@case
def misuse():
    size = hvd.size()
    x = torch.ones(size)
    return {
        "average and op": raised(hvd.allreduce, x, average=True, op=hvd.Sum),
        "root outside": raised(hvd.broadcast, x, size),
        "0-d allgather": raised(lambda: hvd.synchronize(hvd.allgather_async(torch.tensor(1.0)))),
        "0-d reducescatter": raised(hvd.reducescatter, torch.tensor(1.0)),
        "splits length": raised(hvd.alltoall, x, [0] * (size + 1)),
        "splits sum": raised(hvd.alltoall, x, [2] * size),
        "splits dtype": raised(hvd.alltoall, x, torch.ones(size)),
        "indivisible": raised(hvd.alltoall, torch.ones(size + 1)),
        "set of floats": raised(hvd.ProcessSet, [0.5]),
        "timeline without its variable": raised(hvd.start_timeline, "timeline.json"),
        "afterwards": hvd.allreduce(noise(2), name="after misuse"),
    }


@case
def duplicate_name():
    # The others submit after the barrier, so rank 0's operation is certain to be pending.
    x, error = noise(2), None
    if hvd.rank() == 0:
        handle = hvd.allreduce_async(x, name="twice")
        error = raised(hvd.allreduce_async, x, name="twice")
    hvd.allreduce(x, name="barrier")
    if hvd.rank() != 0:
        handle = hvd.allreduce_async(x, name="twice")
    return error, hvd.synchronize(handle)
