"""Runs a job on this host."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from hpcdl.launch.environment import host_environment, loopback_master, rank_variables
from hpcdl.launch.rank import RankSpec
from hpcdl.launch.supervisor import Supervisor
from hpcdl.runtime.job_folder import JobFolder


def run_local(command: Sequence[str], ranks: int, env: Mapping[str, str] | None = None) -> int:
    """Runs `ranks` copies of `command` and returns the job's exit code.

    `env` adds to this process's environment. Output goes to descriptors 1 and 2. Signals are
    forwarded if this is the main thread. Raises `LaunchError` if the command cannot be started.
    """
    if isinstance(command, str) or not command:
        raise ValueError(f"the command must be a list of one or more words, not {command!r}")
    if ranks < 1:
        raise ValueError(f"a job needs at least one rank, not {ranks}")

    with tempfile.TemporaryDirectory(prefix="hpcdl-job-") as path:
        folder = JobFolder(Path(path).absolute())
        folder.create_secret()
        shared = host_environment({**os.environ, **(env or {})}, folder, ranks) | loopback_master()
        specs = [
            RankSpec(rank, command, shared | rank_variables(rank, ranks, rank, ranks))
            for rank in range(ranks)
        ]
        return Supervisor(folder).run(specs)
