"""`hpcdl bench`"""

from __future__ import annotations

import json
import shutil
import signal
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

import click
from rich.console import Console

from hpcdl.bench.job import BenchError
from hpcdl.bench.suite import (
    GPU_PEERS,
    PEERS,
    QUICK_SIZES,
    SIZES,
    Request,
    default_framework,
    run_suite,
)
from hpcdl.bench.tables import render
from hpcdl.bench.units import parse_size
from hpcdl.bench.worker.plan import MODELS, RESNET

Item = TypeVar("Item")


@click.command("bench")
@click.option(
    "-np",
    "ranks",
    type=click.IntRange(min=2),
    default=2,
    show_default=True,
    metavar="N",
    help="Number of ranks.",
)
@click.option(
    "--framework",
    type=click.Choice(list(PEERS)),
    default=default_framework,
    help="[default: the loaded module's, else the first that is installed]",
)
@click.option(
    "--sizes", metavar="LIST", help=f"Allreduce sizes, or none. For pytorch.  [default: {SIZES}]"
)
@click.option(
    "--steps",
    metavar="LIST",
    help=f"Training steps, or none. {RESNET} is for pytorch.  "
    f"[default: {','.join(MODELS)}; on cuda also {RESNET}]",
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
    + "]",
)
@click.option("--quick", is_flag=True, help=f"Few, short trials; sizes default to {QUICK_SIZES}.")
@click.option(
    "--mpi-home",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="The MPI for mpi4py.  [default: that of the mpiexec on PATH]",
)
@click.option(
    "--horovod-python",
    metavar="PATH",
    help="A Python that has Horovod. An mpiexec beside it is preferred.  [default: this one]",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    ranks: int,
    framework: str,
    sizes: str | None,
    steps: str | None,
    device: str,
    peers: str | None,
    quick: bool,
    mpi_home: Path | None,
    horovod_python: str | None,
    as_json: bool,
) -> None:
    """Time allreduce and training steps on this host, beside other libraries.

    With PyTorch these are Horovod, Gloo and mpi4py. With TensorFlow, steps are timed beside
    MultiWorkerMirroredStrategy. Every result is checked. A whole run takes about two minutes.
    """
    if framework == "tensorflow":
        if sizes not in (None, "none") or mpi_home or horovod_python:
            raise click.UsageError(
                "--sizes, --mpi-home and --horovod-python need --framework pytorch"
            )
        sizes = "none"
    elif sizes is None:
        sizes = QUICK_SIZES if quick else SIZES
    if device == "cuda" and (framework != "pytorch" or mpi_home or horovod_python):
        raise click.UsageError("--device cuda is for pytorch, and its only peer is torch's NCCL")
    known_peers = GPU_PEERS if device == "cuda" else PEERS[framework]
    known_models = [*MODELS, RESNET] if framework == "pytorch" else list(MODELS)
    if peers is None:
        peers = ",".join(known_peers)
    if steps is None:
        steps = ",".join(known_models if device == "cuda" else MODELS)
    request = Request(
        ranks=ranks,
        sizes_bytes=sorted(_parse_list("--sizes", sizes, parse_size)),
        models=_parse_list("--steps", steps, _one_of(known_models)),
        peers=_parse_list("--peers", peers, _one_of(known_peers)),
        quick=quick,
        mpi_home=mpi_home.absolute() if mpi_home else None,
        horovod_python=_program("--horovod-python", horovod_python) if horovod_python else None,
        framework=framework,
        device=device,
    )
    if mpi_home:
        _program("--mpi-home", str(mpi_home / "bin" / "mpiexec"))
    cases = len(request.sizes_bytes) + len(request.models)
    if not cases:
        raise click.UsageError("nothing to measure: --sizes and --steps are both none")

    # Unwinding stops the ranks and removes their folder.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    # Drawn rarely, because the ranks may need every core.
    with Console(stderr=True).status("Starting", refresh_per_second=1) as status:
        try:
            results = run_suite(
                request, lambda names, done: status.update(f"Timing {names}: {done} of {cases}")
            )
        except BenchError as error:
            raise click.ClickException(f"{error}\n{error.log}".strip()) from error

    if as_json:
        click.echo(json.dumps(results, indent=2))
        return
    console = Console(markup=False, highlight=False, emoji=False)
    for part in render(results):
        console.print(part, soft_wrap=isinstance(part, str))


def _parse_list(option: str, text: str, parse: Callable[[str], Item]) -> list[Item]:
    if text == "none":
        return []
    try:
        return list(dict.fromkeys(parse(word.strip()) for word in text.split(",")))
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint=option) from error


def _one_of(choices: Collection[str]) -> Callable[[str], str]:
    def check(word: str) -> str:
        if word not in choices:
            raise ValueError(f"{word!r} is not one of {', '.join(choices)}")
        return word

    return check


def _program(option: str, name: str) -> Path:
    found = shutil.which(name)
    if not found:
        raise click.BadParameter(f"there is no program {name}", param_hint=option)
    return Path(found).absolute()  # Not resolved: a virtual environment's Python is a link.
