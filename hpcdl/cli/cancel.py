"""`hpcdl cancel`"""

from __future__ import annotations

from pathlib import Path

import click

from hpcdl.cli.job_options import refusals
from hpcdl.cluster import slurm
from hpcdl.cluster.job_status import JobStatus, record_of, status_of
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
                _cancel(job, statuses)
                click.echo(f"Cancelled job {job.number}")


def _cancel(job: slurm.JobId, statuses: list[JobStatus]) -> None:
    slurm.cancel(job)
    if record := record_of(job, statuses, Path.cwd()):
        running = (each.job for each in statuses if each.has_started and not each.is_final)
        for name in {job.number, *running}:
            record.task(name).mark_cancelled()
