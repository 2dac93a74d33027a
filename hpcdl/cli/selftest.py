"""`hpcdl selftest`"""

from __future__ import annotations

import os
import signal
import sys

import click

from hpcdl import _core
from hpcdl.cli.output import json_option, print_json, report
from hpcdl.doctor.preflight.run import own_rank
from hpcdl.selftest.jobs import Runner
from hpcdl.selftest.report import JSON_FORMAT, lines_of, verdict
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
    type=click.IntRange(min=6, max=86400),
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
    if (rank := own_rank()) not in (None, "0"):
        if "HPCDL_JOB_RANK" not in os.environ:  # under hpcdl submit it goes without saying
            report(
                f"a launcher's variables say that this is rank {rank}; only rank 0 runs the test"
            )
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results, wanted = [], [name for name in STAGES if name in (stages or STAGES)]
    try:
        for result in Runner(device, timeout).results(wanted):
            results.append(result)
            click.echo("\n".join(lines_of(result)), err=as_json)
        has_passed, summary = verdict(results)
    except KeyboardInterrupt:
        has_passed, summary = False, "FAILED: it was stopped before its end."
    click.echo(summary, err=as_json)
    if as_json:
        print_json({"format": JSON_FORMAT, "device": device, "passed": has_passed, "jobs": results})
    sys.exit(0 if has_passed else 1)
