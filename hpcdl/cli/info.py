"""`hpcdl info`"""

from __future__ import annotations

import click

from hpcdl.cli.output import json_option, print_json
from hpcdl.runtime.api.info import collect


@click.command("info")
@json_option
def command(as_json: bool) -> None:
    """Show this install, the MPI that it would load, and the settings."""
    sections = collect()
    if as_json:
        print_json(sections)
        return
    width = max(len(key) for entries in sections.values() for key in entries)
    for title, entries in sections.items():
        click.secho(title, bold=True)
        for key, value in entries.items():
            click.echo(f"  {key:{width}}  {'-' if value in (None, '') else value}")
