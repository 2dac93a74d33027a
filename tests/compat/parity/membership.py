"""Process sets and join. These come last and name everything, because they put Horovod's
numbering of unnamed operations out of step."""

import horovod.torch as hvd
import torch
from recording import case, noise, raised


def describe(members):
    return (
        members.process_set_id,
        members.ranks,
        members.size(),
        members.included(),
        raised(members.rank),
    )


@case
def process_set_life_cycle():
    last = hvd.ProcessSet([hvd.size() - 1])
    seen = [last.process_set_id, last.size(), last.rank(), describe(hvd.global_process_set)]
    seen += [
        hvd.add_process_set(last) is last,
        describe(last),
        raised(hvd.add_process_set, last.ranks),
    ]
    seen += [hvd.remove_process_set(last), last.process_set_id, hvd.remove_process_set(last)]
    first = hvd.add_process_set([0])
    seen += [describe(first), hvd.remove_process_set(first)]
    return seen, hvd.remove_process_set(hvd.global_process_set)


@case
def process_set_collectives():
    even, odd = (hvd.add_process_set(list(range(first, hvd.size(), 2))) for first in (0, 1))
    mine, other = (odd, even) if hvd.rank() % 2 else (even, odd)
    on_mine, root, x = {"process_set": mine}, mine.ranks[-1], noise(4)
    hvd.barrier(**on_mine)
    results = {
        "rank": mine.rank(),
        "allreduce": hvd.allreduce(x, name="r", **on_mine),
        "grouped": hvd.grouped_allreduce([x, 2 * x], name="rs", op=hvd.Sum, **on_mine),
        "allgather": hvd.allgather(x, name="g", **on_mine),
        "broadcast": hvd.broadcast(x, root, name="b", **on_mine),
        "alltoall": hvd.alltoall(x, name="a", **on_mine),
        "reducescatter": hvd.reducescatter(x, name="s", **on_mine),
        "object": hvd.broadcast_object(hvd.rank(), root, "o", **on_mine),
        "outsider": raised(hvd.allreduce, x, name="x", process_set=other),
        "root outside": raised(hvd.broadcast, x, other.ranks[0], name="y", **on_mine),
    }
    weight = torch.nn.Parameter(torch.ones(4))
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD([weight], lr=1), [("w", weight)], **on_mine
    )
    (weight * x).sum().backward()
    optimizer.step()
    hvd.allreduce(x, name="all are done")
    return results, weight, hvd.remove_process_set(even), hvd.remove_process_set(odd)


@case
def join():
    results = []
    for last in (0, hvd.size() - 1):
        if hvd.rank() == last:
            x = noise(4).abs()  # Horovod's joined ranks give Max zeros
            results += [
                hvd.allreduce(x, name=f"j{op}", op=op) for op in (hvd.Average, hvd.Sum, hvd.Max)
            ]
            # Not allgather: refusing that one corrupts Horovod's heap.
            results.append(raised(hvd.broadcast, x, last, name="joined broadcast"))
        results.append(hvd.join())
    return results
