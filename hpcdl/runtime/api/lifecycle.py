"""Starting and stopping the runtime, and asking where this rank is."""

from __future__ import annotations

import atexit
import sys
import threading
from collections.abc import Iterable
from typing import Any

from hpcdl import _core
from hpcdl.common.errors import InitError, StoppedError
from hpcdl.common.tracebacks import first_line_of
from hpcdl.runtime import driver_link, mpi, session
from hpcdl.runtime.api import crash_report, route, timeline
from hpcdl.runtime.api.watched import WatchedRuntime
from hpcdl.runtime.bootstrap import startup
from hpcdl.runtime.discovery import Launch
from hpcdl.runtime.ops import set_registry
from hpcdl.runtime.process_sets import ProcessSet
from hpcdl.runtime.transport import Transport
from hpcdl.watch import rank as watch

_LONGEST_REASON = 300
_changing = threading.RLock()


def init(
    comm: Any = None,
    process_sets: Iterable[ProcessSet] | str | None = None,
    *,
    transport: Transport | None = None,
    launch: Launch | None = None,
) -> None:
    """Joins the job. All ranks call it; without a launcher this process is a world of one.

    `comm` is an mpi4py communicator or a list of ranks, if only some are to take part.
    `process_sets` are registered at once. A second call does nothing until after `shutdown()`.
    `launch` gives the rank, size and job name of a process that no launcher started.
    """
    # "dynamic" is Horovod's switch for adding sets later, which here always works.
    wanted: list[Any] = [] if process_sets in (None, "dynamic") else list(process_sets or [])
    if not all(isinstance(each, ProcessSet) for each in wanted):
        raise InitError(f'process_sets takes "dynamic" or ProcessSets, not {process_sets!r}')
    with _changing:
        if session.place is not None:
            return
        session.release_previous()
        watch.start(WatchedRuntime())
        startup.start(comm, transport, launch)
        _core.install_crash_handlers(session.current().engine)
        try:
            set_registry.register_at_init(wanted)
            timeline.start_at_init()
            route.announce(has_own_transport=transport is not None)
        except BaseException as error:
            _stop(f"failed in init(): {_summary(error)}", everyone=False)
            if not isinstance(error, StoppedError):
                raise
            if driver_link.is_elastic() and not session.state.has_stalled:
                return init(comm, wanted, transport=transport, launch=launch)
            raise InitError(f"init() failed because {error}") from None


def shutdown() -> None:
    """Leaves the job without waiting. Other ranks raise when they next need this one."""
    _stop("has shut down", everyone=False)


def abort(reason: str = "") -> None:
    """Shuts down, and makes what every other rank is waiting for fail with `reason`."""
    _stop(f"called abort({_printable(reason)!r})", everyone=True)


def _stop(event: str, everyone: bool) -> None:
    with _changing:
        ended = session.end()
        set_registry.unregister_all()
        if ended is not None:
            ended.engine.stop(event, everyone)


def _printable(text: str) -> str:
    return text[:_LONGEST_REASON].encode(errors="backslashreplace").decode()


def _summary(error: BaseException) -> str:
    return _printable(first_line_of(error))


@atexit.register
def _stop_at_exit() -> None:
    error = getattr(sys, "last_value", None)
    if error is None or hasattr(sys, "ps1"):
        _stop("has exited", everyone=False)
        return
    event = f"raised {_summary(error)}"
    if (active := session.active) is not None:
        mpi.abort_instead_of_finalize()
        if len(active.hosts) > 1 and isinstance(error, Exception):
            crash_report.say(f"rank {active.rank} on {active.hosts[active.rank]}", event, error)
    _stop(event, everyone=False)


def is_initialized() -> bool:
    """Whether `init()` has run, and `shutdown()` has not since."""
    return session.place is not None


def rank() -> int:
    """This process's number, from 0."""
    return session.current_place().rank


def size() -> int:
    """The number of ranks."""
    return session.current_place().size


def local_rank() -> int:
    """This rank's number on its node. In an elastic job it is its slot, and never changes."""
    return session.current_place().local_rank


def local_size() -> int:
    """The number of ranks on this node."""
    return session.current_place().local_size


def cross_rank() -> int:
    """This rank's number among those with its local rank."""
    return session.current_place().cross_rank


def cross_size() -> int:
    """The number of ranks with this rank's local rank, one on each node that has so many."""
    return session.current_place().cross_size


def is_homogeneous() -> bool:
    """Whether all nodes have equally many ranks."""
    return session.current_place().homogeneous
