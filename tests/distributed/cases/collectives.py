"""Each collective, blocking and not, on the world and on subgroups."""

import functools
import inspect
import itertools
import warnings

import torch
import torch.distributed as dist
from harness import RANK, SIZE, raises
from torch.distributed import ReduceOp
from torch_device import DEVICE

warnings.filterwarnings("ignore", message=".*deprecated.*")

_groups = [dist.group.WORLD, dist.new_group([0, SIZE - 1]), dist.new_group([0])]
if "sort_ranks" in inspect.signature(dist.new_group).parameters:
    _groups.append(dist.new_group([*range(1, SIZE), 0], sort_ranks=False))


class _Setting:
    def __init__(self, group, async_op):
        self.group, self.async_op = group, async_op
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.ranks = range(self.size)
        self.root = dist.get_process_group_ranks(group)[-1]
        self.is_root = self.rank == self.size - 1

    def run(self, collective, *arguments, **options):
        work = collective(*arguments, **options, group=self.group, async_op=self.async_op)
        if self.async_op:
            work.wait()


def _settings():
    mine = [group for group in _groups if group != dist.GroupMember.NON_GROUP_MEMBER]
    return itertools.starmap(_Setting, itertools.product(mine, (False, True)))


def _data(rank, *shape, dtype=torch.float64):
    generator = torch.Generator(DEVICE).manual_seed(rank)
    return torch.randint(1, 6, shape, generator=generator).to(dtype)


def _same(actual, expected):
    torch.testing.assert_close(actual, expected)


_REDUCTIONS = [
    (ReduceOp.SUM, torch.add, torch.bfloat16),
    (ReduceOp.SUM, torch.add, torch.float32),
    (ReduceOp.PRODUCT, torch.mul, torch.float64),
    (ReduceOp.MIN, torch.minimum, torch.int32),
    (ReduceOp.MAX, torch.maximum, torch.float16),
    (ReduceOp.BAND, torch.bitwise_and, torch.int64),
    (ReduceOp.BOR, torch.bitwise_or, torch.uint8),
    (ReduceOp.BXOR, torch.bitwise_xor, torch.int32),
]


def reductions():
    for at, (op, combine, dtype) in itertools.product(_settings(), _REDUCTIONS):
        inputs = [_data(rank, at.size, 5, dtype=dtype) for rank in at.ranks]
        total, mine = functools.reduce(combine, inputs), inputs[at.rank]
        at.run(dist.all_reduce, result := mine.clone(), op)
        _same(result, total)
        at.run(dist.reduce, result := mine.clone(), at.root, op)
        _same(result, total if at.is_root else mine)
        at.run(dist.reduce_scatter, result := torch.empty(5, dtype=dtype), list(mine), op)
        _same(result, total[at.rank])
        at.run(dist.reduce_scatter_tensor, result.zero_(), mine, op)
        _same(result, total[at.rank])
        _same(mine, _data(at.rank, at.size, 5, dtype=dtype))


def averages_and_premultiplied_sums():
    for at in _settings():
        total = sum(_data(rank, 4) for rank in at.ranks)
        at.run(dist.all_reduce, large := torch.tensor([2**62 + 1]), ReduceOp.AVG)
        assert large.item() == 2**62 + 1
        at.run(dist.all_reduce, result := _data(at.rank, 4), ReduceOp.AVG)
        _same(result, total / at.size)
        at.run(dist.all_reduce, result := _data(at.rank, 4), dist._make_nccl_premul_sum(0.25))
        _same(result, total / 4)


def unusual_tensors():
    makers = [
        lambda rank: _data(rank),
        lambda rank: _data(rank, 0, 3),
        lambda rank: _data(rank, 3, 4).T,
        lambda rank: _data(rank, 6)[::2],
        lambda rank: _data(rank, 3, dtype=torch.complex64),
        lambda rank: torch.nn.Parameter(_data(rank, 3, 2).T),
    ]
    modes = (torch.enable_grad, torch.inference_mode)
    for at, make, mode in itertools.product(_settings(), makers, modes):
        with mode():
            at.run(dist.all_reduce, result := make(at.rank))
            _same(result, sum(map(make, at.ranks)))
            at.run(dist.broadcast, result := make(at.rank), at.root)
            _same(result, make(at.size - 1))
            at.run(dist.all_gather, results := [make(9) for _ in at.ranks], make(at.rank))
            _same(results, list(map(make, at.ranks)))


