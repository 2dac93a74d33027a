"""Reads this process's rank from the variables that its launcher set."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from hpcdl.runtime.errors import InitError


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


def _mvapich(name: str, marker: str, prefix: str) -> _Launcher:
    world = f"{prefix}_COMM_WORLD"
    return _Launcher(name, marker, f"{world}_RANK", f"{world}_SIZE", f"{world}_LOCAL_SIZE")


_TORCH_JOB = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")

# Innermost first: a launcher inherits the variables of whatever started it. Slurm's are wrong
# under every launcher but srun.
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
    # The batch shell has SLURM_PROCID and SLURM_NTASKS too, but not this one.
    _Launcher(
        "srun",
        "SLURM_STEP_NUM_TASKS",
        "SLURM_PROCID",
        "SLURM_STEP_NUM_TASKS",
        job_name=("SLURM_JOB_ID", "SLURM_STEP_ID"),
    ),
    _Launcher("a PMI launcher", "PMI_SIZE", "PMI_RANK", "PMI_SIZE"),
)
_BY_HAND = _Launcher("RANK and WORLD_SIZE", "RANK", "RANK", "WORLD_SIZE", None, _TORCH_JOB)


def discover(environment: Mapping[str, str]) -> Launch:
    launch = next(
        (_read(launcher, environment) for launcher in _LAUNCHERS if launcher.marker in environment),
        ALONE,
    )
    if launch.launcher == "srun" and "SLURM_PTY_PORT" in environment:
        launch = ALONE  # what is typed into `srun --pty bash` runs on one task only
    if launch is ALONE and "PMIX_RANK" in environment and "SLURM_PTY_PORT" not in environment:
        return Launch("a PMIx launcher", _number(environment, "PMIX_RANK"), None, False)
    if launch.size == 1 and "RANK" in environment and "WORLD_SIZE" in environment:
        by_hand = _read(_BY_HAND, environment)  # the one process has spawned ranks of its own
        return by_hand if by_hand.size != 1 else launch
    return launch


def _read(launcher: _Launcher, environment: Mapping[str, str]) -> Launch:
    rank, size = _number(environment, launcher.rank), _number(environment, launcher.size)
    if not 0 <= rank < size:
        raise InitError(f"{launcher.rank} is {rank}, but {launcher.size} is {size}")
    if launcher.name == "srun":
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
