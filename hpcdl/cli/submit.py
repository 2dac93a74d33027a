"""`hpcdl submit`: runs a command as a Slurm batch job."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from hpcdl.cli.job_options import launch_options, refusals, report
from hpcdl.cluster import time_limit
from hpcdl.cluster.request import (
    MAX_RESTARTS,
    WARN_BEFORE_SECONDS,
    JobRequest,
    parse_variables,
)
from hpcdl.cluster.submit.job import Job, resolve
from hpcdl.cluster.submit.script import batch_script
from hpcdl.common.wording import counted

_COUNT: dict[str, Any] = {"type": click.IntRange(min=1), "metavar": "N"}


class _Submit(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            name = error.option_name if error.option_name.startswith("--") else "--LONG-NAME"
            advice = f"If it is an option of sbatch, write --sbatch={name}[=VALUE]"
            raise click.UsageError(f"{error.format_message()}\n{advice}", ctx) from None


@click.command("submit", cls=_Submit, context_settings={"allow_interspersed_args": False})
@click.option("-N", "--nodes", help="Number of nodes (default 1).", **_COUNT)
@click.option("--ntasks-per-node", help="Ranks per node (default: one per GPU, or 1).", **_COUNT)
@click.option("--gpus-per-node", metavar="[TYPE:]N", help="GPUs per node.")
@click.option("-c", "--cpus-per-task", help="CPUs per rank.", **_COUNT)
@click.option("-t", "--time", metavar="TIME", help="Time limit: 30 (minutes), 2:00:00 or 1-12.")
@click.option("-p", "--partition", metavar="NAME", help="Partition.")
@click.option("-A", "--account", metavar="NAME", help="Account to charge.")
@click.option("-J", "--job-name", metavar="NAME", help="Job name (default: the script's).")
@click.option("-o", "--output", metavar="FILE", help="Log file (default slurm-%j.out).")
@click.option("--mem", metavar="SIZE", help="Memory per node, such as 64G.")
@click.option("-q", "--qos", metavar="NAME", help="Quality of service.")
@click.option("-C", "--constraint", metavar="FEATURES", help="Features that the nodes must have.")
@click.option("-a", "--array", metavar="INDICES", help="Run an array of jobs, such as 0-7.")
@click.option("-d", "--dependency", metavar="LIST", help="Start later, as in afterok:123.")
@click.option("--sbatch", multiple=True, metavar="OPTION", help="Any other long sbatch option.")
@launch_options
@click.option("--elastic", is_flag=True, help="Carry on when a node or a rank is lost.")
@click.option("--min-nodes", default=1, help="With --elastic: the fewest (default 1).", **_COUNT)
@click.option("--requeue", is_flag=True, help="Start again after hpcdl.preempted() was true.")
@click.option(
    "--warn-before",
    type=click.IntRange(1, 65535),
    default=WARN_BEFORE_SECONDS,
    metavar="SECONDS",
    help=f"With --requeue: time to save before the limit (default {WARN_BEFORE_SECONDS}).",
)
@click.option(
    "--max-restarts",
    type=click.IntRange(min=0),
    default=MAX_RESTARTS,
    metavar="N",
    help=f"With --requeue: give up after so many (default {MAX_RESTARTS}).",
)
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
    if (_was_given("warn_before") or _was_given("max_restarts")) and not fields["requeue"]:
        raise click.UsageError("--warn-before and --max-restarts need --requeue")
    if _was_given("min_nodes") and not fields["elastic"]:
        raise click.UsageError("--min-nodes needs --elastic")
    with refusals():
        request = JobRequest(directory=Path.cwd(), variables=parse_variables(env), **fields)
        job = resolve(request, os.environ)
        announce(job)
        if dry_run:
            click.echo(batch_script(job), nl=False)
        else:
            _give_to_slurm(job, test_only, parsable, wait)


def _was_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE


def _give_to_slurm(job: Job, test_only: bool, parsable: bool, wait: bool) -> None:
    # Imported here, so that a dry run answers sooner.
    from hpcdl.cli.logs import follow
    from hpcdl.cluster.slurm.job_log import log_path
    from hpcdl.cluster.slurm.job_lookup import submitted_job
    from hpcdl.cluster.submit.submission import estimate, submit

    if test_only:
        click.echo(estimate(job))
        return
    submission = submit(job)
    number = submission.id.number
    if submission.remarks:
        click.echo(submission.remarks, err=True)
    click.echo(submission.id if parsable else f"Submitted batch job {number}")
    if submission.id.cluster:
        report(f"cluster: {submission.id.cluster}")
    report(f"log: {log_path(job.request.directory, job.directives, number)}")
    if wait:
        sys.exit(follow(submission.id, lambda: submitted_job(submission.id, submission.record)))


def announce(job: Job) -> None:
    parts = [counted(job.request.nodes, "node") if job.request.nodes else "nodes counted by Slurm"]
    if job.shape.ranks:
        parts.append(f"{counted(job.shape.ranks, 'rank')} per node")
    parts.append(f"started by {job.launcher.name}")
    if job.request.elastic:
        parts.append(f"elastic down to {counted(job.request.min_nodes, 'node')}")
    if job.mpi:
        parts.append(f"{job.mpi.title} in {job.mpi.home}")
    if job.request.time:
        parts.append(f"time limit {time_limit.in_words(job.request.time)}")
    report(", ".join(parts))
    for warning in job.warnings:
        report(f"warning: {warning}")
