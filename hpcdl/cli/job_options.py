"""What the commands that start or look at Slurm jobs have in common."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import click

from hpcdl.cluster.errors import ClusterError

Command = TypeVar("Command", bound=Callable[..., Any])

site_option = click.option(
    "--site", metavar="NAME|FILE", help="Site profile (default: $HPCDL_SITE, or default)."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_PATH = click.Path(path_type=Path)
_LAUNCH_OPTIONS = (
    site_option,
    click.option(
        "--launcher",
        metavar="NAME",
        help="mpirun_rsh, srun, mpiexec, mpirun, torchrun or the site's (default: by the MPI).",
    ),
    click.option(
        "--mpi-home", type=_PATH, metavar="DIR", help="The MPI's prefix (default: this shell's)."
    ),
    click.option(
        "--mpi-stack",
        metavar="NAME[/VERSION]",
        help="What that MPI is, such as mvapich2-gdr/2.3.7 (default: detected).",
    ),
    click.option("--gdrcopy-lib", type=_PATH, metavar="FILE", help="GDRCopy's libgdrapi.so."),
    click.option(
        "--framework",
        type=click.Choice(["pytorch", "tensorflow", "mxnet"]),
        help="Decides MVAPICH's variables (default pytorch).",
    ),
    click.option(
        "--accelerator",
        type=click.Choice(["cpu", "cuda", "rocm"]),
        help="Likewise (default: cuda with GPUs, else cpu).",
    ),
    click.option("--container", metavar="IMAGE", help="Run the ranks in this image."),
    click.option("--module", "modules", multiple=True, metavar="NAME", help="Load it in the job."),
    click.option("--env", multiple=True, metavar="NAME=VALUE", help="Set it for every rank."),
)


def launch_options(command: Command) -> Command:
    for option in reversed(_LAUNCH_OPTIONS):
        command = option(command)
    return command


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # click ends quietly, as `| head` expects
    except UnicodeEncodeError as error:
        text = error.object[error.start : error.end]
        advice = "set LC_ALL=C.UTF-8"
        raise click.ClickException(f"this shell's locale cannot hold {text!a}; {advice}") from None
    except (ClusterError, OSError) as error:
        raise click.ClickException(str(error)) from error


def report(message: str) -> None:
    click.echo(f"hpcdl: {message}", err=True)
