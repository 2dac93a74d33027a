"""Groups of ranks that run collectives among themselves."""

from __future__ import annotations

import hashlib
import itertools
import operator
from collections.abc import Iterable
from typing import Any, NoReturn

from hpcdl import _core
from hpcdl.runtime import mpi, state
from hpcdl.runtime.errors import CollectiveError, MismatchError


class ProcessSet:
    """Some ranks, given by their numbers or as an mpi4py communicator.

    Register it with `init(process_sets=...)` or `add_process_set` before use.
    """

    def __init__(self, ranks_or_comm: Any) -> None:
        self.process_set_id: int | None = None
        self.mpi_comm = ranks_or_comm if mpi.is_communicator(ranks_or_comm) else None
        self.ranks: list[int] = []
        self._lane: _core.SetLane | None = None
        if self.mpi_comm is None:
            try:
                self.ranks = sorted(map(operator.index, ranks_or_comm))
            except TypeError:
                raise ValueError(
                    f"a process set takes ranks or an mpi4py communicator, not {ranks_or_comm!r}"
                ) from None

    def size(self) -> int | None:
        """The number of members, or None while the set is not registered."""
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """This rank's position among the members, or None while the set is not registered."""
        if self.process_set_id is None:
            return None
        if not self.included():
            raise ValueError(f"rank {state.current_place().rank} is not in {self}")
        return self.ranks.index(state.current_place().rank)

    def included(self) -> bool:
        """Whether this rank is a member."""
        return state.current_place().rank in self.ranks

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"


global_process_set = ProcessSet([])
_registered: dict[int, ProcessSet] = {}
# Sets that not all ranks know of are numbered apart, so that the others' numbers agree.
_FIRST_MEMBERS_ONLY_ID = 1 << 30


def explain_unusable(process_set: object) -> NoReturn:
    if state.job is None:
        raise CollectiveError(state.why_no_job())
    if not isinstance(process_set, ProcessSet):
        raise ValueError(f"process_set must be a ProcessSet, not {process_set!r}")
    if process_set.process_set_id is None:
        raise ValueError(f"{process_set} is not registered; pass it to add_process_set() first")
    raise ValueError(f"rank {state.job.rank} is not in {process_set}, and must not call on it")


def add_process_set(
    process_set: ProcessSet | Iterable[int], *, members_only: bool = False
) -> ProcessSet:
    """Registers a set and returns it. All ranks call this, in the same order.

    With `members_only`, only the members do, and the same ranks may form several sets.
    """
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.mpi_comm is not None:
        raise NotImplementedError("a set made from an MPI communicator must be given to init()")
    if members_only and not process_set.included():
        raise ValueError(f"with members_only, rank {state.current_place().rank} must not call")
    if not members_only:
        _agree("add_process_set", process_set.ranks)
        if _exists(process_set.ranks):
            raise ValueError(f"a process set with ranks {process_set.ranks} already exists")
    _register(process_set, _FIRST_MEMBERS_ONLY_ID if members_only else 0)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Called by the ranks that added it. Returns False for the global or an unregistered set."""
    job = state.current_job()
    if process_set.process_set_id in (None, 0):
        return False
    if (process_set.process_set_id or 0) < _FIRST_MEMBERS_ONLY_ID:
        _agree("remove_process_set", process_set.ranks)
    if process_set._lane is not None:
        job.engine.remove_set(process_set._lane)
    _forget(process_set)
    return True


def _exists(ranks: list[int]) -> bool:
    return any(
        known.ranks == ranks
        for number, known in _registered.items()
        if number < _FIRST_MEMBERS_ONLY_ID
    )


def _register(process_set: ProcessSet, first_id: int = 0) -> None:
    job, ranks = state.current_job(), process_set.ranks
    if process_set.process_set_id is not None:
        raise ValueError(f"{process_set} is already registered")
    if not ranks or len(set(ranks)) < len(ranks) or ranks[0] < 0 or ranks[-1] >= len(job.hosts):
        raise ValueError(
            f"a process set needs ranks from 0 to {len(job.hosts) - 1}, each once, not {ranks}"
        )
    if process_set.included():
        process_set._lane = job.engine.add_set(ranks)
    number = next(number for number in itertools.count(first_id) if number not in _registered)
    process_set.process_set_id = number
    _registered[number] = process_set


def register_at_init(process_sets: list[ProcessSet]) -> None:
    global_process_set.ranks = list(range(state.current_place().size))
    _register(global_process_set)
    for process_set in process_sets:
        if process_set is global_process_set:
            continue
        if process_set.mpi_comm is not None:
            process_set.ranks = _members_of(process_set.mpi_comm)
        _agree("init", process_set.ranks)
        if _exists(process_set.ranks):
            raise ValueError(f"process_sets repeats ranks {process_set.ranks}, or holds them all")
        _register(process_set)


def forget_all() -> None:
    for process_set in list(_registered.values()):
        _forget(process_set)


def _forget(process_set: ProcessSet) -> None:
    assert process_set.process_set_id is not None
    del _registered[process_set.process_set_id]
    process_set.process_set_id = process_set._lane = None


def _members_of(communicator: Any) -> list[int]:
    return sorted(communicator.allgather(state.current_place().rank)) if communicator else []


def _agree(call: str, ranks: list[int]) -> None:
    """Checks, through the shape of an empty tensor, that all ranks mean the same set."""
    lane = global_process_set._lane
    if lane is None or state.job is None:
        raise ValueError(state.why_no_job())
    digest = int.from_bytes(hashlib.sha256(f"{call} {ranks}".encode()).digest()[:7], "big")
    empty = (0, 0, _core.DTYPES.index("uint8"), (0, digest), 0, 0)
    kind, name = _core.KINDS.index("broadcast"), "hpcdl.process_set"
    try:
        state.job.engine.submit(
            lane, kind, _core.BLOCKING, name, [empty], None, 1, 1.0, 1.0, 0, 0, None, None
        )
    except MismatchError:
        raise ValueError(
            f"{call}: rank {state.job.rank} gave the process set {ranks}, but some rank did not"
        ) from None
