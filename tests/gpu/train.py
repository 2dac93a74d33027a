"""Trains on the GPU in each way, and compares with one process on all the data."""

import copy
import os

import torch
import torch.distributed as dist
from harness import RANK, SIZE, report

import hpcdl.torch as hvd

DEVICE = torch.device(os.environ["TEST_DEVICE"])
if DEVICE.type == "cuda":
    torch.cuda.set_device(RANK % torch.cuda.device_count())
else:
    import torch_on_simulated_gpu  # noqa: F401


def fresh_model():
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(2, 4, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(16, 1)]
    return torch.nn.Sequential(*layers).to(DEVICE, torch.float64, memory_format=torch.channels_last)


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


def train(model, optimizer, rows):
    for step in range(4):
        generator = torch.Generator().manual_seed(step)
        batch = torch.randn(SIZE * 2, 2, 4, 4, dtype=torch.float64, generator=generator)
        optimizer.zero_grad()
        model(batch[rows].to(DEVICE)).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return list(model.parameters())


hvd.init()
reference, mine = fresh_model(), slice(2 * RANK, 2 * RANK + 2)
expected = train(reference, adam(reference), slice(None))

model = fresh_model()
model[0].weight.data += RANK
hvd.broadcast_parameters(model.state_dict(), 0)
optimizer = hvd.DistributedOptimizer(adam(model), model.named_parameters())
torch.testing.assert_close(train(model, optimizer, mine), expected)

resumed = adam(model)
if RANK == 0:
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
hvd.broadcast_optimizer_state(resumed, 0)
torch.testing.assert_close(resumed.state_dict()["state"], optimizer.state_dict()["state"])

value = torch.ones(RANK + 1, 2, device=DEVICE, requires_grad=True)
hvd.allgather(value).sum().backward()
torch.testing.assert_close(value.grad, torch.ones_like(value))

dist.init_process_group("hpcdl")
model = torch.nn.parallel.DistributedDataParallel(fresh_model())
torch.testing.assert_close(train(model, adam(model), mine), expected)
parts = [torch.zeros(3, device=DEVICE) for _ in range(SIZE)]
dist.all_gather(parts, torch.full((3,), float(RANK), device=DEVICE), async_op=True).wait()
assert [part.tolist() for part in parts] == [[rank] * 3 for rank in range(SIZE)]
report(hvd.gpu_route())
