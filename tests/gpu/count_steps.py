"""Counts what hpcdl does on the simulated GPU in a step of ResNet-50 and of FSDP2."""

import numpy as np
import torch
import torch.distributed as dist
import torch_on_simulated_gpu  # noqa: F401
from harness import report
from simulated_gpu import number
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import hpcdl.torch as hvd
from hpcdl.bench.worker.pytorch.models import resnet50
from hpcdl.runtime import session

ON_DEVICE = "nccl calls", "bytes that hpcdl has written", "kernels", "host waits"


def counts():
    engine = session.active.engine.counters()
    return np.array([*map(number, ON_DEVICE), engine["rounds"], engine["extra_rounds"]])


def sgd(model):
    return torch.optim.SGD(model.parameters(), 1e-6)


def step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


def least_of_steps(*training):
    """The first steps plan the buckets, and a rank that waits long adds a round to say so."""
    steps = []
    for _ in range(7):
        before = counts()
        step(*training)
        steps.append(counts() - before)
    return np.min(steps[2:], 0)


def collectives_of(*training):
    """On torch's nccl backend, each is one call to NCCL on the caller's memory."""
    for _ in range(2):
        step(*training)
    with torch.profiler.profile() as profile:
        step(*training)
    return sum(event.name.startswith("c10d::") for event in profile.events())


def ddp(group):
    model = nn.parallel.DistributedDataParallel(resnet50(), process_group=group)
    return model, sgd(model), images


def fsdp2(group):
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8)))
    mesh = DeviceMesh.from_group(group, "cpu")
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model, sgd(model), torch.ones(2, 1024)


hvd.init()
dist.init_process_group("hpcdl")
images, model = torch.randn(2, 3, 32, 32), resnet50()
optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
report(least_of_steps(model, optimizer, images))
gloo = dist.new_group(backend="gloo")
for training in (ddp, fsdp2):
    report(least_of_steps(*training(dist.group.WORLD)))
    report([collectives_of(*training(gloo)), 0, 0, 0, 0, 0])
