"""PyTorch on the simulated GPU. The cases share a job, since importing torch takes longer."""

import runpy
from pathlib import Path

import simulated_gpu
import torch
import torch.distributed as dist
import torch_on_simulated_gpu  # noqa: F401
from harness import RANK

import hpcdl.torch as hvd
from hpcdl.torch.reduction.fingerprint import fingerprint, fingerprints
from hpcdl.torch.tensors import operations


def float16_is_given_up_only_where_the_route_would_spoil_it():
    resent = []
    for value, factor in (50_001.0, 1), (50_001.0, 1.25), (1e-4, 1):
        weight = torch.zeros(1, requires_grad=True)
        optimizer = hvd.DistributedOptimizer(
            torch.optim.SGD([weight], 0),
            compression=hvd.Compression.fp16,
            gradient_predivide_factor=factor,
        )
        for _ in range(3):  # the third checks the range on the GPU
            optimizer.zero_grad()
            (weight * value).backward()
            optimizer.step()
            assert abs(weight.grad / value - 1) < 2e-3
        resent.append(abs(weight.grad / value - 1).item() < 1e-6)
    assert resent == ([False, True, True] if hvd.gpu_route() == "nccl" else [False] * 3)


def checksums_see_each_bit_and_its_place_but_not_the_address():
    for dtype in (torch.float64, torch.float32, torch.bfloat16):
        plain = torch.rand(70_001).to(dtype)
        nudged = plain.clone()
        nudged.view(torch.uint8)[-plain.element_size()] ^= 1
        shifted = torch.cat([plain[:1], plain])[1:]
        tensors = [plain, nudged, plain.flip(0), -plain, shifted, plain * 0, plain[:0]]
        numbers = fingerprints(tensors * 30)  # more than one launch takes
        assert numbers == [fingerprint(each) for each in tensors] * 30
        assert len({0, *numbers[:4]}) == 5 and numbers[4:7] == [numbers[0], 0, 0]


def a_gradient_is_sent_on_the_stream_that_made_it():
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(3)))
    made_on, sent_on = {}, {}
    for name, weight in model.named_parameters():
        made_on[name] = stream = simulated_gpu.new_stream()
        # As autograd does for a layer that ran on a side stream.
        weight.register_hook(lambda _, stream=stream: simulated_gpu.set_stream(stream))
    optimizer = torch.optim.SGD(model.parameters(), 1)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    allreduce = operations.allreduce_in_place

    def spy(tensor, name, *rest):
        if name.endswith("weight"):
            sent_on[name[-8:]] = simulated_gpu.current_stream()
        return allreduce(tensor, name, *rest)

    operations.allreduce_in_place = spy
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    assert sent_on == made_on


def a_device_id_is_accepted():
    torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cuda")
    torch.accelerator.device_count = lambda: 2
    dist.init_process_group("hpcdl", device_id=torch.device("cuda", RANK))
    total = torch.ones(1)
    dist.all_reduce(total, group=dist.new_group([0, 1]))
    assert total == 2


hvd.init()
checksums_see_each_bit_and_its_place_but_not_the_address()  # before anything has used the GPU
runpy.run_path(str(Path(__file__).with_name("train.py")))
dist.destroy_process_group()
float16_is_given_up_only_where_the_route_would_spoil_it()
if hvd.gpu_route() == "nccl":
    a_gradient_is_sent_on_the_stream_that_made_it()
    a_device_id_is_accepted()
