"""The driver's end of the pipe to an agent that is a process of its own."""

from __future__ import annotations

import contextlib
import socket
import subprocess
import tempfile
import threading
from typing import Callable

from hpcdl.control.channel import Channel
from hpcdl.control.messages import Heartbeat, Message
from hpcdl.launch.agent.heartbeat import Deadline
from hpcdl.launch.command import LaunchError
from hpcdl.launch.driver.agent_command import AgentCommand

_EXIT_SECONDS = 0.2


class AgentProcess:
    def __init__(
        self, host: str, command: AgentCommand, start_seconds: int, heartbeat_seconds: int
    ) -> None:
        self.host = host
        self.has_answered = False
        self._name = command.name
        self._heartbeat_seconds = heartbeat_seconds
        self._deadline = Deadline(heartbeat_seconds)
        self._deadline.seconds = start_seconds  # until it has answered
        self._is_gone = threading.Event()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        with ours, theirs:
            try:
                self._process = subprocess.Popen(
                    command.words,
                    env=command.environment,
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=self._errors,
                    start_new_session=True,  # Ctrl-C then arrives through the driver alone.
                )
            except OSError as error:
                self._errors.close()
                reason = f"cannot run {command.name} for {host}: {error.strerror}"
                raise LaunchError(reason) from None
            self._channel = Channel(ours.dup())
        self.send = self._channel.send

    def listen(
        self, on_message: Callable[[AgentProcess, Message], None], on_gone: Callable[[str], None]
    ) -> None:
        """Both run on another thread. `on_gone` comes last, with the reason."""

        def hear(message: Message | None) -> None:
            if message is None:
                on_gone(self._reap())
                self._is_gone.set()
                return
            if not self.has_answered:
                self.has_answered, self._deadline = True, Deadline(self._heartbeat_seconds)
            self._deadline.renew()
            if not isinstance(message, Heartbeat):
                on_message(self, message)

        self._channel.listen(hear)

    def beat(self) -> str | None:
        """To be called once in each interval. Says why the host counts as lost, if it does."""
        self.send(Heartbeat())
        if not self._deadline.has_passed():
            return None
        lack = "sent no heartbeat for" if self.has_answered else "did not answer within"
        return f"it {lack} {self._deadline.seconds} s"

    def cut(self) -> None:
        self._process.kill()
        self._channel.close(flush=False)

    def wait(self, seconds: float) -> None:
        if not self._is_gone.wait(seconds if self.has_answered else 0):
            self.cut()
            self._is_gone.wait()

    def _reap(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._process.kill()
        code = self._process.wait()
        with self._errors:
            self._errors.seek(0)
            lines = self._errors.read().decode(errors="replace").strip().splitlines()
        end = f"exited with code {code}" if code >= 0 else "was killed"
        return ": ".join([f"{self._name} {end}", *lines[-1:]])
