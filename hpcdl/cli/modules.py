"""`hpcdl modules`: offers this installation as an environment module."""

from __future__ import annotations

import os
from pathlib import Path

import click

from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.installation import closed_to_others, current_installation
from hpcdl.cluster.modulefiles import SHORT_NAME, install_module
from hpcdl.cluster.quoting import shell_word


@click.group("modules")
def command() -> None:
    """Offer this installation as an Lmod module."""


@command.command()
@click.argument("tree", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def install(tree: Path) -> None:
    """Write the hpcdl-pytorch module into the module tree DIR.

    Loading it gives the python, torch and hpcdl of the environment that runs this command.
    """
    tree = Path(os.path.abspath(tree))
    try:
        installation = current_installation()
        module = install_module(installation, tree)
        closed = closed_to_others([module.path, *installation.needed_paths])
    except (ClusterError, OSError) as error:
        raise click.ClickException(str(error)) from error

    click.echo(f"{'Replaced' if module.replaced_another else 'Wrote'} {module.path}")
    if not module.owns_short_name:
        click.echo(f"{SHORT_NAME} still means the variant that was there before.")
    name = SHORT_NAME if module.owns_short_name else module.full_name
    click.echo(f"To use it:\n  module use {shell_word(tree)}\n  module load {name}")
    for path in closed:
        click.echo(f"hpcdl: warning: {path} is closed to other users, who need it", err=True)
