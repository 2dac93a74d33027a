"""Runs a job on this host."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from hpcdl.common.errors import InitError
from hpcdl.launch.command import LaunchError
from hpcdl.launch.driver.job import Plan
from hpcdl.launch.driver.one_host import OneHostDriver
from hpcdl.system import launcher_chain


def refuse_separate_worlds(program: str) -> None:
    """Raises if another launcher has started several of this one."""
    try:
        launcher_chain.check_launcher(program, os.environ, os.getpid())
    except InitError as error:
        raise LaunchError(str(error), 2) from None


def run_local(command: Sequence[str], ranks: int, env: Mapping[str, str] | None = None) -> int:
    """Runs `ranks` copies of `command` and returns the job's exit code.

    `env` adds to this process's environment. Output goes to descriptors 1 and 2. Signals are
    forwarded if this is the main thread. Raises `LaunchError` if the command cannot be started.
    """
    if isinstance(command, str) or not command:
        raise ValueError(f"the command must be a list of one or more words, not {command!r}")
    if ranks < 1:
        raise ValueError(f"a job needs at least one rank, not {ranks}")

    return OneHostDriver(Plan(command, env or {})).run({"localhost": ranks}).exit_code
