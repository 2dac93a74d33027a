"""Keeps a rank's `multiprocessing` workers, such as a DataLoader's, alive during a preemption.

Some Slurm set-ups send the SIGTERM that announces it to every process of a task. A rank that has
lost a worker raises or hangs before it can save. Its own SIGTERM must still end its workers.
"""

from __future__ import annotations

import functools
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess

_start = BaseProcess.start


def protect() -> None:
    """Applies to every process that is started from now on, by any start method."""
    BaseProcess.start = _start_protected  # type: ignore[method-assign]


def _start_protected(self: BaseProcess) -> None:
    attributes = vars(self)
    own_run = attributes.get("run")
    # As an attribute, it also reaches a worker that is spawned.
    attributes["run"] = functools.partial(_run_protected, self, own_run, os.getpid())
    # The worker inherits this, and so is safe while it starts.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        _start(self)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        del attributes["run"]
        attributes.update({"run": own_run} if own_run else {})


def _run_protected(process: BaseProcess, own_run: Callable[[], None] | None, parent: int) -> None:
    from hpcdl import _core

    protect()
    _core.ignore_outside_term(parent)
    # A DataLoader's worker starts by setting a handler that dies of any SIGTERM.
    if torch_signals := sys.modules.get("torch.utils.data._utils.signal_handling"):
        set_handlers = torch_signals._set_worker_signal_handlers

        def set_protected_handlers() -> None:
            set_handlers()
            _core.ignore_outside_term(parent)

        vars(torch_signals)["_set_worker_signal_handlers"] = set_protected_handlers
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    if own_run:
        own_run()
    else:
        type(process).run(process)
