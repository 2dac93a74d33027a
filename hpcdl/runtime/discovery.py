"""Reads this process's rank from the variables that its launcher set."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from hpcdl.common import settings
from hpcdl.common.errors import InitError
from hpcdl.system import ancestry


@dataclass(frozen=True)
class Launch:
    launcher: str
    rank: int = 0
    size: int | None = 1
    """None if only MPI knows."""
    on_one_node: bool = True
    job_name: str | None = None
    """Tells this job from others on the node. Without it, the ranks can meet only through MPI."""
    first_host: str | None = None
    """Where rank 0 is, if no launcher says so."""


ALONE = Launch("no launcher")


@dataclass(frozen=True)
class _Launcher:
    name: str
    marker: str
    rank: str
    size: str
    local_size: str | None = None
    job_name: tuple[str, ...] = ()

    def has_set(self, environment: Mapping[str, str], parents: Mapping[str, str]) -> bool:
        names = (self.marker, self.size)
        return any(environment.get(name) != parents.get(name) for name in names)


def _mvapich(name: str, marker: str, prefix: str) -> _Launcher:
    world = f"{prefix}_COMM_WORLD"
    return _Launcher(name, marker, f"{world}_RANK", f"{world}_SIZE", f"{world}_LOCAL_SIZE")


_TORCH_JOB = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")

# The likeliest to be innermost first, for when the processes that started this one do not tell.
_LAUNCHERS = (
    _Launcher(
        "hpcdl run",
        "HPCDL_RANK",
        "HPCDL_RANK",
        "HPCDL_SIZE",
        "HPCDL_LOCAL_SIZE",
        ("HPCDL_JOB_DIR",),
    ),
    _Launcher(
        "torchrun", "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", _TORCH_JOB
    ),
    _Launcher(
        "Open MPI's mpirun",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    _Launcher("Hydra's mpiexec", "MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    _mvapich("mpirun_rsh", "MV2_COMM_WORLD_RANK", "MV2"),
    _mvapich("mpirun_rsh", "MVP_COMM_WORLD_RANK", "MVP"),
)
_SRUN = _Launcher(
    "srun",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_PROCID",
    "SLURM_STEP_NUM_TASKS",
    job_name=("SLURM_JOB_ID", "SLURM_STEP_ID"),
)
_PMI = _Launcher("a PMI launcher", "PMI_SIZE", "PMI_RANK", "PMI_SIZE")
_MPIEXEC = re.compile(r"(mpiexec|mpirun).*|prte|prterun|orterun")  # not the daemons, such as prted
_BY_HAND = _Launcher("RANK and WORLD_SIZE", "RANK", "RANK", "WORLD_SIZE", None, _TORCH_JOB)


def discover(environment: Mapping[str, str]) -> Launch:
    launch, _ = next(_launches(environment, os.getpid()), (ALONE, 0))
    if launch is ALONE and "PMIX_RANK" in environment and _SRUN.marker not in environment:
        return Launch("a PMIx launcher", _number(environment, "PMIX_RANK"), None, False)
    if "RANK" in environment and "WORLD_SIZE" in environment and _may_spawn(launch, environment):
        by_hand = _read(_BY_HAND, environment)
        if (by_hand.size or 1) > (launch.size or 1):
            return replace(by_hand, on_one_node=by_hand.on_one_node and launch.on_one_node)
    return launch


def _may_spawn(launch: Launch, environment: Mapping[str, str]) -> bool:
    """Whether WORLD_SIZE can count ranks that the launcher's processes have spawned themselves."""
    if launch.size == 1 or launch.launcher != _SRUN.name:
        return launch.size == 1
    at_start = ancestry.first_environment(ancestry.slurm_task(environment))
    return bool(at_start) and at_start.get("WORLD_SIZE") != environment["WORLD_SIZE"]


def check_launcher(name: str, environment: Mapping[str, str], process: int) -> None:
    """For the process of a launcher: another may have started several of it."""
    outer, started = next(_launches(environment, process), (ALONE, 0))
    # A rank 0 that starts it, as for an evaluation, may be the only one. Any other refuses.
    if outer.rank != 0 or started == process:
        _refuse_several(outer, name, environment)


