"""Collectives among some of the ranks."""

import numpy as np
from harness import raises

import hpcdl
from hpcdl.selftest.cases import reference
from hpcdl.selftest.cases.world import case


@case(ranks=2)
def every_collective_on_a_subset(world):
    api, members = world.api, [rank for rank in world.ranks if rank != world.last // 2]
    with world.process_sets(members[::-1]) as (subset,):
        assert (subset.ranks, subset.size()) == (members, len(members))
        mine, parts = world.inputs((len(members) * 600, 2))
        on = {"process_set": subset}
        if world.rank not in members:
            assert not subset.included()
            with raises(ValueError, f"rank {world.rank} is not in"):
                api.allreduce(mine, **on)
            return
        parts, place = [parts[rank] for rank in members], members.index(world.rank)
        assert subset.rank() == place
        world.check_reduced(api.allreduce(mine, **on), parts, "float32", "Average")
        world.check(api.allgather(mine, **on), np.concatenate(parts))
        world.check(api.broadcast(mine, members[-1], **on), parts[-1])
        shares = [reference.share(part, place, len(members)) for part in parts]
        world.check(api.alltoall(mine, **on), np.concatenate(shares))
        world.check(api.reducescatter(mine, op=api.Sum, **on), sum(shares))
        api.barrier(**on)
        with raises(ValueError, "not in the process set"):
            api.broadcast(mine, world.last // 2, **on)


@case(ranks=2)
def unnamed_operations_are_numbered_per_set(world):
    with world.process_sets([0]) as (alone,):
        for _ in range(3 if world.rank == 0 else 0):
            world.check(world.api.allreduce(world.tensor([5]), process_set=alone), [5])
        world.check_usable()


@case(ranks=3)
def a_mismatch_names_global_ranks(world):
    with world.process_sets([1, 2]) as (pair,):
        if pair.included():
            with raises(hpcdl.MismatchError, "rank 1 gave (1,)", "rank 2 gave (2,)"):
                world.api.allreduce(world.tensor(np.ones(world.rank)), process_set=pair)


@case(ranks=2)
def members_alone_can_add_the_same_set_twice(world):
    api, members = world.api, [0, world.last]
    if world.rank in members:
        twins = [api.add_process_set(members, members_only=True) for _ in range(2)]
        order = [0, 1] if world.rank == 0 else [1, 0]
        handles = {
            at: api.allreduce_async(world.tensor([at + 1]), op=api.Sum, process_set=twins[at])
            for at in order
        }
        for at in range(2):
            world.check(api.synchronize(handles[at]), [2 * at + 2])
        assert all(api.remove_process_set(twin) for twin in twins)
    else:
        with raises(ValueError, "must not call"):
            api.add_process_set(members, members_only=True)
    with world.process_sets(list(world.ranks)[1:]) as (rest,):
        if rest.included():
            world.check(
                api.allreduce(world.tensor([1]), op=api.Sum, process_set=rest), [world.last]
            )


@case(ranks=3)
def a_set_of_members_alone_does_not_disturb_later_sets(world):
    api = world.api
    private = api.add_process_set([0, 1], members_only=True) if world.rank < 2 else None
    with world.process_sets([1, 2]) as (public,):
        ids = hpcdl.allgather([public.process_set_id])
        assert len(set(ids.tolist())) == 1, f"the ranks number one set differently: {ids}"
    with world.process_sets([0, 1]) as (same_ranks,):
        if same_ranks.included():
            world.check(api.allreduce(world.tensor([1]), op=api.Sum, process_set=same_ranks), [2])
    assert private is None or api.remove_process_set(private)


@case(ranks=2)
def removal_frees_the_id_and_the_ranks(world):
    api, members, ids = world.api, list(world.ranks)[1:], set()
    for turn in range(4):
        with world.process_sets(members) as (subset,):
            ids.add(subset.process_set_id)
            if subset.included():
                world.check(
                    api.allreduce(world.tensor(turn, "int8"), process_set=subset), turn, "int8"
                )
        assert (subset.process_set_id, subset.size(), subset.rank()) == (None, None, None)
        assert not api.remove_process_set(subset)
        with raises(ValueError, "not registered"):
            api.barrier(subset)
    assert ids == {1}
    assert not api.remove_process_set(api.global_process_set)


@case(ranks=2)
def bad_sets_are_refused_on_all_ranks(world):
    for ranks in ([], [0, 0], [-1], [world.size], list(world.ranks), [world.rank], ["0"]):
        with raises(ValueError):
            world.api.add_process_set(ranks)
    world.check_usable()
