"""Send and receive."""

from harness import raises

import hpcdl
from hpcdl.selftest.cases.movement import receive
from hpcdl.selftest.cases.world import case, mutable


@case(ranks=2, when=mutable)
def ordered_by_peer_and_tag(world):
    tags, api = [0, 7, -1, 2**40], world.api
    peers = [rank for rank in world.ranks if rank != world.rank]
    sent = [
        api.send_async(world.tensor([world.rank, tag, turn], "int64"), peer, tag)
        for turn in range(3)
        for peer in peers
        for tag in tags
    ]
    for tag in reversed(tags):
        for peer in reversed(peers):
            for turn in range(3):
                world.check(receive(world, 3, peer, "int64", tag=tag), [peer, tag, turn], "int64")
    for handle in sent:
        api.synchronize(handle)


@case(ranks=2, when=mutable)
def receives_posted_first_fill_in_order(world):
    api = world.api
    if world.rank == 0:
        handles = [api.recv_async(world.tensor([0]), world.last) for _ in range(5)]
        api.barrier()
        for turn in reversed(range(5)):
            world.check(api.synchronize(handles[turn]), [turn])
        return
    api.barrier()
    for turn in range(5 if world.rank == world.last else 0):
        api.send(world.tensor([turn]), 0)


@case(ranks=2, when=mutable)
def a_receive_from_any_rank_keeps_its_place_in_line(world):
    api = world.api
    if world.rank == 0:
        sources = [None, world.last, None, world.last]
        handles = [api.recv_async(world.tensor([0]), source, 3) for source in sources]
        api.barrier()
        for turn in reversed(range(4)):
            world.check(api.synchronize(handles[turn]), [turn])
        return
    api.barrier()
    for turn in range(4 if world.rank == world.last else 0):
        api.send(world.tensor([turn]), 0, 3)


@case(ranks=2, when=mutable)
def receives_from_any_rank_take_each_message_once(world):
    peers = [rank for rank in world.ranks if rank != world.rank]
    sent = [world.api.send_async(world.tensor([7]), peer, tag) for peer in peers for tag in (8, 9)]
    sent += [world.api.send_async(world.tensor([world.rank]), peer, 4) for peer in peers]
    world.check(receive(world, 1, peers[0], tag=4), [peers[0]])
    senders = [int(world.front.values(receive(world, 1, None, tag=4))[0]) for _ in peers[1:]]
    assert sorted(senders) == peers[1:], senders
    for tag in [9, 8] * len(peers):
        world.check(receive(world, 1, None, tag=tag), [7])
    for handle in sent:
        world.api.synchronize(handle)


@case(ranks=2, when=mutable)
def a_mismatch_raises_at_both_ends(world):
    for shape, dtype in [(4, "float32"), (3, "int32"), (0, "float32")]:
        both = ("rank 0 gave 3 x float32", f"rank {world.last} gave {shape} x {dtype}")
        if world.rank == 0:
            with raises(hpcdl.MismatchError, *both):
                world.api.send(world.tensor([1, 2, 3]), world.last)
            world.api.send(world.tensor([4]), world.last)
        elif world.rank == world.last:
            with raises(hpcdl.MismatchError, *both):
                receive(world, shape, 0, dtype)
            world.check(receive(world, 1, 0), [4])


@case(ranks=3, when=mutable)
def each_process_set_has_its_own_messages(world):
    api = world.api
    with world.process_sets([0, 2]) as (ends,):
        if world.rank == 0:
            first = api.send_async(world.tensor([1]), 2)
            api.send(world.tensor([2]), 2, process_set=ends)
            api.synchronize(first)
            with raises(ValueError, "rank 1 is not in the process set"):
                api.send(world.tensor([3]), 1, process_set=ends)
        elif world.rank == 2:
            world.check(receive(world, 1, 0, process_set=ends), [2])
            world.check(receive(world, 1, 0), [1])


@case(when=mutable)
def impossible_peers_are_refused(world):
    for call in (world.api.send, world.api.recv):
        with raises(ValueError, "itself"):
            call(world.tensor([1]), world.rank)
        with raises(ValueError, f"rank {world.size} is not in"):
            call(world.tensor([1]), world.size)
