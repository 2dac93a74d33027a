"""The commands that start the per-rank wrapper on every node of an allocation."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.mpi import Mpi
from hpcdl.cluster.request import JobRequest


@dataclass(frozen=True)
class Launcher:
    """Each takes the number and placement of ranks from the allocation."""

    name: str
    command: Sequence[str]
    rank_in_shell: str
    rank_variables: Mapping[str, str] = field(default_factory=dict)
    srun_plugin: str = ""


def _srun(request: JobRequest, mpi: Mpi | None) -> Launcher:
    plugin = mpi.stack.srun_mpi if mpi else ""
    command = ["srun", "--kill-on-bad-exit=1"]
    if plugin:
        command.append(f"--mpi={plugin}")
    if request.cpus_per_task:
        # srun does not inherit it in Slurm 22.05 and 23.02.
        command.append(f"--cpus-per-task={request.cpus_per_task}")
    return Launcher("srun", command, "$SLURM_PROCID", srun_plugin=plugin)


def _mpiexec(request: JobRequest, mpi: Mpi | None) -> Launcher:
    if mpi is None:
        raise ClusterError(
            "--launcher mpiexec needs an MPI, and none was found; "
            "give --mpi-home DIR or load the MPI's module"
        )
    if mpi.mpiexec is None:
        raise ClusterError(f"{mpi.home} has no bin/mpiexec; use --launcher srun")
    # The batch script hides this from mpiexec, but programs size their worker pools by it.
    cpus = {"SLURM_CPUS_PER_TASK": str(request.cpus_per_task)} if request.cpus_per_task else {}
    command = [str(mpi.mpiexec), *mpi.stack.mpiexec_options]
    return Launcher("mpiexec", command, "${OMPI_COMM_WORLD_RANK:-$PMI_RANK}", cpus)


LAUNCHERS: dict[str, Callable[[JobRequest, Mpi | None], Launcher]] = {
    "srun": _srun,
    "mpiexec": _mpiexec,
}


def launcher_for(request: JobRequest, mpi: Mpi | None) -> Launcher:
    """The one asked for, or else the first of the MPI's preferences that is installed."""
    names = [request.launcher] if request.launcher else mpi.stack.launchers if mpi else ["srun"]
    if not names or set(names) - LAUNCHERS.keys():
        raise ClusterError(f"the launchers {list(names)} must be among {list(LAUNCHERS)}")
    for name in names[:-1]:
        try:
            return LAUNCHERS[name](request, mpi)
        except ClusterError:
            continue
    return LAUNCHERS[names[-1]](request, mpi)
