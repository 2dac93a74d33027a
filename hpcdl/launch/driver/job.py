"""Runs a set of ranks until they finish, one of them fails, or a signal stops the job."""

from __future__ import annotations

import contextlib
import math
import queue
import signal
import time
from collections.abc import Callable, Sequence

from hpcdl.control.job_folder import JobFolder
from hpcdl.launch.agent import signals
from hpcdl.launch.agent.processes import (
    LINGER_SECONDS,
    TERMINATE_GRACE_SECONDS,
    JobProcesses,
    live_process,
)
from hpcdl.launch.agent.rank import Exit, RankProcess, RankSpec
from hpcdl.launch.agent.watchdog import watchdog
from hpcdl.launch.driver import failure_report
from hpcdl.launch.driver.cause import Outcome, first_cause, follow_blame
from hpcdl.launch.output.console import STDOUT, Console
from hpcdl.launch.output.streams import ErrorStream, Relay, Stream
from hpcdl.launch.output.style import OutputStyle

# After a failure: for ranks to notice it, and then for culprit and victims to finish exiting.
SETTLE_SECONDS = 1.0
BLAME_GRACE_SECONDS = 5.0
# After a signal, for a checkpoint. Slurm's default between SIGTERM and SIGKILL is the same.
STOP_GRACE_SECONDS = 30.0
# `timeout` and a hanging-up shell send one request as two signals.
_SAME_REQUEST_SECONDS = 0.5
_POLL_SECONDS = 0.1


class Supervisor:
    """Runs one job on this host. Exits, signals and calls to make arrive on one queue."""

    def __init__(self, folder: JobFolder, style: OutputStyle) -> None:
        self.last_words: list[str] = []
        """Why the job failed or stopped, as printed."""
        self._style = style
        self._folder = folder
        self._events: queue.SimpleQueue[Exit | int | Callable[[], None]] = queue.SimpleQueue()
        self._console = Console(on_closed_pipe=lambda: self._events.put(signal.SIGPIPE))
        self._ranks: list[RankProcess] = []
        self._errors: dict[int, ErrorStream] = {}
        self._exits: dict[int, Exit] = {}
        self._failed_at = math.inf
        self._stop_signal: int | None = None
        self._stop_requested_at = math.inf
        self._stopping_programs: list[int] = []
        self._must_end_now = False

    def run(self, specs: Sequence[RankSpec]) -> int:
        """Returns the job's exit code, once none of its processes is left."""
        with watchdog(self._folder.path) as watch, contextlib.ExitStack() as rank_closers:
            relay = Relay()
            try:
                with signals.catching(self._events.put):
                    try:
                        for spec in specs:
                            process = self._start(spec, len(specs), relay)
                            rank_closers.callback(process.close)
                            watch(process.pid)
                        outcome = self._wait()
                    finally:
                        self._end_processes()
            finally:
                relay.drain()
        return self._report(outcome)

    def _start(self, spec: RankSpec, size: int, relay: Relay) -> RankProcess:
        output, errors = self._streams_for(spec.rank, size)
        process = RankProcess(spec, on_exit=self._events.put)
        self._ranks.append(process)
        relay.add(process.stdout, output)
        relay.add(process.stderr, errors)
        return process

    def _streams_for(self, rank: int, size: int) -> tuple[Stream, ErrorStream]:
        output = Stream(self._console, STDOUT, self._style, rank, size)
        errors = ErrorStream(
            self._console, self._style, rank, size, lambda: self._folder.blamed_by(rank) is not None
        )
        self._errors[rank] = errors
        return output, errors

    def _wait(self) -> Outcome:
        self._review()
        while not self._is_over():
            with contextlib.suppress(queue.Empty):
                event = self._events.get(timeout=_POLL_SECONDS)
                if isinstance(event, Exit):
                    self._on_exit(event)
                elif isinstance(event, int):
                    self._on_signal(event)
                else:
                    event()
            self._review()
        logs = {rank: stream.log for rank, stream in self._errors.items()}
        return Outcome(time.monotonic(), self._exits, self._blames(), logs)

    def _review(self) -> None:
        """Called after each event, and at least ten times a second."""

    def _forward(self, number: int) -> list[int]:
        return signals.forward(number, [process.pid for process in self._ranks])

    def _suspend(self) -> None:
        signals.suspend([process.pid for process in self._ranks])

    def _on_exit(self, end: Exit) -> None:
        self._exits[end.rank] = end
        with contextlib.suppress(OSError):  # A full or purged temporary folder.
            self._folder.record_exit(end.rank)
        if end.code:
            self._failed_at = min(self._failed_at, end.at)

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGTSTP:
            self._suspend()
        elif number == signal.SIGPIPE:
            # A job that is already ending keeps its grace and its exit code.
            if not self._stop_signal and self._failed_at == math.inf:
                self._stop_signal, self._must_end_now = number, True
        elif number not in signals.STOP_SIGNALS:
            self._forward(number)
        elif self._stop_signal:
            if time.monotonic() > self._stop_requested_at + _SAME_REQUEST_SECONDS:
                self._must_end_now = True
        elif self._failed_at < math.inf:
            self._must_end_now = True
        else:
            self._stop_signal, self._stop_requested_at = number, time.monotonic()
            self._stopping_programs = self._forward(number)

    def _is_over(self) -> bool:
        now = time.monotonic()
        running = self._errors.keys() - self._exits.keys()
        if self._must_end_now:
            return True
        if self._stop_signal:
            # A wrapper script dies at once, while the program that it started is still saving.
            is_busy = running or any(map(live_process, self._stopping_programs))
            return not is_busy or now > self._stop_requested_at + STOP_GRACE_SECONDS
        if not running:
            return True
        if now < self._failed_at + SETTLE_SECONDS:
            return False
        blames = self._blames()
        involved = blames.keys() | {follow_blame(victim, blames) for victim in blames}
        return not running & involved or now > self._failed_at + BLAME_GRACE_SECONDS

    def _blames(self) -> dict[int, int]:
        blamed = {rank: self._folder.blamed_by(rank) for rank in self._errors}
        return {rank: peer for rank, peer in blamed.items() if peer is not None and peer in blamed}

    def _end_processes(self) -> None:
        processes = JobProcesses(self._folder.path, [process.pid for process in self._ranks])
        all_exited = len(self._exits) == len(self._ranks)
        if all_exited:
            processes.wait(LINGER_SECONDS)
        processes.end(self._terminate_grace(all_exited))

    def _terminate_grace(self, all_exited: bool) -> float:
        had_their_grace = not all_exited and self._stop_requested_at < math.inf
        return 0 if had_their_grace else TERMINATE_GRACE_SECONDS

    def _report(self, outcome: Outcome) -> int:
        cause = first_cause(outcome)
        failure_report.show_held_errors(self._errors, outcome, cause)
        if self._stop_signal == signal.SIGPIPE:
            return 128 + signal.SIGPIPE  # Silently, like any other writer to `head`.
        if not self._stop_signal:
            for line in failure_report.summarize(outcome, cause, self._style) if cause else ():
                self._say(line)
            return cause.exit_code if cause else 0

        self._say(f"{self._style.program}: stopped by {signals.signal_name(self._stop_signal)}")
        if killed := self._errors.keys() - self._exits.keys():
            self._say(f"{self._style.program}: had to kill {failure_report.name_ranks(killed)}")
            return 128 + self._stop_signal
        return cause.exit_code if cause else 0

    def _say(self, line: str) -> None:
        self.last_words.append(line)
        self._console.say(line)
