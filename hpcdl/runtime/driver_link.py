"""A rank's end of the control channel, which leads through its host's agent to the driver."""

from __future__ import annotations

import atexit
import os
import queue
import socket
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpcdl import _core
from hpcdl.common import settings
from hpcdl.common.errors import InitError
from hpcdl.control import handshake, job_folder
from hpcdl.control.channel import Channel, Message
from hpcdl.control.messages import WORKER_VARIABLE, agent_address
from hpcdl.control.store import Bulletin

_LAUNCHER_LOST = "the launcher has gone, or cannot be reached"


@dataclass(frozen=True)
class World:
    """One generation of a job, as the driver has announced it to this rank."""

    generation: int
    rank: int
    hosts: list[str]
    secret: bytes
    slots: list[int]
    program: int
    """From 1. A worker that is a shell script may run several, one after another."""
    has_newcomers: bool
    started_late: bool
    """Whether this process joined a job that was already running."""

    @property
    def slot(self) -> int:
        return self.slots[self.rank]


def orders() -> dict[str, bool] | None:
    """What the driver that started this process says of the job, if one did."""
    return _folder().orders() if job_folder.VARIABLE in os.environ else None


def is_elastic() -> bool:
    return bool((orders() or {}).get("elastic"))


def pending_change() -> int:
    """ADDED, REMOVED or 0: why the driver wants a new world. Ranks hear of it at unequal times."""
    return _link.change if _link else 0


def world() -> World | None:
    return _link.world if _link else None


class DriverLink:
    def __init__(self) -> None:
        self.world: World | None = None
        self.change = 0
        self._bulletin: Bulletin | None = None
        self._engine: weakref.ref[_core.Engine] | None = None
        self._loss: str | None = None
        self._is_leaving = False
        self._answers: queue.SimpleQueue[tuple[World, Bulletin] | BaseException]
        self._answers = queue.SimpleQueue()
        try:
            with socket.socket(socket.AF_UNIX) as link:
                link.connect(agent_address(_folder()))
                handshake.introduce(link, _folder().secret(), int(os.environ[WORKER_VARIABLE]))
                self._channel = Channel(link.dup())
        except OSError as error:
            raise InitError(f"{_LAUNCHER_LOST}: {error}") from None
        self.tell = self._channel.send
        self._channel.listen(self._hear)
        self.tell("hello")

    def next_world(self) -> tuple[World, Bulletin]:
        """Waits until all other ranks have asked too."""
        self.tell("ready", timeout=settings.START_TIMEOUT.get())
        answer = self._answers.get()
        if isinstance(answer, BaseException):
            self._answers.put(answer)  # it is final
            raise answer
        return answer

    def guard(self, engine: _core.Engine) -> None:
        """Has the engine stopped if the driver gives up on a rank of this world."""
        self._engine = weakref.ref(engine)
        self._stop_after_loss()

    def leave(self) -> None:
        self._is_leaving = True
        self._channel.close()

    def _hear(self, message: Message | None) -> None:
        if message is None:
            if not self._is_leaving:
                self._answers.put(InitError(_LAUNCHER_LOST))
                self._break(_LAUNCHER_LOST, stops=True)
            return
        kind = message["kind"]
        if kind == "ping":
            self.tell("pong")
        elif kind == "world":
            self._enter(message)
        elif kind == "dismissed":
            self._answers.put(SystemExit(0))
        elif kind == "refused":
            self._answers.put(InitError(message["reason"]))
        elif kind == "change":
            self.change = message["change"]
        elif kind == "broken":
            self._break(message["reason"], message["stops"])
        elif kind == "post" and self._bulletin:
            self._bulletin.deliver(message["key"], message["value"])

    def _enter(self, message: Message) -> None:
        generation, hosts = message["generation"], message["hosts"]
        rank = message["workers"].index(int(os.environ[WORKER_VARIABLE]))

        def broadcast(key: str, value: Any) -> None:
            self.tell("post", generation=generation, key=key, value=value)

        slots, program = message["slots"], message["programs"][rank]
        is_late = self.world.started_late if self.world else generation > 1 and program == 1
        secret, has_newcomers = message["secret"].encode(), message["has_newcomers"]
        self.world = World(generation, rank, hosts, secret, slots, program, has_newcomers, is_late)
        self._bulletin = Bulletin(rank, len(hosts), broadcast)
        self.change, self._engine, self._loss = 0, None, None
        self._answers.put((self.world, self._bulletin))

    def _break(self, reason: str, stops: bool) -> None:
        if self._bulletin:
            self._bulletin.cancel(reason)
        if stops:
            self._loss = self._loss or reason
            self._stop_after_loss()

    def _stop_after_loss(self) -> None:
        engine = self._engine() if self._engine else None
        if engine and self._loss:
            engine.stop(f"heard from the launcher that {self._loss}", True)


_link: DriverLink | None = None


def link() -> DriverLink:
    global _link
    _link = _link or DriverLink()
    return _link


def _folder() -> job_folder.JobFolder:
    return job_folder.JobFolder(Path(os.environ[job_folder.VARIABLE]))


@atexit.register
def _leave() -> None:
    """A Python that is exiting answers no ping, and may rightly wait long for other ranks."""
    if _link:
        _link.leave()


def _forget_in_child() -> None:
    global _link
    _link = None


os.register_at_fork(after_in_child=_forget_in_child)
