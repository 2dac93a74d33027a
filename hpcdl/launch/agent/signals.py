"""Catches the launcher's signals and passes each to the right processes of the ranks."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from signal import SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2

from hpcdl.launch.agent.processes import Process, live_processes, send_signal

STOP_SIGNALS = (SIGINT, SIGTERM, SIGHUP, SIGQUIT)
_CAUGHT_SIGNALS = (*STOP_SIGNALS, SIGUSR1, SIGUSR2, SIGTSTP)
_TERMINAL_SIGNALS = (SIGINT, SIGHUP, SIGQUIT)
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh", "csh", "tcsh")


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


@contextlib.contextmanager
def catching(on_signal: Callable[[int], None]) -> Iterator[None]:
    """Does nothing outside the main thread, where signals are the caller's business."""
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in _CAUGHT_SIGNALS:
                if number == SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                    continue  # nohup
                previous = signal.signal(number, lambda caught, _frame: on_signal(caught))
                restore.callback(signal.signal, number, previous or signal.SIG_DFL)
            # If inherited, this makes the kernel discard the ranks' exit codes.
            if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                restore.callback(signal.signal, signal.SIGCHLD, signal.SIG_IGN)
        yield


def forward(number: int, rank_pids: Collection[int]) -> list[int]:
    """Signals every rank once, and returns the ids of the programs that were addressed.

    What a terminal sends goes to the rank's whole process group, as it would from a terminal.
    The rest spares the program's children: a checkpoint still needs its loader workers.
    """
    everything = live_processes()
    programs: list[int] = []
    wrappers: list[int] = []
    pending = [process for process in everything if process.pid in rank_pids]
    while pending:
        process = pending.pop()
        children = [child for child in everything if child.parent == process.pid]
        if children and _is_wrapper(process, number):
            wrappers.append(process.pid)
            pending += children
        else:
            programs.append(process.pid)

    if number in _TERMINAL_SIGNALS:
        send_signal(_groups(rank_pids), number)
    elif number == SIGTERM:
        send_signal(wrappers + programs, number)
    else:
        send_signal(programs, number)
    return programs


def suspend(rank_pids: Collection[int]) -> None:
    """Ctrl-Z: stops the ranks and this process, and resumes them together."""
    send_signal(_groups(rank_pids), signal.SIGSTOP)
    handler = signal.signal(SIGTSTP, signal.SIG_DFL)
    os.kill(os.getpid(), SIGTSTP)
    signal.signal(SIGTSTP, handler)
    send_signal(_groups(rank_pids), signal.SIGCONT)


def _is_wrapper(process: Process, number: int) -> bool:
    """A shell without a trap would die of the signal and never pass it on."""
    if process.catches(number):
        return False
    try:  # The process of a `#!` script bears the script's name, so ask for its executable.
        return os.path.basename(os.readlink(f"/proc/{process.pid}/exe")) in _SHELLS
    except OSError:
        return False


def _groups(rank_pids: Collection[int]) -> list[int]:
    return [-pid for pid in rank_pids]
