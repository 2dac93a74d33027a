"""`hpcdl logs`"""

from __future__ import annotations

import sys
from pathlib import Path

import click

from hpcdl.cli.job_options import refusals, report
from hpcdl.cluster.job_status import status_of
from hpcdl.cluster.slurm import JobId
from hpcdl.cluster.waiting import JobLogs, describe, wait_for


@click.command("logs")
@click.option("-f", "--follow", "follows", is_flag=True, help="Go on until the job ends.")
@click.argument("job")
def command(job: str, follows: bool) -> None:
    """Print the log of JOB, such as 123 or 123_4.

    With -f, exit with the job's exit code.
    """
    with refusals():
        job_id = JobId.parse(job)
        if follows:
            sys.exit(follow(job_id))
        statuses = status_of(job_id, Path.cwd())
        if not JobLogs(job_id, sys.stdout.buffer).copy_news(statuses):
            expected = f" at {statuses[0].log}" if statuses[0].log else ""
            raise click.ClickException(f"job {job} is {describe(statuses)}: no log{expected}")


def follow(job: JobId) -> int:
    try:
        return wait_for(job, Path.cwd(), sys.stdout.buffer, report)
    except KeyboardInterrupt:
        report(f"stopped waiting, but the job goes on; to end it: hpcdl cancel {job.number}")
        return 130
