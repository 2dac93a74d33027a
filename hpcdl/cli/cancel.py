"""`hpcdl cancel`"""

from __future__ import annotations

from pathlib import Path

import click

from hpcdl.cli.job_options import refusals
from hpcdl.cluster import slurm
from hpcdl.cluster.job_status import status_of
from hpcdl.cluster.waiting import describe


@click.command("cancel")
@click.argument("jobs", metavar="JOB...", nargs=-1, required=True)
def command(jobs: tuple[str, ...]) -> None:
    """End JOB, such as 123 or 123_4. It is not requeued."""
    with refusals():
        # All are looked up first, so that a mistyped id cancels nothing.
        found = {job: status_of(job, Path.cwd()) for job in map(slurm.JobId.parse, jobs)}
        for job, statuses in found.items():
            if all(status.is_final for status in statuses):
                click.echo(f"Job {job.number} had already ended as {describe(statuses)}")
            else:
                slurm.cancel(job)
                click.echo(f"Cancelled job {job.number}")
