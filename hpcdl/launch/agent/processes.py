"""Finds and ends the processes of a job, however far they have strayed from their rank."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from hpcdl.control import job_folder

TERMINATE_GRACE_SECONDS = 2.0
# For a rank's background `tee` to write its last lines.
LINGER_SECONDS = 0.5
_KILL_WAIT_SECONDS = 5.0
_JANITOR_GRACE_SECONDS = 3.0
_POLL_SECONDS = 0.02

# These remove what their dead clients left in /dev/shm and then exit, so they go last.
_JANITORS = (
    b"multiprocessing.resource_tracker",
    b"torch_shm_manager",
    b"hpcdl.launch.agent.watchdog",
)


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    session: int
    caught_signals_mask: int

    def catches(self, number: int) -> bool:
        return bool(self.caught_signals_mask >> (number - 1) & 1)


def live_process(pid: int) -> Process | None:
    """The process with this id, unless it has ended."""
    tail = _read_proc(pid, "stat").rpartition(b")")[2]
    if not tail:
        return None
    fields = tail.split()  # proc(5) numbers these from 3.
    state, parent, session, threads, caught = (fields[n - 3] for n in (3, 4, 6, 20, 34))
    # A process whose main thread has ended looks like a zombie while its other threads run.
    if state in b"ZX" and int(threads) <= 1:
        return None
    return Process(pid, int(parent), int(session), int(caught))


def live_processes() -> list[Process]:
    found = (live_process(int(entry)) for entry in os.listdir("/proc") if entry.isdigit())
    return [process for process in found if process]


def send_signal(pids: Iterable[int], number: int) -> None:
    """As for kill(2), a negative id means a process group."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


class JobProcesses:
    """Everything in a rank's session or with the job's folder in its environment, and their
    descendants. The second mark finds daemons; the first finds what cleared its environment.
    """

    def __init__(self, folder: Path | None, rank_pids: Collection[int]) -> None:
        self._mark = os.fsencode(f"{job_folder.VARIABLE}={folder}") if folder else None
        self._sessions = set(rank_pids)

    def end(self, grace_seconds: float = TERMINATE_GRACE_SECONDS) -> None:
        """Sends SIGTERM, then SIGKILL after the grace, and returns when all have ended."""
        if grace_seconds:
            workers = self._workers()
            send_signal(workers, signal.SIGTERM)
            send_signal(workers, signal.SIGCONT)
            _wait_until_none(self._workers, grace_seconds)
        _wait_until_none(self._workers, _KILL_WAIT_SECONDS, kill=True)
        self.wait(_JANITOR_GRACE_SECONDS)
        _wait_until_none(self._members, _KILL_WAIT_SECONDS, kill=True)

    def wait(self, seconds: float) -> None:
        _wait_until_none(self._members, seconds)

    def _members(self) -> set[int]:
        others = live_processes()
        members: set[int] = set()
        found = [process for process in others if self._is_marked(process)]
        while found:
            members.update(process.pid for process in found)
            # Remembered, because a descendant is no longer one once its parent has ended.
            self._sessions.update(p.session for p in found if p.session == p.pid)
            found = [p for p in others if p.parent in members and p.pid not in members]
        return members

    def _is_marked(self, process: Process) -> bool:
        if process.session in self._sessions:
            return True
        return bool(self._mark) and self._mark in _read_proc(process.pid, "environ").split(b"\0")

    def _workers(self) -> set[int]:
        return {pid for pid in self._members() if not _is_janitor(pid)}


def _is_janitor(pid: int) -> bool:
    command_line = _read_proc(pid, "cmdline")
    return any(name in command_line for name in _JANITORS)


def _wait_until_none(find: Callable[[], set[int]], seconds: float, kill: bool = False) -> None:
    deadline = time.monotonic() + seconds
    while (pids := find()) and time.monotonic() < deadline:
        if kill:  # On every round, since one may have forked meanwhile.
            send_signal(pids, signal.SIGKILL)
        time.sleep(_POLL_SECONDS)


def _read_proc(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:  # It has ended, or is another user's.
        return b""
