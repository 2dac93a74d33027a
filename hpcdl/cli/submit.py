"""`hpcdl submit`: runs a command as a Slurm batch job."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from hpcdl.cli.job_options import submit_options
from hpcdl.cli.output import report
from hpcdl.cluster import time_limit
from hpcdl.cluster.request import OPTIONS, JobRequest
from hpcdl.cluster.submit.job import Job, resolve
from hpcdl.cluster.submit.script import batch_script
from hpcdl.common.wording import counted


class _Submit(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            name = error.option_name if error.option_name.startswith("--") else "--LONG-NAME"
            advice = f"If it is an option of sbatch, write --sbatch={name}[=VALUE]"
            raise click.UsageError(f"{error.format_message()}\n{advice}", ctx) from None


@click.command("submit", cls=_Submit, context_settings={"allow_interspersed_args": False})
@submit_options
@click.option("--parsable", is_flag=True, help="Print the job id alone.")
@click.option("--dry-run", is_flag=True, help="Print the batch script; submit nothing.")
@click.option("--test-only", is_flag=True, help="Ask Slurm when it would start; submit nothing.")
@click.option("--wait", is_flag=True, help="Stream the log and exit with the job's exit code.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def command(parsable: bool, dry_run: bool, test_only: bool, wait: bool, **fields: Any) -> None:
    """Run COMMAND on every rank of a Slurm batch job.

    \b
        hpcdl submit -N 2 --gpus-per-node 4 -t 2:00:00 -- python train.py

    --module, --env and --sbatch can be repeated.
    """
    if dry_run + test_only + wait > 1:
        raise click.UsageError("give only one of --dry-run, --test-only and --wait")
    for name, option in OPTIONS.items():
        source = click.get_current_context().get_parameter_source(name)
        if option.needs and source is ParameterSource.COMMANDLINE and not fields[option.needs]:
            raise click.UsageError(f"--{option.name} needs --{OPTIONS[option.needs].name}")
    request = JobRequest(directory=Path.cwd(), **fields)
    job = resolve(request, os.environ)
    announce(job)
    if dry_run:
        click.echo(batch_script(job), nl=False)
    else:
        _give_to_slurm(job, test_only, parsable, wait)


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
    if job.request.time:
        parts.append(f"time limit {time_limit.in_words(job.request.time)}")
    report(", ".join(parts))
    report(_backend_of(job))
    for warning in job.warnings:
        report(f"warning: {warning}")


def _backend_of(job: Job) -> str:
    """Only the job can tell what a script uses, so this says what would make it use the MPI."""
    is_forced = job.request.backend == "hpcdl"
    backend = "backend: hpcdl" if is_forced else "backend: the script's own"
    if not job.mpi:
        return backend
    mpi = f"{job.mpi.title} in {job.mpi.home}"
    if reason := job.why_no_mpi:
        return f"{backend}; {mpi} carries none of hpcdl's data {reason}"
    if is_forced:
        return f"{backend}, over {mpi}"
    return f"{backend}; {mpi} carries its data only if that is hpcdl, or with --backend hpcdl"
