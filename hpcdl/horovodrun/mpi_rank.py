"""What mpiexec starts for each rank. It sets Horovod's variables and labels the output."""

from __future__ import annotations

import functools
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence

from hpcdl import _core
from hpcdl.common import settings
from hpcdl.horovodrun.mpiexec import PLAN_VARIABLE
from hpcdl.horovodrun.ranks import place_variables
from hpcdl.launch.agent import signals
from hpcdl.launch.command import LaunchError, explain_start_failure
from hpcdl.launch.environment import slurm_variables
from hpcdl.launch.hosts import place_ranks
from hpcdl.launch.output.console import STDERR, STDOUT, Console
from hpcdl.launch.output.pipes import PipeReader
from hpcdl.launch.output.printer import Printer
from hpcdl.launch.output.streams import Stream
from hpcdl.launch.output.style import OutputStyle


def _run(command: Sequence[str]) -> int:
    plan = json.loads(os.environ.pop(PLAN_VARIABLE))
    hosts, style = place_ranks(plan["slots"], None), OutputStyle(**plan["style"])
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"])
    hidden = plan["variables"] | plan["by_machine"].get(socket.gethostname(), {})
    environment = {**hidden, **os.environ, **place_variables(rank, hosts, controller="mpi")}
    on_host = hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank])
    environment |= slurm_variables(environment, rank, len(hosts), *on_host)
    if len(plan["slots"]) > 1:
        environment[settings.HOSTNAME.variables[0]] = hosts[rank]

    console = Console(on_closed_pipe=lambda: os.killpg(0, signal.SIGKILL))
    streams = {each: Stream(console, each, style, rank, len(hosts)) for each in (STDOUT, STDERR)}
    # mpiexec signals the whole process group, so this process only has to outlive the command.
    received: list[int] = []
    with signals.catching(received.append):
        try:
            process = subprocess.Popen(
                command,
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                close_fds=False,  # One of them leads to mpiexec.
            )
        except OSError as error:
            raise explain_start_failure(command, environment, error) from None
        assert process.stdout and process.stderr
        with Printer(console) as printer, PipeReader() as reader:
            for descriptor, pipe in ((STDOUT, process.stdout), (STDERR, process.stderr)):
                printer.add(rank, descriptor, streams[descriptor])
                show = functools.partial(printer.show, rank, descriptor, then=reader.make_room)
                reader.add(pipe, show)
            code = process.wait()
    code = code if code >= 0 else 128 - code
    if code and not set(received) & set(signals.STOP_SIGNALS):
        console.say(f"{style.program}: rank {rank} on {hosts[rank]} exited with code {code}")
        _core.abort_hydra_job(code)
    return code


if __name__ == "__main__":
    try:
        sys.exit(_run(sys.argv[1:]))
    except LaunchError as failure:
        print(f"horovodrun: error: {failure}", file=sys.stderr, flush=True)
        _core.abort_hydra_job(failure.exit_code)
        sys.exit(failure.exit_code)
