"""The cache, fusion and the hierarchy save what they should, by the engine's own counters."""

import contextlib
import os

import numpy as np
from harness import NODES

from hpcdl.common import settings
from hpcdl.runtime import session
from hpcdl.selftest.cases.world import case, on_cpu


@contextlib.contextmanager
def counting():
    """Yields a dict that afterwards says how far each of the engine's counters rose."""
    before, rise = session.active.engine.counters(), {}
    yield rise
    rise.update({key: now - before[key] for key, now in session.active.engine.counters().items()})


def node_of_each_rank(world):
    if os.environ.get("HPCDL_TRANSPORT") == "mpi":
        return list(world.ranks)
    return list(NODES or "a" * world.size)


@case(ranks=2, when=lambda world: on_cpu(world) and settings.CACHE_CAPACITY.source() is None)
def a_repeated_operation_costs_an_id(world):
    name, sent = "layer." * 500, []
    for _ in range(2):
        with counting() as rise:
            world.api.allreduce(world.tensor([1]), name=name)
        sent.append(rise["request_bytes"])
    assert sent[0] > len(name) > 10 * sent[1], sent


def by_own_algorithms(world):
    return on_cpu(world) and settings.MPI_COLLECTIVES.get() == "never"


@case(ranks=2, when=by_own_algorithms)
def a_tiny_allreduce_takes_no_pass_and_gives_the_bits_of_one(world):
    api, on_one_node = world.api, len(set(node_of_each_rank(world))) == 1
    for dtype in ("float32", "float16", "int32"):
        mine = world.tensor(np.random.default_rng(world.rank).normal(0, 99, 7), dtype)
        for options in ({"op": api.Max}, {"prescale_factor": 0.3, "postscale_factor": 1.7}):
            api.barrier()
            with counting() as rise:
                alone = world.front.values(api.allreduce(mine, **options))
            assert rise["passes"] == 0, rise
            world.check_same_everywhere(alone)
            fused = api.grouped_allreduce([mine, world.tensor([1], dtype)], **options)[0]
            world.check(fused, alone, dtype, rounded=not on_one_node)


@case(ranks=2, when=by_own_algorithms)
def a_small_blocking_call_of_any_kind_takes_no_pass(world):
    api, mine = world.api, world.tensor(np.ones(world.size))
    for call in (api.allgather, api.alltoall, api.reducescatter, lambda t: api.broadcast(t, 0)):
        api.barrier()
        with counting() as rise:
            call(mine)
        assert rise["passes"] == 0, (call, rise)


@case()
def small_operations_are_fused(world):
    tensors = [world.tensor([index], "int32" if index % 2 else "float32") for index in range(50)]
    with counting() as rise:
        world.api.grouped_allreduce(tensors)
    assert rise["passes"] == 2, rise


@case(ranks=2, when=by_own_algorithms)
def a_node_sends_each_byte_across_about_once(world):
    api, nodes = world.api, node_of_each_rank(world)
    count, size = len(set(nodes)), 1 << 18
    mine = world.tensor(np.ones(size // 4))
    for name, call, least in [
        ("allreduce", api.allreduce, 2 * (count - 1) * size),
        ("broadcast", lambda tensor: api.broadcast(tensor, world.last), (count - 1) * size),
        ("allgather", api.allgather, (count - 1) * world.size * size),
        ("reducescatter", api.reducescatter, (count - 1) * size),
    ]:
        with counting() as rise:
            call(mine)
        sent = api.allreduce(world.tensor(rise["network_bytes"], "int64"), op=api.Sum)
        assert least <= int(world.front.values(sent)) <= 1.05 * least, (name, sent, least)
