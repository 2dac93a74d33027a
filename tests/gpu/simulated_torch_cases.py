"""PyTorch on the simulated GPU. The cases share a job, since importing torch takes longer."""

import contextlib
import io
import os
import threading
from unittest import mock

import simulated_gpu
import torch
import torch.distributed as dist
import torch_on_simulated_gpu  # noqa: F401
from harness import RANK, report

import hpcdl.torch as hvd
from hpcdl.torch.gpu import cuda
from hpcdl.torch.reduction import fingerprint as fingerprinting
from hpcdl.torch.reduction.fingerprint import _start_on_gpu, fingerprint, fingerprints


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


def wrapped_layers(count, streams=()):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(count)))
    for layer, stream in zip(model, streams):
        # As autograd does for a layer that ran on a side stream.
        layer.weight.register_hook(lambda _, stream=stream: simulated_gpu.set_stream(stream))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    return model, hvd.DistributedOptimizer(optimizer, model.named_parameters())


def take_step(model, optimizer, after_backward=lambda: None):
    optimizer.zero_grad()
    model(torch.ones(2)).sum().backward()
    after_backward()
    optimizer.step()


@mock.patch.dict(os.environ, HPCDL_FUSION_BYTES="32")  # two gradients
def a_bucket_leaves_after_the_streams_that_made_its_gradients():
    streams = [simulated_gpu.new_stream() for _ in range(4)]
    model, optimizer = wrapped_layers(4, streams)
    take_step(model, optimizer)
    followed = []
    note = lambda _, stream: followed.append((simulated_gpu.current_stream(), stream))  # noqa: E731
    with mock.patch.object(cuda, "follow", note):
        take_step(model, optimizer)
    assert followed[0] == (streams[2], streams[3])


def the_host_reads_checksums_only_of_gradients_that_were_touched():
    with mock.patch.dict(os.environ, HPCDL_DRIFT_CHECK="0"):
        model, optimizer = wrapped_layers(3)
    gradient = lambda: model[1].weight.grad  # noqa: E731
    take_step(model, optimizer)
    for edit, expected in [
        (lambda: None, 0),
        (lambda: gradient().norm(), 0),
        (lambda: gradient().data.mul_(0.5), 1),
    ]:
        with mock.patch.object(fingerprinting, "_start_on_gpu", wraps=_start_on_gpu) as start:
            take_step(model, optimizer, edit)
        assert sum(len(call.args[0]) for call in start.call_args_list) == expected
    take_step(model, optimizer, lambda: gradient().data.fill_(RANK))
    assert (gradient() == 0.5).all()


def drift_is_reported_from_checksums_that_are_steps_old():
    model, optimizer = wrapped_layers(3)
    model[1].weight.data[0, 0] += RANK
    with contextlib.redirect_stderr(io.StringIO()) as output:
        for _ in range(16):
            take_step(model, optimizer)
            assert not output.getvalue()
        for _ in range(2):
            take_step(model, optimizer)
    assert RANK > 0 or "1.weight on ranks [1]" in output.getvalue()


def a_device_id_is_accepted():
    torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cuda")
    torch.accelerator.device_count = lambda: 2
    dist.init_process_group("hpcdl", device_id=torch.device("cuda", RANK))
    total = torch.ones(1)
    dist.all_reduce(total, group=dist.new_group([0, 1]))
    assert total == 2


def a_split_group_receives_from_any_rank():
    group, result = dist.split_group(split_ranks=[[0, 1]]), torch.zeros(3, 2).T
    work = dist.irecv(result, group=group, tag=5)
    dist.send(torch.full((2, 3), RANK + 1.0), 1 - RANK, group, 5)
    work.synchronize()
    assert work._source_rank() == 1 - RANK and (result == 2 - RANK).all()


def a_barrier_waits_for_the_gpu():
    simulated_gpu.occupy(600_000, until="let go")
    threading.Timer(0.3, simulated_gpu.number, ["let go", 1]).start()
    dist.barrier()
    assert simulated_gpu.number("let go")


hvd.init()
checksums_see_each_bit_and_its_place_but_not_the_address()  # before anything has used the GPU
float16_is_given_up_only_where_the_route_would_spoil_it()
the_host_reads_checksums_only_of_gradients_that_were_touched()
drift_is_reported_from_checksums_that_are_steps_old()
if hvd.gpu_route() == "nccl":
    a_bucket_leaves_after_the_streams_that_made_its_gradients()
    a_device_id_is_accepted()
    a_split_group_receives_from_any_rank()
    a_barrier_waits_for_the_gpu()
report(hvd.gpu_route())
