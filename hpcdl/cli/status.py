"""`hpcdl status`"""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

import click

from hpcdl.cli.job_options import json_option, refusals
from hpcdl.cluster.job_status import JobStatus, recent_statuses, status_of
from hpcdl.cluster.slurm import JobId
from hpcdl.cluster.waiting import describe

_HEADINGS = ["JOB", "NAME", "STATE", "EXIT", "TIME", "LIMIT", "NODES", "LOG"]


@click.command("status")
@json_option
@click.argument("job", required=False)
def command(job: str | None, as_json: bool) -> None:
    """Show JOB, such as 123 or 123_4, or your current and recent jobs."""
    with refusals():
        here = Path.cwd()
        statuses = recent_statuses(here) if job is None else status_of(JobId.parse(job), here)
    if as_json:
        click.echo(json.dumps([dataclasses.asdict(status) for status in statuses], indent=2))
        return
    rows = [_HEADINGS, *map(_row, statuses)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths))
        click.echo(click.format_filename(line.rstrip()))


def _row(status: JobStatus) -> list[str]:
    code = "" if status.exit_code is None else str(status.exit_code)
    cells = [status.job, status.name, describe([status]), code, status.elapsed, status.time_limit]
    return [cell or "-" for cell in (*cells, status.nodes, status.log)]
