"""Finds this process's rank, and refuses launchers that would make separate worlds."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace

from hpcdl.system import ancestry
from hpcdl.system.launcher_chain import (
    ALONE,
    BY_HAND,
    SRUN,
    Launch,
    check_launcher,
    launches,
    number,
    read,
    refuse_several,
)

__all__ = ["ALONE", "Launch", "check_mpiexec", "check_torchrun", "discover"]

_MPIEXEC = re.compile(r"(mpiexec|mpirun).*|prte|prterun|orterun")  # not the daemons, such as prted


def discover(environment: Mapping[str, str]) -> Launch:
    launch, _ = next(launches(environment, os.getpid()), (ALONE, 0))
    if launch is ALONE and "PMIX_RANK" in environment and SRUN.marker not in environment:
        return Launch("a PMIx launcher", number(environment, "PMIX_RANK"), None, False)
    if "RANK" in environment and "WORLD_SIZE" in environment and _may_spawn(launch, environment):
        by_hand = read(BY_HAND, environment)
        if (by_hand.size or 1) > (launch.size or 1):
            return replace(by_hand, on_one_node=by_hand.on_one_node and launch.on_one_node)
    return launch


def _may_spawn(launch: Launch, environment: Mapping[str, str]) -> bool:
    """Whether WORLD_SIZE can count ranks that the launcher's processes have spawned themselves."""
    if launch.size == 1 or launch.launcher != SRUN.name:
        return launch.size == 1
    at_start = ancestry.first_environment(ancestry.slurm_task(environment))
    return bool(at_start) and at_start.get("WORLD_SIZE") != environment["WORLD_SIZE"]


def check_mpiexec() -> None:
    """For a rank of an MPI's launcher, if that runs on this node."""
    for process, program in ancestry.programs():
        if _MPIEXEC.fullmatch(program.name):
            return check_launcher("mpiexec", ancestry.first_environment(process), process)


def check_torchrun(environment: Mapping[str, str]) -> None:
    """For a rank of torchrun: another launcher may have started more torchruns than have met."""
    own, outer, *_ = (*(each for each, _ in launches(environment, os.getpid())), ALONE, ALONE)
    if (outer.rank, outer.size) == (own.rank, own.size) or "GROUP_WORLD_SIZE" not in environment:
        return  # the wrapper of `hpcdl submit` makes Slurm's variables describe the rank
    met = number(environment, "GROUP_WORLD_SIZE")
    may_shrink = environment.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    # srun would let its task 0 train on after the others have refused.
    may_be_the_only = outer.rank == 0 and outer.launcher != SRUN.name
    if met < (outer.size or 1) and not (may_shrink and met > 1) and not may_be_the_only:
        refuse_several(outer, "torchrun", environment)
