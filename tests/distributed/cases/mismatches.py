"""Ranks that disagree get an error, and can go on."""

import contextlib

import torch
import torch.distributed as dist
from harness import RANK, SIZE, raises
from torch.nn.parallel import DistributedDataParallel

ODD = RANK == 1


@contextlib.contextmanager
def _refused(*phrases):
    with raises(RuntimeError, "Mismatched", *phrases):
        yield
    dist.all_reduce(count := torch.tensor(1))
    assert count == SIZE


def different_shapes():
    with _refused("shapes", "rank 1 gave"):
        dist.all_reduce(torch.ones(2 + ODD))
    with _refused("shapes"):
        dist.all_reduce(torch.ones(2 + ODD), async_op=True).wait()
    with _refused("shapes"):
        dist.all_reduce(torch.ones(2 + ODD), async_op=True).get_future().wait()
    with _refused("all_gather"):
        dist.all_gather([torch.ones(RANK) for _ in range(SIZE)], torch.ones(RANK))
    with _refused("all_to_all_single"):
        dist.all_to_all_single(torch.ones(SIZE * RANK), torch.ones(SIZE * RANK))


def a_refused_call_leaves_its_output():
    output = torch.zeros(SIZE * (RANK + 1))
    with _refused("all_to_all_single"):  # a middle rank receives the total that it expects
        dist.all_to_all_single(output, torch.ones_like(output))
    with _refused("shapes"):
        dist.all_gather_into_tensor(output, torch.ones(RANK + 1))
    with _refused("shapes"):
        dist.reduce_scatter_tensor(output[: RANK + 1], torch.ones_like(output))
    assert not output.any()


def different_roots():
    with _refused("root"):
        dist.broadcast(torch.ones(2), int(ODD))
    with _refused():
        dist.reduce(torch.ones(2), int(ODD))


def different_collectives():
    with _refused("broadcast", "allreduce"):
        dist.broadcast(torch.ones(2), 0) if ODD else dist.all_reduce(torch.ones(2))
    with _refused():
        dist.barrier() if ODD else dist.all_reduce(torch.ones(2))


def different_models_in_ddp():
    with _refused():
        DistributedDataParallel(torch.nn.Linear(2, 2).to(torch.float64 if ODD else torch.float32))


def a_rank_that_skips_backward_in_ddp():
    ddp = DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = ddp(torch.ones(2)).sum()
    with _refused("shapes"):
        dist.all_reduce(loss.detach()) if ODD else loss.backward()


def a_group_that_is_to_have_a_second_backend():
    for backend in ("cpu:hpcdl,cuda:gloo", "cuda:hpcdl,cpu:nccl"):
        with raises(ValueError, "cannot share a group", "new_group"):
            dist.new_group(backend=backend)
    dist.all_reduce(count := torch.tensor(1), group=dist.new_group(backend="cpu:hpcdl,cuda:hpcdl"))
    assert count == SIZE


def calls_that_are_wrong_on_their_own():
    with raises(ValueError, "need a tensor of"):
        dist.all_gather_into_tensor(torch.ones(2 * SIZE + 1), torch.ones(2))
    with raises(ValueError, "one dtype"):
        dist.all_gather_into_tensor(torch.ones(SIZE).double(), torch.ones(1))
    with raises(ValueError, "one a rank"):
        dist.all_gather([torch.ones(1)], torch.ones(1))
    with raises(ValueError, "cannot split"):
        dist.all_to_all_single(torch.ones(SIZE + 1), torch.ones(SIZE + 1))
    with raises(ValueError, "cannot split"):
        dist.all_to_all_single(torch.ones(0), torch.ones(0), [1, -1] + [0] * (SIZE - 2))
    with raises(ValueError, "integer or bool"):
        dist.all_reduce(torch.ones(1), dist.ReduceOp.BOR)
