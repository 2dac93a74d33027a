"""Starts and watches the ranks of one host for the driver, which is at the other end of stdin and
stdout. When the driver goes or falls silent, the agent ends its ranks.
"""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import signal
import socket
import tempfile
import threading
import time
from pathlib import Path
from typing import IO, Callable

from hpcdl.control import handshake, messages
from hpcdl.control.channel import Channel, Message
from hpcdl.control.job_folder import JobFolder
from hpcdl.launch.agent import signals
from hpcdl.launch.agent.heartbeat import Deadline, Pulse
from hpcdl.launch.agent.processes import (
    LINGER_SECONDS,
    TERMINATE_GRACE_SECONDS,
    JobProcesses,
    live_process,
    send_signal,
)
from hpcdl.launch.agent.rank import Exit, RankProcess, RankSpec
from hpcdl.launch.agent.watchdog import watchdog
from hpcdl.launch.command import LaunchError
from hpcdl.launch.environment import host_environment

_READ_BYTES = 1 << 15
# Pieces of output on their way. Heartbeats share the channel, and must not queue behind more.
_OUTPUT_WINDOW = 8


class _Stdio:
    """Takes stdin and stdout for itself, so that no child inherits them."""

    def __init__(self) -> None:
        self._input, self._output = os.dup(0), open(os.dup(1), "wb")  # noqa: SIM115
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def recv(self, count: int, /) -> bytes:
        return os.read(self._input, count)

    def sendall(self, data: bytes, /) -> None:
        self._output.write(data)
        self._output.flush()

    def shutdown(self, how: int, /) -> None:
        """Both stay open until this process exits."""

    def close(self) -> None:
        """Likewise."""


