"""What a user asks of `hpcdl submit`. Each of its options is declared here, and only here.

A field of JobRequest gives the flag and its help, the check of its value and, where it says so, the
#SBATCH line and the site profile's key. The templates read it as `request.NAME`.
"""

# ruff: noqa: RUF009 (each call returns a dataclass field)
from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click

from hpcdl.cluster import time_limit
from hpcdl.cluster.errors import ClusterError

BACKENDS = ("script", "hpcdl")
FRAMEWORKS = ("pytorch", "tensorflow", "mxnet")
ACCELERATORS = ("cpu", "cuda", "rocm")
_COUNT = click.IntRange(min=1)
_PATH = click.Path(path_type=Path)
_INDICES = r"[0-9]+(-[0-9]+(:[0-9]+)?)?"


@dataclass(frozen=True)
class Option:
    usage: str
    """As --help shows it: `-N --nodes N`. A switch has no last word, and nor has a choice."""
    help: str
    type: Any = click.STRING
    """One of click's."""
    default: Any = None
    """False makes it a switch, and () lets it be repeated."""
    parse: Callable[[Any], Any] | None = None
    """Turns what click has read into the field's value."""
    check: Callable[[str], object] | None = None
    """Raises ClusterError for a directive's value, be it the flag's or the profile's."""
    needs: str = ""
    """The switch without which it means nothing."""
    is_directive: bool = False
    """sbatch has an option of this name, which gets the value."""
    in_profile: bool = False
    """A site profile has a key of the field's name, for the default."""
    in_run: bool = False
    """`hpcdl run` takes it too, inside an allocation."""

    @property
    def name(self) -> str:
        return self.usage.partition("--")[2].split()[0]


def _option(*arguments: Any, **keywords: Any) -> Any:
    option = Option(*arguments, **keywords)
    default = partial(option.parse, option.default) if option.parse else lambda: option.default
    return dataclasses.field(default_factory=default, metadata={"option": option})


_directive = partial(_option, is_directive=True)
_launch_option = partial(_option, in_run=True)


def _check_memory(size: str) -> None:
    if not re.fullmatch(r"[0-9]+(?:[KMGT]B?)?", size, re.IGNORECASE):
        raise ClusterError(f"--mem {size!r} is not a whole number with K, M, G or T, such as 64G")


def _check_array(indices: str) -> None:
    if not re.fullmatch(rf"{_INDICES}(,{_INDICES})*(%[0-9]+)?", indices):
        raise ClusterError(
            f"--array {indices!r} is not a list of indices, such as 0-7, 1,3 or 0-99%4"
        )


