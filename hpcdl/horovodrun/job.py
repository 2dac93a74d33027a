"""A job as Horovod's users describe it, and the choice of how to start it."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hpcdl.horovodrun import mpiexec
from hpcdl.horovodrun.ranks import place_variables
from hpcdl.launch.driver.job import Ending, Plan
from hpcdl.launch.driver.one_host import OneHostDriver
from hpcdl.launch.environment import HOSTS_VARIABLE
from hpcdl.launch.hosts import is_this_machine
from hpcdl.launch.local import refuse_separate_worlds
from hpcdl.launch.output.style import OutputStyle
from hpcdl.launch.request import Request
from hpcdl.system.mpi import Mpiexec

PROGRAM = "horovodrun"


def say(message: str) -> None:
    print(f"{PROGRAM}: {message}", file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Job:
    request: Request
    controller: str | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    mpi_arguments: Sequence[str] = ()
    output_folder: str | None = None
    timestamps: bool = False
    verbose: bool = False

    @property
    def may_use_other_machines(self) -> bool:
        request = self.request
        hosts = request.slots() if request.is_elastic else set(request.hosts_of_ranks())
        return not (hosts and all(map(is_this_machine, hosts)))

    def run(self, command: Sequence[str]) -> Ending:
        label = ("{time}" if self.timestamps else "") + "[{rank}]<{stream}>:"
        style = OutputStyle(PROGRAM, label, self.output_folder)
        refuse_separate_worlds(PROGRAM)
        if found := self._choose_mpiexec():
            return self._run_through(found, command, style)

        if self.mpi_arguments:
            say("the arguments for MPI are ignored, because no mpiexec starts this job; see --mpi")
        if self.request.is_elastic or self.may_use_other_machines:
            if self.verbose:
                say(f"starting an agent on each host, to run: {shlex.join(command)}")
            return self.request.run(Plan(command, self.variables, style, place_variables))
        hosts = self.request.hosts_of_ranks()
        if self.verbose:
            say(f"starting {len(hosts)} ranks on this machine: {shlex.join(command)}")
        shared = {**self.variables, HOSTS_VARIABLE: ",".join(hosts)}
        plan = Plan(command, shared, style, lambda rank, *_: place_variables(rank, hosts))
        return OneHostDriver(plan).run({"localhost": len(hosts)})

    def _run_through(self, found: Mpiexec, command: Sequence[str], style: OutputStyle) -> Ending:
        request, is_local = self.request, not self.may_use_other_machines
        # They mean nothing on one machine, but between machines the user counts on them.
        if not is_local and (
            request.ssh_port or request.ssh_identity_file or request.network_interfaces
        ):
            say(
                "the ssh port, identity file and network interfaces are not passed to mpiexec; "
                "use ~/.ssh/config and --mpi-args, or --gloo"
            )
        plan = mpiexec.Plan(
            request.hosts_of_ranks(), is_local, {**self.variables, **found.variables}, style
        )
        words = mpiexec.command_line(found, plan, self.mpi_arguments, command)
        if self.verbose:
            say(shlex.join(words))
        return mpiexec.run(words, plan)

    def _choose_mpiexec(self) -> Mpiexec | None:
        if self.request.is_elastic and self.controller == "mpi":
            raise ValueError("an elastic job cannot use MPI, which does not survive a lost rank")
        if self.request.is_elastic or self.controller == "gloo":
            return None
        if self.controller is None and not self.may_use_other_machines:
            return None
        found = mpiexec.find()
        if found is None and self.controller == "mpi":
            say("found no mpiexec; starting without MPI")
        return found