class Agent:
    """Whatever happens arrives as a call on one queue."""

    def __init__(self, folder: JobFolder, watch: Callable[[int], None]) -> None:
        self._folder, self._watch = folder, watch
        self._events: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._driver = Channel(_Stdio())
        self._job: Message = {}
        self._deadline: Deadline | None = None
        self._ranks: dict[int, RankProcess] = {}
        self._pulses: dict[int, Pulse] = {}
        self._pumps: list[threading.Thread] = []
        self._window = threading.Semaphore(_OUTPUT_WINDOW)
        self._stopping_programs: list[int] = []
        self._is_suspended = False
        self._end_grace: float | None = None

    def run(self) -> None:
        server = socket.socket(socket.AF_UNIX)
        server.bind(messages.agent_address(self._folder))
        listener = handshake.Listener(server, self._folder.secret())
        threading.Thread(target=self._admit_ranks, args=(listener,), daemon=True).start()
        self._driver.listen(lambda message: self._later(self._obey, message))
        self._driver.send("beat")
        # A scheduler may signal this process in place of the ranks.
        with signals.catching(lambda number: self._later(self._signal, number)):
            try:
                self._serve()
            finally:
                self._end()

    def _later(self, action: Callable[..., object], *arguments: object) -> None:
        self._events.put(functools.partial(action, *arguments))

    def _serve(self) -> None:
        next_beat = 0.0
        while self._end_grace is None:
            with contextlib.suppress(queue.Empty):
                wait = max(0, next_beat - time.monotonic()) if self._deadline else None
                self._events.get(timeout=wait)()
            if self._deadline and time.monotonic() >= next_beat:
                next_beat = time.monotonic() + self._deadline.interval
                self._beat(self._deadline)

    def _beat(self, deadline: Deadline) -> None:
        self._driver.send("beat")
        if self._is_suspended:
            return
        if deadline.has_passed():
            self._end_grace = 0  # The others go on without this host, so it must save nothing.
        for worker in [worker for worker, pulse in self._pulses.items() if pulse.has_stopped()]:
            self._evict(worker, f"was frozen for {deadline.seconds} s")

    def _obey(self, order: Message | None) -> None:
        if order is None:
            self._end_grace = TERMINATE_GRACE_SECONDS
            return
        if self._deadline:
            self._deadline.renew()
        kind = order["kind"]
        if kind == "job":
            self._job, self._deadline = order, Deadline(order["deadline"])
        elif kind == "start":
            self._job["orders"] = order["orders"]
            self._folder.write_orders(order["orders"])
            self._start(order["worker"], order["variables"])
        elif kind == "for ranks":
            for worker, pulse in self._pulses.items():
                if pulse.channel and worker in order["workers"]:
                    pulse.channel.send(**order["message"])
        elif kind == "shown":
            self._window.release()
        elif kind == "signal":
            self._signal(order["number"])
        elif kind == "suspend":
            self._is_suspended = order["on"]
            groups = [-process.pid for process in self._ranks.values()]
            send_signal(groups, signal.SIGSTOP if order["on"] else signal.SIGCONT)
        elif kind == "measure":
            if (measured := self._pulses.get(order["worker"])) and measured.work.read():
                self._driver.send("from rank", worker=order["worker"], message={"kind": "worked"})
        elif kind == "evict":
            self._evict(order["worker"], order["fate"])
        elif kind == "end":
            self._end_grace = order["grace"]

    def _start(self, worker: int, variables: dict[str, str]) -> None:
        inherited = {**os.environ, **self._job["environment"], **variables}
        environment = host_environment(inherited, self._folder, int(variables["HPCDL_LOCAL_SIZE"]))
        try:
            os.chdir(self._job["directory"])
            spec = RankSpec(worker, self._job["command"], environment)
            process = RankProcess(spec, lambda end: self._later(self._on_exit, end))
        except LaunchError as error:
            self._driver.send("unfit", reason=str(error), code=error.exit_code)
            return
        except OSError as error:
            reason = f"cannot change to {error.filename}: {error.strerror}"
            self._driver.send("unfit", reason=reason, code=1)
            return
        self._watch(process.pid)
        self._ranks[worker] = process
        self._pulses[worker] = Pulse(process.pid, self._job["deadline"])
        self._pumps = [pump for pump in self._pumps if pump.is_alive()]
        for stream, pipe in enumerate((process.stdout, process.stderr), 1):
            own = open(os.dup(pipe.fileno()), "rb", buffering=0)  # noqa: SIM115
            pump = threading.Thread(target=self._pump, args=(worker, stream, own), daemon=True)
            pump.start()
            self._pumps.append(pump)

    def _pump(self, worker: int, stream: int, pipe: IO[bytes]) -> None:
        with pipe:
            for data in iter(lambda: pipe.read(_READ_BYTES), b""):
                self._window.acquire()
                self._driver.send("output", worker=worker, to=stream, text=data.decode("latin-1"))
        self._driver.send("output", worker=worker, to=stream, text="")

    def _admit_ranks(self, listener: handshake.Listener) -> None:
        while True:
            self._later(self._admit, *listener.arrivals.get())

    def _admit(self, worker: int, link: socket.socket) -> None:
        pulse = self._pulses.get(worker)
        if pulse is None or pulse.channel:
            link.close()
        else:
            pulse.connect(link).listen(lambda message: self._later(self._hear, worker, message))

    def _hear(self, worker: int, message: Message | None) -> None:
        if pulse := self._pulses.get(worker):
            if message is None:
                pulse.channel = None
            elif message["kind"] == "pong":
                pulse.note_answer()
            else:
                self._driver.send("from rank", worker=worker, message=message)

    def _signal(self, number: int) -> None:
        programs = signals.forward(number, [process.pid for process in self._ranks.values()])
        if number in signals.STOP_SIGNALS:
            self._stopping_programs += programs

    def _evict(self, worker: int, fate: str) -> None:
        """Reported at once, since a process that is stuck in the kernel may never die."""
        if self._pulses.pop(worker, None):
            send_signal([-self._ranks[worker].pid], signal.SIGKILL)
            self._driver.send("exit", worker=worker, code=1, signal=None, fate=fate)

    def _on_exit(self, end: Exit) -> None:
        process = self._ranks[end.rank]
        # A wrapper script dies at once, while the program that it started is still saving.
        saving = (live_process(pid) for pid in self._stopping_programs)
        if any(program and program.session == process.pid for program in saving):
            timer = threading.Timer(0.1, self._later, (self._on_exit, end))
            timer.daemon = True
            timer.start()
            return
        if self._pulses.pop(end.rank, None):
            self._driver.send("exit", worker=end.rank, code=end.code, signal=end.signal, fate=None)
        if self._job["orders"]["elastic"]:  # The job may go on for days.
            del self._ranks[end.rank]
            threading.Thread(target=self._clear_away, args=(process, end), daemon=True).start()

    def _clear_away(self, process: RankProcess, end: Exit) -> None:
        leftovers = JobProcesses(None, [process.pid])
        leftovers.wait(0 if end.code else LINGER_SECONDS)
        leftovers.end(0)
        self._watch(-process.pid)
        process.close()

    def _end(self) -> None:
        processes = JobProcesses(self._folder.path, [each.pid for each in self._ranks.values()])
        if not self._pulses:
            processes.wait(LINGER_SECONDS)
        processes.end(self._end_grace or 0)
        self._window.release(1 << 16)
        for pump in self._pumps:
            pump.join(LINGER_SECONDS)
        for process in self._ranks.values():
            process.close()
        self._driver.close()


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="hpcdl-job-") as path:
        folder = JobFolder(Path(path).absolute())
        folder.create_secret()
        with watchdog(folder.path) as watch:
            Agent(folder, watch).run()


if __name__ == "__main__":
    main()
