"""A rank's end of the control channel, which leads through its host's agent to the driver."""

from __future__ import annotations

import atexit
import contextlib
import os
import queue
import socket
import weakref
from collections.abc import Iterable

from hpcdl import _core
from hpcdl.common import settings
from hpcdl.common.errors import InitError
from hpcdl.control import handshake, messages
from hpcdl.control.channel import Channel
from hpcdl.control.job_folder import WORKER_VARIABLE, JobFolder
from hpcdl.control.messages import NewWorld
from hpcdl.control.secondary_failure import Reporter
from hpcdl.control.store import Store

_LAUNCHER_LOST = "the launcher has gone, or cannot be reached"


def configuration() -> messages.LaunchConfiguration | None:
    """What the driver says of the job, if one forms this process's worlds."""
    folder = JobFolder.of_this_process()
    return folder.configuration() if folder else None


def is_elastic() -> bool:
    given = configuration()
    return given is not None and given.elastic


def pending_change() -> int:
    """ADDED, REMOVED or 0: why the driver wants a new world. Ranks hear of it at unequal times."""
    return _link.change if _link else 0


def leaving_ranks() -> list[int]:
    return _link.leaving if _link else []


def world() -> NewWorld | None:
    return _link.world if _link else None


class DriverLink:
    def __init__(self, folder: JobFolder, worker: int) -> None:
        self.world: NewWorld | None = None
        self.program = 1
        """A worker that is a shell script may run several, one after another."""
        self.started_late = False
        """Whether this process joined a job that was already running."""
        self.change = 0
        self.leaving: list[int] = []
        self.reporter = Reporter(folder, worker)
        self._worker = worker
        self._store: Store | None = None
        self._engine: weakref.ref[_core.Engine] | None = None
        self._side_channel: list[socket.socket] = []
        self._loss: str | None = None
        self._is_leaving = False
        self._answers: queue.SimpleQueue[tuple[NewWorld, Store] | BaseException]
        self._answers = queue.SimpleQueue()
        try:
            with socket.socket(socket.AF_UNIX) as link:
                link.connect(folder.agent_address())
                handshake.introduce(link, folder.secret(), worker)
                self._channel = Channel(link.dup())
        except OSError as error:
            raise InitError(f"{_LAUNCHER_LOST}: {error}") from None
        self.send = self._channel.send
        self._channel.listen(self._hear)
        self.send(messages.Hello())

    def next_world(self) -> tuple[NewWorld, Store]:
        """Waits until all other ranks have asked too."""
        self.send(messages.Ready(settings.START_TIMEOUT.get()))
        answer = self._answers.get()
        if isinstance(answer, BaseException):
            self._answers.put(answer)  # it is final
            raise answer
        self.cut_side_channel()
        return answer

    def note_side_channel(self, links: Iterable[socket.socket]) -> None:
        self._side_channel += [link.dup() for link in links]

    def cut_side_channel(self) -> None:
        """Or the last world's would stay, to relay between hosts that are frozen."""
        while self._side_channel:
            with self._side_channel.pop() as link, contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def guard(self, engine: _core.Engine) -> None:
        """Has the engine stopped if the driver gives up on a rank of this world."""
        self._engine = weakref.ref(engine)
        self._stop_after_loss()

    def leave(self) -> None:
        self._is_leaving = True
        self._channel.close()

    def _hear(self, message: messages.Message | None) -> None:
        if isinstance(message, messages.Heartbeat):
            self.send(message)
        elif isinstance(message, NewWorld):
            self._enter(message)
        elif isinstance(message, messages.Gathered) and self._store:
            self._store.deliver(message)
        elif isinstance(message, messages.Dismissed):
            self._answers.put(SystemExit(0))
        elif isinstance(message, messages.Refused):
            if message.root_cause is not None:
                self.reporter.report(message.root_cause)
            self._answers.put(InitError(message.reason))
        elif isinstance(message, messages.Change):
            self.leaving, self.change = message.leaving, message.change
        elif isinstance(message, messages.Broken):
            self._break(message.reason, message.stops)
        elif message is None and not self._is_leaving:
            self._answers.put(InitError(_LAUNCHER_LOST))
            self._break(_LAUNCHER_LOST, stops=True)

    def _enter(self, new: NewWorld) -> None:
        generation, rank = new.generation, new.workers.index(self._worker)
        self.program = new.programs[rank]
        if self.world is None:
            self.started_late = generation > 1 and self.program == 1
        self.world = new
        self._store = Store(
            rank, len(new.hosts), lambda entry: self.send(messages.Contribution(entry, generation))
        )
        self.change, self.leaving, self._engine, self._loss = 0, [], None, None
        self._answers.put((new, self._store))

    def _break(self, reason: str, stops: bool) -> None:
        if self._store:
            self._store.cancel(reason)
        if stops:
            self._loss = self._loss or reason
            self._stop_after_loss()

    def _stop_after_loss(self) -> None:
        engine = self._engine() if self._engine else None
        if engine and self._loss:
            engine.stop(f"heard from the launcher that {self._loss}", True)


_link: DriverLink | None = None
"""It outlives each session, since it is how an elastic job gets its next."""


def link() -> DriverLink:
    global _link
    if _link is None:
        folder = JobFolder.of_this_process()
        assert folder
        _link = DriverLink(folder, int(os.environ[WORKER_VARIABLE]))
    return _link


@atexit.register
def _leave() -> None:
    """A Python that is exiting answers no heartbeat, and may rightly wait long for other ranks."""
    if _link:
        _link.leave()


def _forget_in_child() -> None:
    global _link
    _link = None


os.register_at_fork(after_in_child=_forget_in_child)
