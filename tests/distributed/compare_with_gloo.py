"""Times the hpcdl and Gloo backends by turns in one job. It is a measurement, not a test."""

import functools
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn

ROUNDS = 7


def allreduce(elements, group):
    return functools.partial(dist.all_reduce, torch.zeros(elements), group=group)


def ddp_step(layers, width, batch, group):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    ddp = nn.parallel.DistributedDataParallel(
        model, process_group=group, gradient_as_bucket_view=True
    )
    optimizer, inputs = torch.optim.SGD(ddp.parameters(), 1e-3), torch.randn(batch, width)

    def step():
        optimizer.zero_grad()
        ddp(inputs).sum().backward()
        optimizer.step()

    return step


def compare(label, repeats, make_call, *sizes):
    calls = {name: make_call(*sizes, group) for name, group in groups.items()}
    seconds = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            call()
            dist.barrier()
            for _ in range(repeats):
                start = time.perf_counter()
                call()
                seconds[name].append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        medians = (f"{name} {1e3 * statistics.median(seconds[name]):.3f} ms" for name in calls)
        print(f"{label}: {', '.join(medians)}")


if __name__ == "__main__":
    dist.init_process_group("hpcdl")
    groups = {"hpcdl": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    compare("all_reduce, 4 B", 40, allreduce, 1)
    compare("all_reduce, 1 MiB", 40, allreduce, 1 << 18)
    compare("DDP step, 100 x Linear(128, 128)", 8, ddp_step, 100, 128, 32)
    compare("DDP step, 6 x Linear(2048, 2048)", 2, ddp_step, 6, 2048, 16)
    dist.destroy_process_group()
