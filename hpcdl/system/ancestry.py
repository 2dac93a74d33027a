"""The processes that started this one. Its variables alone do not say which of them set which."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

_INTERACTIVE_STEP = str(0xFFFFFFFA)
# The title of slurmstepd, or the path at which it runs a batch script.
_RUNS_A_SHELL = re.compile(rb"^slurmstepd: \[\d+\.(batch|interactive)|/job\d+/slurm_script\0")


class _Status(NamedTuple):
    parent: int = 0
    group: int = 0
    session: int = 0
    terminal: int = 0


def ancestors(child: int = 0) -> Iterator[int]:
    """From the parent upwards, as far as they can be seen. By default, this process's."""
    process = _status(child).parent if child else os.getppid()
    while process > 1:
        yield process
        process = _status(process).parent


def programs() -> Iterator[tuple[int, Path]]:
    """What each ancestor runs. The chain ends at another user's daemon."""
    with contextlib.suppress(OSError):
        for process in ancestors():
            yield process, Path(os.readlink(f"/proc/{process}/exe"))


def first_environment(process: int) -> dict[str, str]:
    """What its program started with. Empty for a process of another user."""
    entries = os.fsdecode(_read(process, "environ")).split("\0")
    return dict(entry.partition("=")[::2] for entry in entries)


def slurm_task(environment: Mapping[str, str]) -> int:
    """The process that Slurm started, or 0."""
    number = environment.get("SLURM_TASK_PID", "")
    return int(number) if number.isdecimal() else 0


def is_srun_task(environment: Mapping[str, str]) -> bool:
    """False in the shells of salloc, sbatch and `srun --pty`, which may have a step's variables."""
    if environment.get("SLURM_STEP_ID") == _INTERACTIVE_STEP:
        return False
    if "SLURM_STEP_NUM_TASKS" not in environment or is_in_pty_shell(environment):
        return False
    task = slurm_task(environment)
    commands = (_read(process, "cmdline") for process in (task, _status(task).parent))
    return not any(map(_RUNS_A_SHELL.search, commands))


def is_in_pty_shell(environment: Mapping[str, str]) -> bool:
    """Whether this was typed into `srun --pty bash`, and so runs on one task only.

    Steps that are started there inherit SLURM_PTY_PORT, but get no terminal. The tasks of
    `srun --pty python` have it too, but only a shell puts its commands into groups of their own.
    """
    if "SLURM_PTY_PORT" not in environment or environment.get("SLURM_PROCID") != "0":
        return False
    if environment.get("SLURM_STEP_ID") == _INTERACTIVE_STEP:
        return False  # that one keeps the allocation's variables, as salloc's own shell does
    task, own = _status(slurm_task(environment)), _status(os.getpid())
    if not task.parent:  # hidden by a container
        return own.terminal != 0
    return task.terminal != 0 and task.group != own.group


def _status(process: int) -> _Status:
    return _Status(*map(int, _read(process, "stat").rpartition(b")")[2].split()[1:5]))


def _read(process: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{process}/{name}").read_bytes()
    except OSError:
        return b""
