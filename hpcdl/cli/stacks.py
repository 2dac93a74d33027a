"""`hpcdl stacks`"""

from __future__ import annotations

import click

from hpcdl.cluster.slurm.running_job import RunningJob
from hpcdl.watch import stacks, views


@click.command("stacks")
@click.argument("job")
def command(job: str) -> None:
    """Show where each rank of a running JOB is now. Equal stacks stand together."""
    running = RunningJob.find(job)
    if not (ranks := running.ask("stacks")):
        raise click.ClickException(running.no_rank_yet())
    blocks = ["\n".join(stacks.lines_of(group)) for group in stacks.grouped(ranks)]
    click.echo(click.format_filename("\n\n".join([*views.remarks(ranks), *blocks])))
