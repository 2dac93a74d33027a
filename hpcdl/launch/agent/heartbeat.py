"""Tells a rank that is frozen from one that is busy."""

from __future__ import annotations

import contextlib
import re
import socket
import struct
from pathlib import Path

from hpcdl import _core
from hpcdl.control.channel import Channel

_CREDENTIALS = struct.Struct("iII")


class Deadline:
    """Counts beats and not seconds, so that a watcher who was held up itself accuses nobody."""

    def __init__(self, seconds: int) -> None:
        self.seconds = seconds
        self.interval = min(seconds / 5, 1.0)
        self._missed = 0

    def renew(self) -> None:
        self._missed = 0

    def has_passed(self) -> bool:
        """To be asked once in each interval."""
        self._missed += 1
        return self._missed * self.interval > self.seconds


class Pulse:
    """A rank answers pings on a thread. While native code holds the GIL that thread cannot, but
    it wakes every few milliseconds to ask for the GIL, and the kernel counts that.
    """

    def __init__(self, pid: int, seconds: int) -> None:
        self.channel: Channel | None = None
        """Open from the rank's first `init()` until its Python exits."""
        self.work = _core.WorkMeter(pid)
        self._pid = self._python_pid = pid
        self._deadline = Deadline(seconds)
        self._awaits_answer = False
        self._switches = 0

    def connect(self, link: socket.socket) -> Channel:
        peer = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        self._python_pid = _CREDENTIALS.unpack(peer)[0]  # the command may be a wrapper
        self._awaits_answer = False
        link.settimeout(None)
        self.channel = Channel(link)
        return self.channel

    def note_answer(self) -> None:
        self._awaits_answer = False

    def has_stopped(self) -> bool:
        if self._shows_life():
            self._deadline.renew()
        return self._deadline.has_passed()

    def _shows_life(self) -> bool:
        if self.channel is None:
            return not any("\nState:\tT" in _status(f"{p}") for p in {self._pid, self._python_pid})
        if not self._awaits_answer:
            self._awaits_answer = True
            self.channel.send("ping")
            return True
        before, self._switches = self._switches, _context_switches(self._python_pid)
        return self._switches != before


def _context_switches(pid: int) -> int:
    count = 0
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            status = _status(f"{pid}/task/{thread.name}")
            count += sum(map(int, re.findall(r"ctxt_switches:\s*(\d+)", status)))
    return count


def _status(task: str) -> str:
    try:
        return Path("/proc", task, "status").read_text(errors="replace")
    except OSError:
        return ""
