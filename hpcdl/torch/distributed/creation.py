"""Gives each of torch's groups a process set, and frees those of destroyed groups."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from hpcdl.common.errors import InitError
from hpcdl.runtime import session
from hpcdl.runtime.api import lifecycle
from hpcdl.runtime.ops.objects import allgather_object
from hpcdl.runtime.ops.operations import BLOCKING, Min
from hpcdl.runtime.ops.set_registry import add_group, remove_process_set
from hpcdl.runtime.process_sets import ProcessSet
from hpcdl.torch.distributed import joining
from hpcdl.torch.distributed.collectives import Collectives
from hpcdl.torch.distributed.functions import serve_hpcdl_groups
from hpcdl.torch.distributed.group import NAME, ProcessGroupHpcdl
from hpcdl.torch.tensors import operations

# Newer torch attaches its flight recorder to any other group, and fails on one written in Python.
getattr(distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add(NAME)


class _Groups(list[ProcessGroupHpcdl]):
    """Those whose process sets have not been removed."""


def create_group(options: Any, timeout_seconds: float) -> ProcessGroupHpcdl:
    """Only the members call this. The timeout is 0 unless the program gave one."""
    with joining.starting_within(timeout_seconds):
        members = _subgroup_members(options) if dist.is_initialized() else _world_members(options)
    serve_hpcdl_groups()
    return _make_group(members, options.store, timeout_seconds)


def _make_group(members: list[int], store: Any, timeout_seconds: float) -> ProcessGroupHpcdl:
    process_set = add_group(members, timeout_seconds)
    _free_destroyed_groups(process_set)
    group = ProcessGroupHpcdl(
        Collectives(process_set, members), store, timeout_seconds, _make_group
    )
    session.state[_Groups].append(group)
    return group


def _world_members(options: Any) -> list[int]:
    """hpcdl's rank for each of torch's. They differ if the program numbers its ranks itself."""
    rank, size = options.group_rank, options.group_size
    origin = session.state[joining.Origin]
    has_joined, origin.is_for_next_world = origin.is_for_next_world, False
    if not has_joined:
        joining.leave_spawned_job()
        if size == 1 and lifecycle.is_initialized():
            return [lifecycle.rank()]
        if not joining.join_launched_job(size):
            joining.join_through_store(options.store, rank, size)
    claimed = allgather_object(rank, name="torch.ranks")
    if sorted(claimed) != list(range(size)):
        raise InitError(f"each rank from 0 to {size - 1} must be given once, not {claimed}")
    return sorted(range(size), key=claimed.__getitem__)


def _subgroup_members(options: Any) -> list[int]:
    world = dist.group.WORLD
    if isinstance(world, ProcessGroupHpcdl):
        return [world.collectives.members[rank] for rank in options.global_ranks_in_group]
    # The default group is another backend's.
    rank, size = options.group_rank, options.group_size
    if lifecycle.is_initialized():
        return list(map(int, joining.exchange(options.store, rank, size, str(lifecycle.rank()))))
    if size < dist.get_world_size():
        raise InitError(
            "hpcdl starts on all ranks at once: call hpcdl.init(), or make an hpcdl group of "
            "all ranks, before one of only some"
        )
    return _world_members(options)


def _free_destroyed_groups(fresh: ProcessSet) -> None:
    """Removing a set waits for all its members, which `destroy_process_group` must not: a rank
    may get there through an exception. So it is done when the same ranks next make a group.
    """
    groups = session.state[_Groups]
    groups[:] = [each for each in groups if _set_of(each).process_set_id is not None]
    earlier = [each for each in groups if _set_of(each).ranks == fresh.ranks]
    if not earlier:
        return
    alive = distributed_c10d._world.pg_map
    here = [each.is_registered and each not in alive for each in earlier]
    destroyed = torch.tensor(here, device="cpu")
    operations.allreduce([destroyed], "destroyed groups", Min, 1, 1, fresh, BLOCKING, True, True)
    for group, everywhere in zip(earlier, destroyed):
        if everywhere:
            remove_process_set(_set_of(group))


def _set_of(group: ProcessGroupHpcdl) -> ProcessSet:
    return group.collectives.process_set
