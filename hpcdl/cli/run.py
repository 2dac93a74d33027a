"""`hpcdl run`"""

from __future__ import annotations

import sys

import click

from hpcdl.launch.command import LaunchError
from hpcdl.launch.local import run_local


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option(
    "-np",
    "ranks",
    type=click.IntRange(min=1),
    default=1,
    show_default=True,
    metavar="N",
    help="Number of ranks.",
)
@click.option(
    "--transport",
    type=click.Choice(["auto", "shm"]),
    help="How ranks exchange data; sets HPCDL_TRANSPORT.",
)
@click.argument("words", metavar="COMMAND...", nargs=-1, type=click.UNPROCESSED)
def command(ranks: int, transport: str | None, words: tuple[str, ...]) -> None:
    """Run N ranks of COMMAND on this host, without MPI or Slurm.

    Each line of output starts with its rank. When a rank fails, the job ends with that rank's
    error and exit code.

    \b
    Example:
      hpcdl run -np 4 python train.py --epochs 3
    """
    if not words:
        raise click.UsageError("no command to run. Example: hpcdl run -np 2 python train.py")
    try:
        sys.exit(run_local(words, ranks, env={"HPCDL_TRANSPORT": transport} if transport else {}))
    except LaunchError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(error.exit_code)
