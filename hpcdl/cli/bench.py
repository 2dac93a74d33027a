"""`hpcdl bench`"""

from __future__ import annotations

import json
import os
import re
import shutil
import signal
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

import click
from rich.console import Console

from hpcdl.bench.job import BenchError
from hpcdl.bench.plot import draw
from hpcdl.bench.request import (
    DEFAULT_PARTS,
    EXTRA_PARTS,
    GPU_PEERS,
    PART_SIZES,
    PEERS,
    QUICK_SIZES,
    SIZES,
    TUNING_SIZES,
    Request,
    default_framework,
)
from hpcdl.bench.results import Results
from hpcdl.bench.suite import run_suite
from hpcdl.bench.tables import render
from hpcdl.bench.tuning import profile_lines, tune
from hpcdl.bench.units import parse_size
from hpcdl.bench.worker.plan import GPT, MODELS, RESNET

Item = TypeVar("Item")

PARTS = (*DEFAULT_PARTS, *EXTRA_PARTS)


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
    help=f"Training steps, all or none. {RESNET} and {GPT} are for pytorch.  "
    f"[default: {','.join(MODELS)}; on cuda also {RESNET}; with --parts all, all]",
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
    + "; ".join(f"{','.join(peers)} for {name}" for name, peers in PEERS.items())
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
    help="Find the chunk and fusion sizes, and print a site profile.",
)
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    metavar="FILE.svg",
    help="Also draw the allreduce times and the steps' overheads.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    ranks: int | None,
    hosts: str | None,
    framework: str,
    parts: str | None,
    sizes: str | None,
    steps: str | None,
    device: str,
    peers: str | None,
    quick: bool,
    trials: int | None,
    mpi_home: Path | None,
    horovod_python: str | None,
    tuning: bool,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Time allreduce and training steps, and more on request, beside other libraries.

    With PyTorch these are Horovod, Gloo and mpi4py. With TensorFlow, steps are timed beside
    MultiWorkerMirroredStrategy. Every result is checked. The default parts take about two minutes.
    """
    if framework == "tensorflow":
        if sizes not in (None, "none") or mpi_home or horovod_python:
            raise click.UsageError(
                "--sizes, --mpi-home and --horovod-python need --framework pytorch"
            )
        sizes = "none"
    chosen = _parse_choices("--parts", parts or ",".join(DEFAULT_PARTS), PARTS)
    is_special = tuning or hosts is not None or set(chosen) - set(DEFAULT_PARTS)
    if is_special and (framework, device) != ("pytorch", "cpu"):
        raise click.UsageError(
            "--tune, --hosts and parts other than allreduce and steps are for pytorch on the cpu"
        )
    if tuning and (parts or plot or peers):
        raise click.UsageError("--tune goes without --parts, --peers and --plot")
    if steps not in (None, "none") and "steps" not in chosen:
        raise click.UsageError("--steps needs steps among --parts")
    if sizes not in (None, "none") and not {"allreduce", "collectives", "reductions"} & set(chosen):
        raise click.UsageError("--sizes needs allreduce, collectives or reductions among --parts")
    host_names = [] if hosts is None else _parse_list("--hosts", hosts, _host_name)
    ranks = ranks or max(2, len(host_names))
    if host_names and ranks % len(host_names):
        raise click.UsageError(f"-np {ranks} does not divide evenly among {len(host_names)} hosts")
    if device == "cuda" and (framework != "pytorch" or mpi_home or horovod_python):
        raise click.UsageError("--device cuda is for pytorch, and its only peer is torch's NCCL")
    known_peers = GPU_PEERS if device == "cuda" else PEERS[framework]
    known_models = [*MODELS, RESNET, GPT] if framework == "pytorch" else list(MODELS)
    if peers is None:
        peers = "mpi4py" if host_names else ",".join(known_peers)
    if steps is None:
        usual = [*MODELS, RESNET] if device == "cuda" else MODELS
        steps = "all" if parts == "all" else ",".join(usual)
    sizes_bytes = _parse_sizes(sizes, TUNING_SIZES if tuning else QUICK_SIZES if quick else SIZES)
    models = _parse_choices("--steps", steps, known_models)
    request = Request(
        ranks=ranks,
        sizes_bytes=sizes_bytes if "allreduce" in chosen else [],
        models=models if "steps" in chosen else [],
        peers=_parse_choices("--peers", peers, known_peers),
        parts=chosen,
        part_sizes_bytes=_parse_sizes(sizes, PART_SIZES),
        trials=trials,
        hosts=host_names,
        quick=quick,
        mpi_home=mpi_home.absolute() if mpi_home else None,
        horovod_python=_program("--horovod-python", horovod_python) if horovod_python else None,
        framework=framework,
        device=device,
    )
    if mpi_home:
        _program("--mpi-home", str(mpi_home / "bin" / "mpiexec"))
    if not request.plan([], EXTRA_PARTS).cases:
        raise click.UsageError("nothing to measure: --parts, --sizes and --steps leave no case")
    if plot:
        _check_plot(plot, request)

    results = _measure(tune if tuning else run_suite, request)
    if as_json:
        click.echo(json.dumps(results, indent=2))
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


def _host_name(word: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", word):
        raise ValueError(f"{word!r} is not a host's name; write them like a,b, and give -np apart")
    return word


def _parse_list(option: str, text: str, parse: Callable[[str], Item]) -> list[Item]:
    if text == "none":
        return []
    try:
        return list(dict.fromkeys(parse(word.strip()) for word in text.split(",")))
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint=option) from error


def _parse_sizes(text: str | None, default: str) -> list[int]:
    return sorted(_parse_list("--sizes", default if text is None else text, parse_size))


def _parse_choices(option: str, text: str, choices: Collection[str]) -> list[str]:
    def check(word: str) -> str:
        if word not in choices:
            raise ValueError(f"{word!r} is not one of {', '.join(choices)}")
        return word

    return list(choices) if text == "all" else _parse_list(option, text, check)


def _program(option: str, name: str) -> Path:
    found = shutil.which(name)
    if not found:
        raise click.BadParameter(f"there is no program {name}", param_hint=option)
    return Path(found).absolute()  # Not resolved: a virtual environment's Python is a link.
