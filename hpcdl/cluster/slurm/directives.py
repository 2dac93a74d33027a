"""Slurm's notation for the options and the resources of a job."""

from __future__ import annotations

import re

# An option's long name to its value, which is None for a switch such as --exclusive.
Directives = dict[str, "str | None"]


def gpus_in_gres(gres: str) -> int:
    """Reads `gpu:a100:4(S:0-1),nvme:1`, as sbatch takes it and as sinfo and squeue print it."""
    items = re.sub(r"\(.*?\)|gres[:/]", "", gres).replace("=", ":").split(",")
    last_fields = (item.rpartition(":")[2] for item in items if item.partition(":")[0] == "gpu")
    return sum(int(field) if field.isdecimal() else 1 for field in last_fields)


def counts_in(text: str) -> list[int]:
    """Each node's tasks or CPUs. Slurm writes 2,2,1 as 2(x2),1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, times in runs for _ in range(int(times or 1))]