def ranks_whose_tensors_lie_differently():
    for at, odd in itertools.product(_settings(), (0, 1)):

        def laid(tensor, strided=at.rank % 2 == odd):
            return tensor.T.contiguous().T if strided else tensor.clone()

        inputs = torch.stack([_data(rank, 2 * at.size, 3) for rank in at.ranks])
        mine, rows = inputs[at.rank], slice(2 * at.rank, 2 * at.rank + 2)
        at.run(dist.all_reduce, result := laid(mine))
        _same(result, inputs.sum(0))
        at.run(dist.broadcast, result := laid(mine), at.root)
        _same(result, inputs[-1])
        at.run(dist.all_gather_into_tensor, result := laid(inputs.flatten(0, 1) * 0), laid(mine))
        _same(result, inputs.flatten(0, 1))
        at.run(dist.reduce_scatter_tensor, result := laid(mine[:2]), laid(mine))
        _same(result, inputs.sum(0)[rows])
        at.run(dist.all_to_all_single, result := laid(mine), laid(mine))
        _same(result, inputs[:, rows].flatten(0, 1))


def outputs_that_lie_in_their_inputs():
    for at, width in itertools.product(_settings(), (3, 100_000)):
        inputs = torch.stack([_data(rank, at.size, width) for rank in at.ranks])
        for row in (at.rank, 0, -1):
            mine = inputs[at.rank].clone()
            at.run(dist.reduce_scatter_tensor, mine[row], mine)
            _same(mine[row], inputs.sum(0)[at.rank])
        at.run(dist.all_to_all_single, mine := inputs[at.rank].clone(), mine)
        _same(mine, inputs[:, at.rank])


