"""`hpcdl submit`: runs a command as a Slurm batch job."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import click

from hpcdl.cluster import time_limit
from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.job import Job, resolve
from hpcdl.cluster.job_log import log_path
from hpcdl.cluster.launchers import LAUNCHERS
from hpcdl.cluster.request import JobRequest, parse_variables
from hpcdl.cluster.script import batch_script
from hpcdl.cluster.submission import Submission, estimate, submit
from hpcdl.cluster.waiting import wait_for
from hpcdl.cluster.wording import counted

_COUNT: dict[str, Any] = {"type": click.IntRange(min=1), "metavar": "N"}


@click.command("submit", context_settings={"allow_interspersed_args": False})
@click.option("-N", "--nodes", default=1, help="Number of nodes (default 1).", **_COUNT)
@click.option("--ntasks-per-node", help="Ranks per node (default: one per GPU, or 1).", **_COUNT)
@click.option("--gpus-per-node", metavar="[TYPE:]N", help="GPUs per node.")
@click.option("-c", "--cpus-per-task", help="CPUs per rank.", **_COUNT)
@click.option("-t", "--time", metavar="TIME", help="Time limit: 30 (minutes), 2:00:00 or 1-12.")
@click.option("-p", "--partition", metavar="NAME", help="Partition.")
@click.option("-A", "--account", metavar="NAME", help="Account to charge.")
@click.option("-J", "--job-name", metavar="NAME", help="Job name (default: the script's).")
@click.option("-o", "--output", metavar="FILE", help="Log file (default slurm-%j.out).")
@click.option("--mem", metavar="SIZE", help="Memory per node, such as 64G.")
@click.option("--qos", metavar="NAME", help="Quality of service.")
@click.option("-C", "--constraint", metavar="FEATURES", help="Features that the nodes must have.")
@click.option(
    "--launcher",
    type=click.Choice(list(LAUNCHERS)),
    help="What starts the ranks (default: follows from the MPI).",
)
@click.option(
    "--mpi-home",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Install prefix of the MPI (default: the MPI of this shell).",
)
@click.option("--module", "modules", multiple=True, metavar="NAME", help="Load it in the job.")
@click.option("--env", multiple=True, metavar="NAME=VALUE", help="Set it for every rank.")
@click.option("--sbatch", multiple=True, metavar="OPTION", help="Any other long sbatch option.")
@click.option("--parsable", is_flag=True, help="Print the job id alone.")
@click.option("--dry-run", is_flag=True, help="Print the batch script; submit nothing.")
@click.option("--test-only", is_flag=True, help="Ask Slurm when it would start; submit nothing.")
@click.option("--wait", is_flag=True, help="Stream the log and exit with the job's exit code.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def command(
    env: tuple[str, ...], parsable: bool, dry_run: bool, test_only: bool, wait: bool, **fields: Any
) -> None:
    """Run COMMAND on every rank of a Slurm batch job.

    \b
        hpcdl submit -N 2 --gpus-per-node 4 -t 2:00:00 -- python train.py

    --module, --env and --sbatch can be repeated.
    """
    if dry_run + test_only + wait > 1:
        raise click.UsageError("give only one of --dry-run, --test-only and --wait")
    try:
        request = JobRequest(directory=Path.cwd(), variables=parse_variables(env), **fields)
        job = resolve(request, os.environ)
        if wait and "array" in job.directives:
            raise ClusterError("--wait follows one job, so it cannot follow an array")
        _report(_summary(job))
        for warning in job.warnings:
            _report(f"warning: {warning}")
        if dry_run:
            click.echo(batch_script(job), nl=False)
        elif test_only:
            click.echo(estimate(job))
        else:
            submission = submit(job)
            _announce(submission, parsable)
            if wait:
                sys.exit(_wait(submission))
    except BrokenPipeError:
        raise  # click ends quietly, as `| head` expects
    except (ClusterError, OSError) as error:
        raise click.ClickException(str(error)) from error


def _summary(job: Job) -> str:
    parts = [counted(job.request.nodes, "node")]
    if ranks := job.directives.get("ntasks-per-node"):
        parts.append(f"{counted(int(ranks), 'rank')} per node")
    parts.append(f"started by {job.launcher.name}")
    if job.mpi:
        parts.append(f"{job.mpi.stack.title} in {job.mpi.home}")
    if job.request.time:
        parts.append(f"time limit {time_limit.in_words(job.request.time)}")
    return ", ".join(parts)


def _announce(submission: Submission, parsable: bool) -> None:
    if submission.remarks:
        click.echo(submission.remarks, err=True)
    click.echo(submission.id if parsable else f"Submitted batch job {submission.id.number}")
    _report(f"log: {log_path(submission.job, submission.id.number)}")


def _wait(submission: Submission) -> int:
    try:
        return wait_for(submission, sys.stdout.buffer, _report)
    except KeyboardInterrupt:
        _report(f"stopped waiting, but the job goes on; to end it: scancel {submission.id.number}")
        return 130


def _report(message: str) -> None:
    click.echo(f"hpcdl: {message}", err=True)
