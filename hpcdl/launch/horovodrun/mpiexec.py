"""Starts a job through an MPI's own launcher: Open MPI's, or Hydra (MPICH, MVAPICH, Intel)."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hpcdl.launch import signals
from hpcdl.launch.local import Ending
from hpcdl.launch.style import OutputStyle
from hpcdl.runtime import settings

PLAN_VARIABLE = "HPCDL_HOROVODRUN_PLAN"
# These describe this machine or this shell. Ranks on this machine still inherit them.
_NOT_FORWARDED = ("CUDA_VISIBLE_DEVICES", "OLDPWD", "HOSTNAME")


@dataclass(frozen=True)
class Plan:
    hosts: list[str]
    on_this_machine: bool
    variables: Mapping[str, str]
    style: OutputStyle

    def environment(self) -> dict[str, str]:
        for_ranks = {"slots": Counter(self.hosts), "style": dataclasses.asdict(self.style)}
        # MVAPICH2's own binding confines a rank's threads to one core.
        defaults = {"PYTHONUNBUFFERED": "1", "MV2_ENABLE_AFFINITY": "0"}
        return {**defaults, **os.environ, **self.variables, PLAN_VARIABLE: json.dumps(for_ranks)}


def find() -> str | None:
    home = settings.MPI_HOME.get()
    folders = (
        [str(Path(home, "bin"))]
        if home
        else [*os.get_exec_path(), str(Path(sys.executable).parent)]
    )
    return shutil.which("mpiexec", path=os.pathsep.join(folders))


def command_line(
    program: str, plan: Plan, arguments: Sequence[str], command: Sequence[str]
) -> list[str]:
    hosts = ",".join(f"{host}:{count}" for host, count in Counter(plan.hosts).items())
    forwarded = [n for n in plan.environment() if n.isidentifier() and n not in _NOT_FORWARDED]
    if _is_open_mpi(program):
        options = [] if any("bind-to" in each for each in arguments) else ["--bind-to", "none"]
        if plan.on_this_machine:
            options += ["--oversubscribe"]
        else:
            options += ["-H", hosts, *(word for name in forwarded for word in ("-x", name))]
            if not any("map-by" in each for each in arguments):
                options += ["--map-by", "slot"]
    elif plan.on_this_machine:
        # Inside an allocation, Hydra would otherwise spread the ranks over its nodes.
        options = ["-hosts", "localhost"]
    else:
        options = ["-hosts", hosts, "-genvlist", ",".join(forwarded)]
    rank = [sys.executable, "-m", "hpcdl.launch.horovodrun.mpi_rank", *command]
    return [program, *options, *arguments, "-n", str(len(plan.hosts)), *rank]


def run(words: Sequence[str], plan: Plan) -> Ending:
    # In a session of its own it gets Ctrl-C once, through this process.
    with subprocess.Popen(words, env=plan.environment(), start_new_session=True) as process:

        def forward(number: int) -> None:
            if number != signal.SIGTSTP:
                process.send_signal(number)

        with signals.catching(forward):
            code = process.wait()
    code = code if code >= 0 else 128 - code
    return Ending(code, [f"{words[0]} exited with code {code}"] if code else [])


def _is_open_mpi(program: str) -> bool:
    version = subprocess.run([program, "--version"], capture_output=True, stdin=subprocess.DEVNULL)
    return bool(re.search(rb"Open MPI|OpenRTE|Spectrum MPI", version.stdout + version.stderr))
