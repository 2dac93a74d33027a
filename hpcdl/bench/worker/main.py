"""Where a rank starts. Its argument is the folder that holds the plan."""

from __future__ import annotations

import importlib
import os
import sys
from pathlib import Path

from .plan import Plan


def main() -> None:
    folder = Path(sys.argv[1])
    plan = Plan.load(folder)
    if "mpi4py" in plan.libraries:
        # Before torch, which loads the system's libssl: conda's MVAPICH needs its own, newer one.
        # Also before hpcdl, so that MPI's memory is not taken for hpcdl's.
        importlib.import_module("mpi4py.MPI")

    if "timeline" in plan.parts:
        os.environ["HPCDL_TIMELINE"] = "DYNAMIC"
    importlib.import_module(f".{plan.program}", __package__).run_plan(plan, folder)
