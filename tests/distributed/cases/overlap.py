"""Asynchronous work advances by itself. Files order the ranks, so nothing is timed."""

import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from harness import RANK, SIZE, announce, raises, wait_for, wait_until
from torch_device import expecting_races


def a_call_returns_early_and_ends_unattended():
    tensor = torch.ones(600, 500).T  # has to be copied back
    if RANK == 0:
        work = dist.all_reduce(tensor, async_op=True)
        future, called = work.get_future(), threading.Event()
        future.add_done_callback(lambda _: called.set())
        assert not work.is_completed() and not future.done()
        announce("submitted")
        called.wait()
        assert future.wait()[0].data_ptr() == tensor.data_ptr()
    else:
        wait_for("submitted")
        dist.all_reduce(tensor)
    assert (tensor == SIZE).all()


@expecting_races()
def work_that_is_dropped_still_delivers():
    results = [torch.zeros(1) for _ in range(SIZE)]
    dist.all_gather(results, torch.ones(1), async_op=True)
    wait_until(lambda: all(results))


def a_wait_may_time_out_and_be_repeated():
    if RANK != 0:
        wait_for("timed out")
    work = dist.barrier(async_op=True)
    if RANK == 0:
        with raises(RuntimeError, "timed out"):
            work.wait(timedelta(milliseconds=1))
        announce("timed out")
    assert work.wait(timedelta(minutes=5))


def a_chained_callback_may_communicate():
    def again(future):
        dist.all_reduce(future.value()[0])
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    if RANK != 0:
        wait_for("chained")
    future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again)
    if RANK == 0:
        announce("chained")
    assert future.wait() == SIZE**3


@expecting_races()
def ddp_reduces_during_backward():
    model = torch.nn.Sequential(*(torch.nn.Linear(600, 600) for _ in range(3)))
    ddp = torch.nn.parallel.DistributedDataParallel(
        model, bucket_cap_mb=1, gradient_as_bucket_view=True
    )
    for _ in range(2):  # until the buckets have their final order
        ddp(torch.ones(1, 600)).sum().backward()
    ddp.zero_grad(set_to_none=False)
    # The last bias has a gradient of `RANK`, and the first layer waits to see the mean.
    mean = (SIZE - 1) / 2
    model[0].weight.register_hook(
        lambda _: wait_until(lambda: ((model[2].bias.grad - mean).abs() < 1e-5).all())
    )
    (ddp(torch.ones(1, 600)).sum() * RANK).backward()


def calls_on_one_tensor_run_in_order():
    for tensor in (torch.ones(3, 2), torch.ones(2, 3).T):
        is_early = RANK == 0 and tensor.is_cpu  # a GPU's call waits for the one before it
        event, gathered = f"queued {tensor.stride()}", [torch.zeros(2) for _ in range(SIZE)]
        if RANK != 0 and tensor.is_cpu:
            wait_for(event)
        works = [dist.all_reduce(tensor, async_op=True) for _ in range(2)]
        works += [dist.all_reduce(other := torch.ones(1), async_op=True)]
        works += [dist.all_gather(gathered, tensor[1], async_op=True)]
        works += [dist.all_reduce(gathered[0], async_op=True)]
        if is_early:
            announce(event)
        dist.all_reduce(tensor[0])
        for work in reversed(works):
            work.wait()
        assert tensor[:, 0].tolist() == [SIZE**3, SIZE**2, SIZE**2] and other == SIZE
        assert [each[0].item() for each in gathered] == [SIZE**3] + [SIZE**2] * (SIZE - 1)


def a_send_follows_the_collective_that_fills_its_tensor():
    tensor, received = torch.ones(2), torch.zeros(2)
    works = [dist.all_reduce(tensor, async_op=True), dist.isend(tensor, (RANK + 1) % SIZE)]
    dist.recv(received, (RANK - 1) % SIZE)
    assert all(work.wait() for work in works) and received.tolist() == [SIZE] * 2


def a_root_may_be_sending_what_it_broadcasts():
    tensor, received = torch.full((2,), RANK + 1), torch.zeros(2, dtype=torch.int64)
    sending = dist.isend(tensor, 1) if RANK == 0 else None
    dist.broadcast(tensor, 0)
    if RANK == 1:
        dist.recv(received, 0)
        assert received.tolist() == tensor.tolist() == [1, 1]
    assert sending is None or sending.wait()


def a_call_that_was_held_back_reports_its_error():
    tensor = torch.ones(2)
    first = dist.all_reduce(tensor, async_op=True)
    with raises(ValueError, "integer or bool"):
        dist.all_reduce(tensor, dist.ReduceOp.BOR, async_op=True).wait()
    assert first.wait() and tensor.tolist() == [SIZE] * 2
