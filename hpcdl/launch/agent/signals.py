"""Catches the launcher's signals and passes each to the right processes of the ranks."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from signal import SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2

import psutil

from hpcdl.launch.agent.processes import Children, send_signal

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


def forward(number: int, rank_pid: int, children: Children) -> list[psutil.Process]:
    """Signals a rank once, and returns the programs that were addressed in it.

    What a terminal sends goes to the rank's whole process group, as it would from a terminal.
    The rest spares the program's children: a checkpoint still needs its loader workers.
    """
    programs, wrappers = [], []
    pending = [each for each in children.get(os.getpid(), ()) if each.pid == rank_pid]
    while pending:
        process = pending.pop()
        if process.pid in children and _is_wrapper(process, number):
            wrappers.append(process)
            pending += children[process.pid]
        else:
            programs.append(process)
    addressed = wrappers + programs if number == SIGTERM else programs
    send_signal([-rank_pid] if number in _TERMINAL_SIGNALS else [p.pid for p in addressed], number)
    return programs


def suspend_this_process() -> None:
    """Returns after `fg`."""
    handler = signal.signal(SIGTSTP, signal.SIG_DFL)
    os.kill(os.getpid(), SIGTSTP)
    signal.signal(SIGTSTP, handler)


def _is_wrapper(process: psutil.Process, number: int) -> bool:
    """A shell without a trap would die of the signal and never pass it on."""
    try:
        # The process of a `#!` script bears the script's name, so ask for its executable.
        return os.path.basename(process.exe()) in _SHELLS and not _catches(process.pid, number)
    except (psutil.Error, OSError):
        return False


def _catches(pid: int, number: int) -> bool:
    """psutil does not have this mask."""
    mask = re.search(rb"\nSigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes())
    return mask is not None and bool(int(mask[1], 16) >> (number - 1) & 1)
