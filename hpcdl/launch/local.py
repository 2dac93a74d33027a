"""Runs a job on this host."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hpcdl.common.errors import InitError
from hpcdl.control.job_folder import JobFolder
from hpcdl.launch.agent.rank import RankSpec
from hpcdl.launch.command import LaunchError
from hpcdl.launch.driver.job import Supervisor
from hpcdl.launch.environment import (
    HOSTS_VARIABLE,
    host_environment,
    loopback_master,
    rank_variables,
)
from hpcdl.launch.output.style import OutputStyle
from hpcdl.runtime import discovery


@dataclass(frozen=True)
class Ending:
    exit_code: int
    last_words: Sequence[str] = ()


def refuse_separate_worlds(program: str) -> None:
    """Raises if another launcher has started several of this one."""
    try:
        discovery.check_launcher(program, os.environ, os.getpid())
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

    return supervise_local(command, [env or {}] * ranks, OutputStyle()).exit_code


def supervise_local(
    command: Sequence[str], variables: Sequence[Mapping[str, str]], style: OutputStyle
) -> Ending:
    """Runs one rank for each item of `variables`, which adds to that rank's environment."""
    size = len(variables)
    # An enclosing job's hosts are not this one's.
    inherited = {name: value for name, value in os.environ.items() if name != HOSTS_VARIABLE}
    with tempfile.TemporaryDirectory(prefix="hpcdl-job-") as path:
        folder = JobFolder(Path(path).absolute())
        folder.create_secret()
        master = loopback_master()
        specs = []
        for rank, own in enumerate(variables):
            environment = host_environment({**inherited, **own}, folder, size) | master
            specs.append(
                RankSpec(rank, command, environment | rank_variables(rank, size, rank, size))
            )
        supervisor = Supervisor(folder, style)
        return Ending(supervisor.run(specs), supervisor.last_words)
