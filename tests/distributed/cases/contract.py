"""What torch promises of any group, beyond the results of its collectives."""

import time
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from harness import RANK, SIZE, raises
from torch.distributed import ReduceOp, monitored_barrier
from torch.nn.parallel import DistributedDataParallel
from torch_device import DEVICE

_WORLD, _OTHER = dist.group.WORLD, dist.new_group()
_LONG = timedelta(minutes=5)
_LAST, _TOTAL = SIZE - 1, SIZE * (SIZE + 1) / 2


def _mine(count=1):
    return torch.full((count,), RANK + 1.0)


def _rows():
    return [_mine() for _ in range(SIZE)]


def _result(work):
    return [each.item() for tensor in work.get_future().wait() for each in tensor]


def the_short_forms_of_a_groups_methods():
    every, root_rows = [rank + 1.0 for rank in range(SIZE)], _rows() if RANK == _LAST else []
    # Each has torch's names in torch's order, and is made with every count of them by position.
    calls = [
        ("allreduce", lambda: {"tensor": _mine(), "op": ReduceOp.MAX}, [SIZE]),
        ("allreduce", lambda: {"tensors": [_mine()], "op": ReduceOp.MIN}, [1]),
        ("broadcast", lambda: {"tensor": _mine(), "root": _LAST}, [SIZE]),
        ("reduce", lambda: {"tensor": _mine(), "root": 1, "op": ReduceOp.MAX}, None),
        ("allgather", lambda: {"output_tensors": _rows(), "input_tensor": _mine()}, every),
        (
            "gather",
            lambda: {"output_tensors": root_rows, "input_tensor": _mine(), "root": _LAST},
            every if RANK == _LAST else [],
        ),
        (
            "scatter",
            lambda: {"output_tensor": _mine(), "input_tensors": root_rows, "root": _LAST},
            [RANK + 1],  # what was gathered
        ),
        (
            "reduce_scatter",
            lambda: {"output": _mine(), "input": _rows(), "op": ReduceOp.SUM},
            [_TOTAL],
        ),
        (
            "alltoall_base",
            lambda: {
                "output": _mine(SIZE),
                "input": _mine(SIZE),
                "output_split_sizes": [],
                "input_split_sizes": [],
            },
            every,
        ),
        ("barrier", dict, []),
    ]
    for name, make, expected in calls:
        expected = [SIZE if RANK == 1 else RANK + 1] if name == "reduce" else expected
        for count in range(len(make()) + 2):
            given = list({**make(), "timeout": _LONG}.items())
            by_position = [value for _, value in given[:count]]
            work = getattr(_WORLD, name)(*by_position, **dict(given[count:]))
            assert _result(work) == expected, (name, count)
    assert _result(_WORLD.allreduce(_mine())) == [_TOTAL]
    assert _result(_WORLD.broadcast([_mine()])) == [1]
    assert _result(_WORLD.reduce([_mine()])) == [RANK + 1 if RANK else _TOTAL]
    assert _result(_WORLD._get_backend(torch.device(DEVICE)).allreduce([_mine()])) == [_TOTAL]


def a_monitored_barrier_waits_for_a_late_rank_0():
    group, pair = dist.new_group(), dist.new_group([0, 1])
    monitored_barrier(group, _LONG, wait_all_ranks=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the ranks outside
        dist.monitored_barrier(pair)
    dist.broadcast_object_list(arrival := [time.time() + 1.2], 0)
    time.sleep(1.2 if RANK == 0 else 0)
    monitored_barrier(timeout=_LONG if RANK == 0 else timedelta(milliseconds=1))
    assert time.time() >= arrival[0]


def sequence_numbers_count_each_groups_calls():
    group = dist.new_group()
    group._set_sequence_number_for_group()
    dist.barrier()
    assert group._get_sequence_number_for_group() == 0
    dist.all_reduce(_mine(), group=group)
    dist.all_gather(_rows(), _mine(), group=group, async_op=True).wait()
    sent = dist.isend(_mine(), (RANK + 1) % SIZE, group)
    dist.recv(_mine(), group=group)
    sent.wait()
    assert group._get_sequence_number_for_group() == 4


def splitting():
    if not hasattr(dist, "split_group"):
        return "this torch has no split_group"
    for wrong in ([], [[]], [[0, 0]], [[0, 1], [1]], [[SIZE]]):
        with raises(ValueError, "ranks"):
            dist.split_group(split_ranks=wrong)
    parts = [list(range(1, SIZE)), [0]]
    part = dist.split_group(split_ranks=parts, timeout=_LONG, group_desc="part")
    assert dist.get_process_group_ranks(part) == parts[RANK == 0]
    assert (dist.get_backend(part), part.group_desc) == ("hpcdl", "part")
    total = functional.all_reduce(_mine(), "sum", part)
    assert total.tolist() == [_TOTAL - 1 if RANK else 1]
    if RANK > 0:  # a parent's own numbers
        last = dist.split_group(part, [[SIZE - 2]])
        assert dist.get_process_group_ranks(last) == [_LAST] if RANK == _LAST else last is None
    dist.destroy_process_group(part)


def a_groups_own_split_outlives_the_freeing_of_others():
    ends = _WORLD.split_group([_LAST, 0])
    dist.new_group([0, _LAST])
    if RANK in (0, _LAST):
        assert ends.rank() == (RANK > 0) and _result(ends.allreduce(_mine())) == [1 + SIZE]
    else:
        assert ends is None


def _events(profile):
    return [each for each in profile.events() if each.name.startswith("hpcdl:")]


def calls_show_in_the_profiler():
    activities = [torch.profiler.ProfilerActivity.CPU]
    ddp, late = DistributedDataParallel(torch.nn.Linear(2, 3)), _mine()
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        dist.all_gather_into_tensor(_mine(2 * SIZE), _mine(2))
        ddp(torch.ones(2)).sum().backward()
        with raises(RuntimeError, "Mismatched"):
            dist.broadcast(_mine(1 + RANK), 0, async_op=True).wait()
        unanswered = dist.irecv(late)
    assert [(each.name, each.input_shapes) for each in _events(profile)] == [
        ("hpcdl:all_gather", [[2]]),
        ("hpcdl:all_reduce", [[9]]),
        ("hpcdl:broadcast", [[1 + RANK]]),
        ("hpcdl:recvAnySource", [[1]]),
    ]
    dist.barrier()
    with torch.profiler.profile(activities=activities) as profile:
        dist.send(_mine(), (RANK + 1) % SIZE)
        unanswered.wait()
        work = dist.all_reduce(_mine(), async_op=True) if RANK == 0 else None
        dist.barrier(_OTHER)
        time.sleep(0.05)
        (work or dist.all_reduce(_mine(), async_op=True)).wait()
    send, *rest = _events(profile)
    assert send.name == "hpcdl:send" and len(rest) == 2
    if RANK == 0 and late.is_cpu:
        assert rest[0].cpu_time_total >= 50_000
