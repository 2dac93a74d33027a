"""Looks into a running job: a thread in each rank answers the job's one server.

That server reports torch's stalls, and serves `hpcdl top` and `stacks`. All of it only reads, and
needs nothing but the standard library.
"""

from __future__ import annotations

import os
import sys

FILE_VARIABLE = "HPCDL_WATCH_FILE"
"""Names the file in which the server of a Slurm job leaves its key."""
KEY_VARIABLE = "HPCDL_WATCH_KEY"
"""The key itself, under `hpcdl run`."""
FILE_NAME = "watch"


def command_of(module: str) -> list[str]:
    """Runs that module's `main`, whatever a job's modules have done to Python's variables."""
    parent = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    code = f"import sys; sys.path.append(sys.argv[1]); from {__name__}.{module} import main"
    return [sys.executable, "-ISc", f"{code}; main(*sys.argv[2:])", parent]
