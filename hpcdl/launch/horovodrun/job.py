"""A job as Horovod's users describe it, and the choice of how to start it."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hpcdl.launch.environment import HOSTS_VARIABLE
from hpcdl.launch.horovodrun import mpiexec
from hpcdl.launch.horovodrun.ranks import place_variables
from hpcdl.launch.hosts import is_this_machine, parse_host_list, place_ranks, read_hostfile
from hpcdl.launch.local import Ending, supervise_local
from hpcdl.launch.style import OutputStyle

PROGRAM = "horovodrun"
NO_ELASTIC_MODE = (
    "hpcdl does not support elastic training yet. Give a fixed number of ranks, and resume from "
    "checkpoints; on a cluster, start the job with `hpcdl submit`, srun or mpiexec"
)


def hosts_of_ranks(ranks: int | None, hosts: str | None, hostfile: str | None) -> list[str]:
    if hosts is not None and hostfile is not None:
        raise ValueError("give either hosts or a hostfile, not both")
    if ranks is not None and ranks < 1:
        raise ValueError(f"a job needs at least one rank, not {ranks}")
    if hosts is not None:
        return place_ranks(parse_host_list(hosts), ranks)
    if hostfile is not None:
        return place_ranks(read_hostfile(Path(hostfile)), ranks)
    if ranks is None:
        raise ValueError("say how many ranks to start: -np 4, or -H localhost:4")
    return ["localhost"] * ranks


def say(message: str) -> None:
    print(f"{PROGRAM}: {message}", file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Job:
    hosts: list[str]
    """Of each rank."""
    controller: str | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    mpi_arguments: Sequence[str] = ()
    output_folder: str | None = None
    timestamps: bool = False
    verbose: bool = False

    @property
    def other_machines(self) -> list[str]:
        return [host for host in dict.fromkeys(self.hosts) if not is_this_machine(host)]

    def run(self, command: Sequence[str]) -> Ending:
        label = ("{time}" if self.timestamps else "") + "[{rank}]<{stream}>:"
        style = OutputStyle(PROGRAM, label, self.output_folder)
        if program := self._choose_mpiexec():
            plan = mpiexec.Plan(self.hosts, not self.other_machines, self.variables, style)
            words = mpiexec.command_line(program, plan, self.mpi_arguments, command)
            if self.verbose:
                say(shlex.join(words))
            return mpiexec.run(words, plan)

        if self.mpi_arguments:
            say("the arguments for MPI are ignored, because no mpiexec starts this job; see --mpi")
        if self.verbose:
            say(f"starting {len(self.hosts)} ranks on this machine: {shlex.join(command)}")
        shared = {**self.variables, HOSTS_VARIABLE: ",".join(self.hosts)}
        places = [place_variables(rank, self.hosts, "gloo") for rank in range(len(self.hosts))]
        return supervise_local(command, [shared | place for place in places], style)

    def note_unused(self, *connection_options: object) -> None:
        """They mean nothing on one machine, but between machines the user counts on them."""
        if any(connection_options) and self.other_machines:
            say(
                "the ssh port, identity file and network interfaces are not passed to mpiexec; "
                "use ~/.ssh/config and --mpi-args"
            )

    def _choose_mpiexec(self) -> str | None:
        others = self.other_machines
        if self.controller != "mpi" and not others:
            return None
        program = None if self.controller == "gloo" else mpiexec.find()
        if program is None and others:
            lack = "Gloo was asked for" if self.controller == "gloo" else "there is no mpiexec"
            raise ValueError(
                f"{others[0]} is another machine. hpcdl reaches those only through MPI, and "
                f"{lack}. Load an MPI and use --mpi, or start the job with `hpcdl submit`, srun "
                "or mpiexec"
            )
        if program is None:
            say("found no mpiexec; starting without MPI, which one machine does not need")
        return program
