"""Measures the memory that a library needs beyond the tensor that it reduces."""

from __future__ import annotations

import contextlib
from pathlib import Path

import torch

from ..plan import FLOAT32_BYTES
from .libraries import HorovodStyle

_ALLREDUCES = 3
_RESET_PEAK = "5"  # See clear_refs in proc(5).


def init_and_measure_memory(library: HorovodStyle, size_bytes: int) -> dict[str, int]:
    """Starts before `init()`, or the buffers that it maps would go uncounted."""
    tensor = torch.ones(size_bytes // FLOAT32_BYTES, dtype=torch.float32)
    reset_peak()
    resident_before, mapped_before = resident_bytes(), _shared_mapped_bytes()

    library.init()
    for call in library.allreduce_forms(tensor).values():
        for _ in range(_ALLREDUCES):
            call()

    own = [peak_bytes() - resident_before, _shared_mapped_bytes() - mapped_before]
    peak, mapped = library.maximum(own)
    return {
        "tensor_bytes": size_bytes,
        "extra_peak_bytes": int(peak),  # Resident pages, private and shared alike.
        "shared_mapped_bytes": int(mapped),  # Whether touched or not.
    }


def reset_peak() -> None:
    with contextlib.suppress(OSError):  # Without the reset, the peak is an upper bound.
        Path("/proc/self/clear_refs").write_text(_RESET_PEAK)


def peak_bytes() -> int:
    return _status_bytes("VmHWM")


def resident_bytes() -> int:
    return _status_bytes("VmRSS")


def _status_bytes(name: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[name].split()[0]) * 1024


def _shared_mapped_bytes() -> int:
    total = 0
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions = line.split()[:2]
        if permissions.endswith("s"):
            start, end = addresses.split("-")
            total += int(end, 16) - int(start, 16)
    return total