def _parse_variables(assignments: Iterable[str]) -> dict[str, str]:
    variables = {}
    for assignment in assignments:
        match = re.fullmatch(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", assignment, re.DOTALL)
        if not match:
            raise ClusterError(
                f"--env {assignment!r} is not NAME=VALUE with a name of letters, digits and "
                "underscores; exported variables reach the ranks without --env"
            )
        variables[match[1]] = match[2]
    return variables


@dataclass(frozen=True)
class JobRequest:
    command: tuple[str, ...]
    directory: Path
    run_number: int | None = None
    """Tells apart the runs within an allocation that exists already. None for a batch job."""

    nodes: int | None = _directive("-N --nodes N", "Number of nodes (default 1).", _COUNT)
    """Stays None in a resolved job only if Slurm has to count them."""
    ntasks_per_node: int | None = _directive(
        "--ntasks-per-node N", "Ranks per node (default: one per GPU, or 1).", _COUNT
    )
    gpus_per_node: str | None = _directive(
        "--gpus-per-node [TYPE:]N", "GPUs per node.", in_profile=True
    )
    cpus_per_task: int | None = _directive(
        "-c --cpus-per-task N", "CPUs per rank.", _COUNT, in_profile=True
    )
    time: str | None = _directive(
        "-t --time TIME",
        "Time limit: 30 (minutes), 2:00:00 or 1-12.",
        check=time_limit.minutes_in,
        in_profile=True,
    )
    partition: str | None = _directive("-p --partition NAME", "Partition.", in_profile=True)
    account: str | None = _directive("-A --account NAME", "Account to charge.", in_profile=True)
    job_name: str | None = _directive("-J --job-name NAME", "Job name (default: the script's).")
    output: str | None = _directive("-o --output FILE", "Log file (default slurm-%j.out).")
    mem: str | None = _directive(
        "--mem SIZE", "Memory per node, such as 64G.", check=_check_memory, in_profile=True
    )
    qos: str | None = _directive("-q --qos NAME", "Quality of service.", in_profile=True)
    constraint: str | None = _directive(
        "-C --constraint FEATURES", "Features that the nodes must have.", in_profile=True
    )
    array: str | None = _directive(
        "-a --array INDICES", "Run an array of jobs, such as 0-7.", check=_check_array
    )
    dependency: str | None = _directive("-d --dependency LIST", "Start later, as in afterok:123.")
    sbatch: tuple[str, ...] = _option(
        "--sbatch OPTION", "Any other long sbatch option.", default=()
    )

    site: str | None = _launch_option(
        "--site NAME|FILE", "Site profile (default: $HPCDL_SITE, or default)."
    )
    launcher: str | None = _launch_option(
        "--launcher NAME",
        "mpirun_rsh, srun, mpiexec, mpirun, torchrun or the site's (default: by the MPI).",
    )
    mpi_home: Path | None = _launch_option(
        "--mpi-home DIR", "The MPI's prefix (default: this shell's).", _PATH
    )
    mpi_stack: str | None = _launch_option(
        "--mpi-stack NAME[/VERSION]",
        "What that MPI is, such as mvapich2-gdr/2.3.7 (default: detected).",
    )
    gdrcopy_lib: Path | None = _launch_option(
        "--gdrcopy-lib FILE", "GDRCopy's libgdrapi.so.", _PATH
    )
    framework: str | None = _launch_option(
        "--framework", "Decides MVAPICH's variables (default pytorch).", click.Choice(FRAMEWORKS)
    )
    accelerator: str | None = _launch_option(
        "--accelerator", "Likewise (default: cuda with GPUs, else cpu).", click.Choice(ACCELERATORS)
    )
    container: str | None = _launch_option("--container IMAGE", "Run the ranks in this image.")
    modules: tuple[str, ...] = _launch_option("--module NAME", "Load it in the job.", default=())
    variables: Mapping[str, str] = _launch_option(
        "--env NAME=VALUE", "Set it for every rank.", default=(), parse=_parse_variables
    )

    backend: str | None = _option(
        "--backend",
        "hpcdl puts every torch.distributed group on hpcdl (default: $HPCDL_BACKEND, or script).",
        click.Choice(BACKENDS),
    )
    """`hpcdl run` takes it too, and also outside an allocation."""
    elastic: bool = _option("--elastic", "Carry on when a node or a rank is lost.", default=False)
    min_nodes: int = _option(
        "--min-nodes N",
        "With --elastic: the fewest (default 1).",
        _COUNT,
        default=1,
        needs="elastic",
    )
    requeue: bool = _option(
        "--requeue", "Start again after hpcdl.preempted() was true.", default=False
    )
    warn_before: int = _option(
        "--warn-before SECONDS",
        "With --requeue: time to save before the limit (default 180).",
        click.IntRange(1, 65535),
        default=180,
        needs="requeue",
    )
    max_restarts: int = _option(
        "--max-restarts N",
        "With --requeue: give up after so many (default 20).",
        click.IntRange(min=0),
        default=20,
        needs="requeue",
    )

    @property
    def is_batch(self) -> bool:
        return self.run_number is None

    @property
    def gives_total_tasks(self) -> bool:
        return any(option.lstrip("-").startswith("ntasks=") for option in self.sbatch)


# By the name of the field.
OPTIONS: dict[str, Option] = {
    field.name: field.metadata["option"]
    for field in dataclasses.fields(JobRequest)
    if field.metadata
}
