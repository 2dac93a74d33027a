"""What a rank, its agent and the driver agree on."""

from __future__ import annotations

import hashlib

from hpcdl.control import job_folder

WORKER_VARIABLE = "HPCDL_WORKER"
REMOVED, ADDED = 1, 2


def agent_address(folder: job_folder.JobFolder) -> str:
    return f"\0hpcdl-agent-{hashlib.sha256(folder.secret()).hexdigest()[:32]}"
