"""`hpcdl info`"""

from __future__ import annotations

import json

import click

from hpcdl.runtime.api.info import collect


@click.command("info")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(as_json: bool) -> None:
    """Show this install, the MPI that it would load, and the settings."""
    sections = collect()
    if as_json:
        click.echo(json.dumps(sections, indent=2))
        return
    width = max(len(key) for entries in sections.values() for key in entries)
    for title, entries in sections.items():
        click.secho(title, bold=True)
        for key, value in entries.items():
            click.echo(f"  {key:{width}}  {'-' if value in (None, '') else value}")
