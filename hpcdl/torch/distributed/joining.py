"""Starts hpcdl for the world that torch asks for, which need not be the launcher's."""

from __future__ import annotations

import contextlib
import math
import os
import secrets
import socket
from collections.abc import Iterator
from typing import Any

from hpcdl.common import settings
from hpcdl.common.errors import InitError
from hpcdl.runtime import discovery, session
from hpcdl.runtime.api import lifecycle


class Origin:
    """How torch.distributed came to start this session."""

    is_spawned = False
    """The program started the processes itself. The next world may consist of others."""
    is_alone = False
    """A world of one, which may be replaced by a larger one."""
    is_for_next_world = False
    """env:// has just started it, for the default group that torch makes next."""


@contextlib.contextmanager
def starting_within(timeout_seconds: float) -> Iterator[None]:
    """A long timeout is also for ranks that come late, as after preparing data."""
    variable = settings.START_TIMEOUT.variables[0]
    before = os.environ.get(variable)
    if timeout_seconds > settings.START_TIMEOUT.get():
        os.environ[variable] = str(min(math.ceil(timeout_seconds), settings.LONGEST_START_SECONDS))
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(variable, None)
        else:
            os.environ[variable] = before


def leave_spawned_job() -> None:
    is_forked_child = session.active is None
    if is_forked_child or session.state[Origin].is_spawned:
        lifecycle.shutdown()


def join_launched_job(size: int | None) -> bool:
    """Joins the job that is running or that a launcher started, if it has that size."""
    if session.state[Origin].is_alone and size not in (None, 1):
        lifecycle.shutdown()
    if not lifecycle.is_initialized():
        launched = discovery.discover(os.environ).size
        if size is not None and launched not in (None, size):
            return False
        lifecycle.init()
        session.state[Origin].is_alone = lifecycle.size() == 1
    if size not in (None, lifecycle.size()):
        raise InitError(f"world_size is {size}, but hpcdl is running on {lifecycle.size()} ranks")
    return True


def join_by_name(rank: int, size: int, job_name: str, first_host: str | None = None) -> None:
    """`first_host` is given if the ranks are on several."""
    if not 0 <= rank < size:
        raise InitError(f"with world_size={size}, rank must be from 0 to {size - 1}, not {rank}")
    launch = discovery.Launch(
        "init_process_group", rank, size, not first_host, job_name, first_host
    )
    lifecycle.init(launch=launch)
    session.state[Origin].is_spawned = True


def join_through_store(store: Any, rank: int, size: int) -> None:
    entries = exchange(store, rank, size, f"{socket.gethostname()} {secrets.token_hex(32)}")
    hosts = [entry.split()[0] for entry in entries]
    join_by_name(rank, size, entries[0], hosts[0] if len(set(hosts)) > 1 else None)


def exchange(store: Any, rank: int, size: int, mine: str) -> list[str]:
    """What each rank gave. A store may still hold the keys of an earlier world."""
    visit = store.add(f"hpcdl/visits/{rank}", 1)
    store.set(f"hpcdl/{visit}/{rank}", mine)
    return [store.get(f"hpcdl/{visit}/{peer}").decode() for peer in range(size)]
