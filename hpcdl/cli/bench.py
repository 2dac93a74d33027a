"""`hpcdl bench`"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from rich.console import Console

from hpcdl.bench.job import BenchError
from hpcdl.bench.output.plot import draw
from hpcdl.bench.output.tables import render
from hpcdl.bench.request import (
    DEFAULT_PARTS,
    DEFAULT_PEERS,
    DEFAULT_STEPS,
    PART_SIZES,
    PARTS,
    PEERS,
    QUICK_SIZES,
    SIZES,
    Request,
    default_framework,
)
from hpcdl.bench.results import Results
from hpcdl.bench.suite import run_suite
from hpcdl.bench.tuning import profile_lines, tune
from hpcdl.bench.worker.plan import GPT, MODELS, RESNET, TINY
from hpcdl.cli.bench_options import request_from
from hpcdl.cli.output import json_option, print_json


@click.command("bench")
@click.option(
    "-np",
    "ranks",
    type=click.IntRange(min=2),
    metavar="N",
    help="Number of ranks.  [default: 2, or one on each host]",
)
@click.option(
    "--hosts",
    metavar="LIST",
    help="Spread the ranks evenly over these, through mpiexec. They must share this folder.",
)
@click.option(
    "--link",
    metavar="RATE",
    help="The hosts' link rate, such as 200mbit. Adds each collective's share of that limit.",
)
@click.option(
    "--framework",
    type=click.Choice(list(PEERS)),
    default=default_framework,
    help="[default: the loaded module's, else the first that is installed]",
)
@click.option(
    "--parts",
    metavar="LIST",
    help=f"What to measure: all, or some of {', '.join(PARTS)}.  "
    f"[default: {','.join(DEFAULT_PARTS)}]",
)
@click.option(
    "--sizes",
    metavar="LIST",
    help=f"Tensor sizes, or none. For pytorch.  [default: {SIZES}; "
    f"for collectives and reductions {PART_SIZES}]",
)
@click.option(
    "--steps",
    metavar="LIST",
    help=f"Models for the parts steps and memory: all, none, or some of {', '.join(MODELS)} and, "
    f"for pytorch, {TINY}, {RESNET}, {GPT}.  "
    f"[default: {','.join(DEFAULT_STEPS)}; on cuda also {RESNET}; with --parts all, all]",
)
@click.option(
    "--device",
    type=click.Choice(["cpu", "cuda"]),
    default="cpu",
    show_default=True,
    help="cuda also means ROCm. For pytorch, beside its NCCL.",
)
@click.option(
    "--peers",
    metavar="LIST",
    help="Libraries to compare with, where present, or none.  [default: "
    + "; ".join(f"{','.join(peers)} for {name}" for name, peers in DEFAULT_PEERS.items())
    + "; mpi4py with --hosts]",
)
@click.option("--quick", is_flag=True, help=f"Few, short trials; sizes default to {QUICK_SIZES}.")
@click.option(
    "--trials",
    type=click.IntRange(min=3),
    metavar="N",
    help="Exactly so many trials of each case.  [default: 25, and fewer of slow cases]",
)
@click.option(
    "--mpi-home",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="The MPI for mpi4py and --hosts.  [default: that of the mpiexec on PATH]",
)
@click.option(
    "--horovod-python",
    metavar="PATH",
    help="A Python that has Horovod. An mpiexec beside it is preferred.  [default: this one]",
)
@click.option(
    "--tune",
    "tuning",
    is_flag=True,
    help="Find the chunk and bucket sizes and, with --hosts, where the MPI's own collectives are "
    "faster. Print them as a site profile.",
)
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    metavar="FILE.svg",
    help="Also draw the allreduce times and the steps' overheads.",
)
@json_option
def command(tuning: bool, plot: Path | None, as_json: bool, **options: Any) -> None:
    """Time allreduce and training steps, and more on request, beside other libraries.

    With PyTorch these are Horovod, Gloo and mpi4py. With TensorFlow, --peers multiworker adds
    MultiWorkerMirroredStrategy, whose server anyone who can reach this host may use while it runs.
    Every result is checked. The default parts take about two minutes.
    """
    if tuning and (options["parts"] is not None or options["peers"] is not None or plot):
        raise click.UsageError("--tune goes without --parts, --peers and --plot")
    request = request_from(tuning=tuning, **options)
    if plot:
        _check_plot(plot, request)

    results = _measure(tune if tuning else run_suite, request)
    if as_json:
        print_json(results)
    elif tuning:
        click.echo("\n".join(profile_lines(results)), nl=False)
    else:
        console = Console(markup=False, highlight=False, emoji=False)
        for part in render(results):
            console.print(part, soft_wrap=isinstance(part, str))
    if plot:
        try:
            plot.write_text(draw(results), encoding="utf-8")
        except OSError as error:
            raise click.FileError(str(plot), error.strerror) from error


def _measure(run: Callable[[Request, Callable[[str], None]], Results], request: Request) -> Results:
    # Unwinding stops the ranks and removes their folder.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    # Drawn rarely, because the ranks may need every core.
    with Console(stderr=True).status("Starting", refresh_per_second=1) as status:
        try:
            return run(request, status.update)
        except BenchError as error:
            raise click.ClickException(f"{error}\n{error.log}".strip()) from error


def _check_plot(path: Path, request: Request) -> None:
    """Before the minutes of measuring."""
    if request.framework != "pytorch" or not (request.sizes_bytes or request.models):
        raise click.UsageError("--plot draws pytorch's allreduce and steps, and needs one of them")
    if path.suffix.lower() != ".svg":
        raise click.BadParameter(f"{path} does not end in .svg", param_hint="--plot")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise click.BadParameter(f"{path.parent} is no folder to write in", param_hint="--plot")
