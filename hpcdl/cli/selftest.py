"""`hpcdl selftest`"""

from __future__ import annotations

import sys

import click

from hpcdl import _core
from hpcdl.cli.output import json_option, print_json
from hpcdl.doctor.preflight.run import own_rank
from hpcdl.selftest import report
from hpcdl.selftest.jobs import Runner
from hpcdl.selftest.stages import STAGES


@click.command("selftest")
@click.option(
    "--device",
    type=click.Choice(["cpu", "cuda", "rocm"]),
    default=_core.GPU or "cpu",
    help="Where the tensors are (default: what hpcdl was built for).",
)
@click.option(
    "--stage",
    "stages",
    type=click.Choice(STAGES),
    multiple=True,
    help="Run only this stage. May be repeated.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(min=6, max=86400),
    default=180,
    metavar="SECONDS",
    help="How long each job may take (default 180).",
)
@json_option
def command(device: str, stages: tuple[str, ...], timeout: float, as_json: bool) -> None:
    """Check this installation on this hardware: on this host, or on the whole allocation.

    It needs no network, and takes a few minutes. The exit code is 1 if anything fails, or if
    nothing could be checked.
    """
    if own_rank() not in (None, "0"):
        return  # a launcher has started it several times
    results = []
    for result in Runner(device, timeout).results([s for s in STAGES if s in (stages or STAGES)]):
        results.append(result)
        click.echo("\n".join(report.lines_of(result)), err=as_json)
    has_passed, summary = report.verdict(results)
    click.echo(summary, err=as_json)
    if as_json:
        fields = {"device": device, "passed": has_passed, "jobs": results}
        print_json({"format": report.JSON_FORMAT, **fields})
    sys.exit(0 if has_passed else 1)
