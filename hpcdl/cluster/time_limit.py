"""Slurm's notation for time limits, in which `2:00` is two minutes."""

from __future__ import annotations

import math
import re

from hpcdl.cluster.errors import ClusterError
from hpcdl.common.wording import counted

_NOTATION = re.compile(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})")


def minutes_in(limit: str, source: str = "--time") -> int:
    """The limit as Slurm enforces it: rounded up to minutes, with 0 for none."""
    if limit.upper() in ("UNLIMITED", "INFINITE"):
        return 0
    match = _NOTATION.fullmatch(limit)
    if not match:
        raise ClusterError(
            f"{source} {limit!r} is not a time limit; write MINUTES, HOURS:MINUTES:SECONDS "
            "or DAYS-HOURS, such as 30, 2:00:00 or 1-12"
        )
    days, fields = match[1], [int(field) for field in match[2].split(":")]
    unit_seconds = (3600, 60, 1) if days or len(fields) == 3 else (60, 1)
    seconds = sum(field * unit for field, unit in zip(fields, unit_seconds))
    return int(days or 0) * 24 * 60 + math.ceil(seconds / 60)


def in_words(limit: str) -> str:
    hours, minutes = divmod(minutes_in(limit), 60)
    days, hours = divmod(hours, 24)
    counts = {"day": days, "hour": hours, "minute": minutes}
    return " ".join(counted(count, unit) for unit, count in counts.items() if count) or "unlimited"