def sparse_sums():
    for at in _settings():
        at.run(dist.all_reduce, result := (_data(at.rank, 4, 2) // 4).to_sparse(1))
        _same(result.to_dense(), sum(_data(rank, 4, 2) // 4 for rank in at.ranks))


def gathers_and_scatters():
    for at in _settings():
        parts = [_data(rank, 2, 3) for rank in at.ranks]
        at.run(dist.all_gather_into_tensor, whole := _data(9, 2 * at.size, 3), parts[at.rank])
        _same(whole, torch.cat(parts))
        results = [_data(9, 2, 3) for _ in at.ranks] if at.is_root else None
        at.run(dist.gather, parts[at.rank], results, at.root)
        _same(results, parts if at.is_root else None)
        at.run(dist.scatter, result := _data(9, 2, 3), parts if at.is_root else None, at.root)
        _same(result, parts[at.rank])
        at.run(dist.barrier)


def gathers_into_overlapping_and_strided_tensors():
    for at in _settings():
        parts = [_data(rank, 2, 3) for rank in at.ranks]
        for start in (2 * at.rank, 0, min(1, 2 * at.size - 2)):  # the first is as in FSDP
            whole = torch.cat(parts).zero_()
            mine = whole[start : start + 2].copy_(parts[at.rank])
            at.run(dist.all_gather_into_tensor, whole, mine)
            _same(whole, torch.cat(parts))
        at.run(dist.all_gather_into_tensor, strided := _data(9, 3, 2 * at.size).T, parts[at.rank])
        _same(strided, torch.cat(parts))


def coalesced_gathers_whose_inputs_lie_in_the_first_output():
    flat = _data(9, 4 * SIZE)
    flat[:4] = _data(RANK, 4)
    with dist._coalescing_manager():
        dist.all_gather_into_tensor(flat[: 2 * SIZE], flat[:2])
        dist.all_gather_into_tensor(flat[2 * SIZE :], flat[2:4])
    given = torch.stack([_data(rank, 4) for rank in range(SIZE)])
    _same(flat, torch.cat([given[:, :2], given[:, 2:]]).flatten())


def uneven_sizes():
    for at in _settings():
        results = [_data(9, rank, 2) for rank in at.ranks]
        at.run(dist.all_gather, results, _data(at.rank, at.rank, 2))
        _same(results, [_data(rank, rank, 2) for rank in at.ranks])
        inputs = [_data(at.rank, rank + 1) for rank in at.ranks]
        at.run(dist.reduce_scatter, result := _data(9, at.rank + 1), inputs)
        _same(result, sum(_data(rank, at.rank + 1) for rank in at.ranks))


def all_to_all():
    for at, uneven in itertools.product(_settings(), (0, 1)):
        sent = [_data(10 * at.rank + to, 1 + uneven * (at.rank + 2 * to), 2) for to in at.ranks]
        due = [_data(10 * by + at.rank, 1 + uneven * (by + 2 * at.rank), 2) for by in at.ranks]
        at.run(dist.all_to_all, results := list(map(torch.zeros_like, due)), sent)
        _same(results, due)
        splits = [list(map(len, due)), list(map(len, sent))] if uneven else []
        at.run(dist.all_to_all_single, result := torch.cat(due) * 0, torch.cat(sent), *splits)
        _same(result, torch.cat(due))


def coalesced_forms():
    for at in _settings():
        inputs = [[_data(rank, 2), _data(rank, 3, 2)] for rank in at.ranks]
        totals = [sum(column) for column in zip(*inputs)]
        at.run(dist.all_reduce_coalesced, results := [x.clone() for x in inputs[at.rank]])
        _same(results, totals)
        results = [[x * 0 for x in inputs[0]] for _ in at.ranks]
        at.run(dist.all_gather_coalesced, results, inputs[at.rank])
        _same(results, inputs)
        for device in (None, torch.device("cpu")):
            results = [x.clone() for x in inputs[at.rank]]
            with dist._coalescing_manager(at.group, device, async_ops=True) as manager:
                for result in results:
                    dist.all_reduce(result, group=at.group)
            manager.wait()
            _same(results, totals)


def objects():
    dist.all_gather_object(results := [None] * SIZE, {"rank": "x" * RANK})
    assert results == [{"rank": "x" * rank} for rank in range(SIZE)]
    dist.broadcast_object_list(results := [RANK, str(RANK)], src=1)
    assert results == [1, "1"]
    dist.gather_object("x" * RANK, results := [None] * SIZE if RANK == 1 else None, dst=1)
    assert RANK != 1 or results == ["x" * rank for rank in range(SIZE)]
    dist.scatter_object_list(results := [None], [[rank] * rank for rank in range(SIZE)], src=0)
    assert results == [[RANK] * RANK]


def messages_round_a_ring():
    for at in _settings():
        if at.size == 1:
            continue
        ranks = dist.get_process_group_ranks(at.group)
        after, before = ranks[(at.rank + 1) % at.size], ranks[at.rank - 1]
        result = _data(9, 3, 70_000).T
        operations = [
            dist.P2POp(dist.isend, _data(RANK, 70_000, 3), after, at.group),
            dist.P2POp(dist.irecv, result, before, at.group),
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        _same(result, _data(before, 70_000, 3))


def messages_match_by_tag():
    if RANK == 0:
        first = dist.isend(_data(1, 4), 1, tag=1)
        dist.send(_data(2, 4), 1, tag=2)
        first.wait()
    elif RANK == 1:
        for tag in (2, 1):
            result = _data(9, 4)
            assert dist.recv(result, 0, tag=tag) == 0
            _same(result, _data(tag, 4))


def messages_from_anybody():
    for at in _settings():
        ranks = dist.get_process_group_ranks(at.group)
        if at.size == 1:
            with raises(ValueError, "no other rank"):
                dist.recv(_data(9, 4), group=at.group)
        elif not at.is_root:
            posts = [(turn, tag) for tag in (1, 2) for turn in range(3)]
            sent = [_data(RANK + 10 * turn + 100 * tag, 2, 3) for turn, tag in posts]
            works = [dist.isend(x, at.root, at.group, tag) for x, (_, tag) in zip(sent, posts)]
            assert all(work.wait() for work in works)
        else:
            for tag in (2, 1):
                results = [_data(9, 3, 2).T for _ in range(3 * (at.size - 1))]
                if at.async_op:
                    works = [dist.irecv(each, None, at.group, tag) for each in results]
                    senders = [ranks[work._source_rank()] for work in works if work.wait()]
                else:
                    senders = [dist.recv(each, None, at.group, tag) for each in results]
                assert sorted(senders) == sorted(ranks[:-1] * 3)
                for index, sender in enumerate(senders):
                    turn = senders[:index].count(sender)
                    _same(results[index], _data(sender + 10 * turn + 100 * tag, 2, 3))
        dist.barrier(at.group)


def a_group_that_only_its_members_make():
    if RANK > 0:
        group = dist.new_group(list(range(SIZE - 1, 0, -1)), use_local_synchronization=True)
        dist.all_reduce(result := torch.tensor(RANK), group=group)
        assert result == sum(range(SIZE))
        dist.destroy_process_group(group)


def destroyed_groups_are_freed():
    from hpcdl.runtime.ops import set_registry

    counts = []
    for _ in range(5):
        group = dist.new_group()
        dist.barrier(group)
        dist.destroy_process_group(group)
        counts.append(len(set_registry.registered()))
    assert len(set(counts)) == 1, counts


def alongside_hpcdl_torch():
    import hpcdl.torch as hvd

    hvd.init()
    assert (hvd.rank(), hvd.size()) == (RANK, SIZE)
    ours, theirs = torch.tensor(1.0), torch.tensor(2.0)
    if RANK == 0:  # in either order
        handle = hvd.allreduce_async_(ours, op=hvd.Sum)
        dist.all_reduce(theirs)
    else:
        work = dist.all_reduce(theirs, async_op=True)
        handle = hvd.allreduce_async_(ours, op=hvd.Sum)
        work.wait()
    assert (hvd.synchronize(handle), theirs) == (SIZE, 2 * SIZE)
    hvd.allreduce_async_(ours, op=hvd.Sum)  # its handle is dropped
    dist.all_reduce(ours)
    assert ours == SIZE**3
