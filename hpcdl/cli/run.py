"""`hpcdl run`"""

from __future__ import annotations

import os
import sys
from typing import Any

import click

from hpcdl.cli.job_options import launch_options, refusals
from hpcdl.launch.command import LaunchError
from hpcdl.launch.local import run_local


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option(
    "-np",
    "ranks",
    type=click.IntRange(min=1),
    metavar="N",
    help="Number of ranks (default: 1, or the size of the Slurm allocation).",
)
@click.option(
    "--transport",
    type=click.Choice(["auto", "shm"]),
    help="How ranks exchange data; sets HPCDL_TRANSPORT.",
)
@launch_options
@click.argument("words", metavar="COMMAND...", nargs=-1, type=click.UNPROCESSED)
def command(
    ranks: int | None, transport: str | None, words: tuple[str, ...], **launch: Any
) -> None:
    """Run N ranks of COMMAND on this host, or in the Slurm allocation of this shell.

    On this host it needs no MPI. Each line of output starts with its rank. When a rank fails, the
    job ends with that rank's error and exit code.

    Inside salloc it launches as hpcdl submit would, and takes the options from --site on.

    \b
    Example:
      hpcdl run -np 4 python train.py --epochs 3
    """
    if not words:
        raise click.UsageError("no command to run. Example: hpcdl run -np 2 python train.py")
    variables = {"HPCDL_TRANSPORT": transport} if transport else {}
    has_launch_options = any(launch.values())
    if _holds_allocation() and (has_launch_options or not (ranks and _is_its_only_node())):
        _run_in_allocation(words, ranks, variables, **launch)
    if has_launch_options:
        raise click.UsageError("only -np and --transport apply outside a Slurm allocation")
    try:
        sys.exit(run_local(words, ranks or 1, env=variables))
    except LaunchError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(error.exit_code)


def _holds_allocation() -> bool:
    """True in the shell of salloc, sbatch or `srun --pty`, but not in a task that they launched."""
    is_task = "SLURM_STEP_NUM_TASKS" in os.environ and "SLURM_PTY_PORT" not in os.environ
    is_rank = "HPCDL_JOB_RANK" in os.environ or "HPCDL_RANK" in os.environ
    in_job = "SLURM_JOB_ID" in os.environ and "SLURM_JOB_NODELIST" in os.environ
    return in_job and not (is_task or is_rank)


def _is_its_only_node() -> bool:
    return os.environ["SLURM_JOB_NODELIST"] == os.environ.get("SLURMD_NODENAME")


def _run_in_allocation(
    words: tuple[str, ...],
    ranks: int | None,
    variables: dict[str, str],
    env: tuple[str, ...],
    **launch: Any,
) -> None:
    # Imported here, so that a run on one host starts without them.
    from hpcdl.cli.submit import announce
    from hpcdl.cluster.allocation import request_in_allocation, run_in_allocation
    from hpcdl.cluster.job import resolve
    from hpcdl.cluster.request import parse_variables

    with refusals():
        variables |= parse_variables(env)
        request = request_in_allocation(
            ranks, os.environ, command=words, variables=variables, **launch
        )
        job = resolve(request, os.environ)
        announce(job)
        run_in_allocation(job, os.environ)
