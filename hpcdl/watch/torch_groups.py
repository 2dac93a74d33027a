"""What torch's own NCCL and Gloo groups are doing, from its flight recorder."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any

_DUMPS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}


def _c10d() -> Any:
    module = sys.modules.get("torch.distributed.distributed_c10d")
    return module if hasattr(module, "_world") else None


def _groups() -> list[Any]:
    groups = list(_c10d()._world.pg_map) if _c10d() else []
    return [each for each in groups if not type(each).__module__.startswith("hpcdl")]


def exist() -> bool:
    return bool(_groups())


def place() -> tuple[int, int] | None:
    world = _c10d() and _c10d()._world.default_pg
    return (world.rank(), world.size()) if world else None


def calls() -> int:
    total = 0
    for group in _groups():
        with contextlib.suppress(RuntimeError):  # its backend does not count
            total += group._get_sequence_number_for_group()
    return total


def _records(with_entries: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    for backend, name in _DUMPS.items() if _groups() else ():
        if dump := getattr(sys.modules["torch"]._C._distributed_c10d, name, None):
            yield backend, json.loads(dump(with_entries, with_entries))


def statuses() -> dict[str, list[list[str]]]:
    """By backend, the numbers of each group's last call and of its last that has ended."""
    return {
        backend: [
            [status["last_enqueued_collective"], status["last_completed_collective"]]
            for status in record.get("pg_status", {}).values()
        ]
        for backend, record in _records(False)
    }


def busy_backends() -> set[str]:
    return busy_in(statuses())


def busy_in(by_backend: dict[str, list[list[str]]]) -> set[str]:
    return {name for name, groups in by_backend.items() if any(a != b for a, b in groups)}


def oldest_unfinished() -> dict[str, Any] | None:
    """Reading the entries takes a tenth of a second."""
    entries = [each for _, record in _records(True) for each in record.get("entries", [])]
    # The parts of a coalesced call are never retired. The whole comes after them.
    ended_batches = {
        each["process_group"][0]: each["record_id"]
        for each in entries
        if each["retired"] and each["profiling_name"].endswith(":coalesced")
    }
    unfinished = [
        each
        for each in entries
        if not each["retired"]
        and each["record_id"] > ended_batches.get(each["process_group"][0], -1)
    ]
    if not unfinished:
        return None
    entry = min(unfinished, key=lambda each: each["time_created_ns"])
    name = entry["process_group"][0]
    group = next((each for each in _groups() if each.group_name == name), None)
    return {
        "call": entry["profiling_name"],
        "shapes": entry["input_sizes"],
        "group": name,
        "members": sorted(_c10d()._world.pg_group_ranks.get(group, ())),
        "is_message": entry["is_p2p"],
    }