def check_mpiexec() -> None:
    """For a rank of an MPI's launcher, if that runs on this node."""
    for process, program in ancestry.programs():
        if _MPIEXEC.fullmatch(program.name):
            return check_launcher("mpiexec", ancestry.first_environment(process), process)


def check_torchrun(environment: Mapping[str, str]) -> None:
    """For a rank of torchrun: another launcher may have started more torchruns than have met."""
    own, outer, *_ = (*(each for each, _ in _launches(environment, os.getpid())), ALONE, ALONE)
    if (outer.rank, outer.size) == (own.rank, own.size) or "GROUP_WORLD_SIZE" not in environment:
        return  # the wrapper of `hpcdl submit` makes Slurm's variables describe the rank
    met = _number(environment, "GROUP_WORLD_SIZE")
    may_shrink = environment.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    # srun would let its task 0 train on after the others have refused.
    may_be_the_only = outer.rank == 0 and outer.launcher != _SRUN.name
    if met < (outer.size or 1) and not (may_shrink and met > 1) and not may_be_the_only:
        _refuse_several(outer, "torchrun", environment)


def _refuse_several(outer: Launch, inner: str, environment: Mapping[str, str]) -> None:
    task = ancestry.slurm_task(environment)
    if outer.launcher == _SRUN.name and task not in (os.getpid(), *ancestry.ancestors()):
        return  # the variables were copied from some step, as over ssh
    if outer.size != 1 and not settings.SEPARATE_WORLDS.get(environment):
        raise InitError(
            f"{outer.launcher} has started {outer.size} processes, and under each {inner} would "
            "make a separate world. Leave out one of the two launchers. If separate trainings are "
            "meant, as in a sweep, set HPCDL_SEPARATE_WORLDS=1"
        )


def _launches(environment: Mapping[str, str], process: int) -> Iterator[tuple[Launch, int]]:
    """The launchers above a process, innermost first, and what each has started (0 if unknown).

    A launcher passes on the variables of whatever started it.
    """
    rest = [launcher for launcher in _LAUNCHERS if launcher.marker in environment]
    task = ancestry.slurm_task(environment)
    for parent in ancestry.ancestors(process):
        # The parent lacks what it has set itself. Slurm sets no other launcher's variables.
        if process == task:
            parents = ancestry.first_environment(process)
            rest = [launcher for launcher in rest if launcher.has_set(environment, parents)]
            break
        if rest:
            parents = ancestry.first_environment(parent)
            for launcher in [each for each in rest if each.has_set(environment, parents)]:
                rest.remove(launcher)
                yield _read(launcher, environment), process
        process = parent
    yield from ((_read(launcher, environment), 0) for launcher in rest)
    if ancestry.is_srun_task(environment):
        yield _read(_SRUN, environment), task
    elif _PMI.marker in environment and _SRUN.marker not in environment:
        yield _read(_PMI, environment), 0


def _read(launcher: _Launcher, environment: Mapping[str, str]) -> Launch:
    rank, size = _number(environment, launcher.rank), _number(environment, launcher.size)
    if not 0 <= rank < size:
        raise InitError(f"{launcher.rank} is {rank}, but {launcher.size} is {size}")
    if launcher is _SRUN:
        on_one_node = environment.get("SLURM_STEP_NUM_NODES", "1") == "1"
    else:
        local_size = launcher.local_size or "LOCAL_WORLD_SIZE"
        on_one_node = local_size not in environment or _number(environment, local_size) == size
    job_name = " ".join(environment.get(name, "") for name in launcher.job_name)
    return Launch(launcher.name, rank, size, on_one_node, job_name if launcher.job_name else None)


def _number(environment: Mapping[str, str], name: str) -> int:
    try:
        return int(environment[name])
    except (KeyError, ValueError):
        found = repr(environment[name]) if name in environment else "not set"
        raise InitError(f"the launcher's {name} should be a number, but is {found}") from None
