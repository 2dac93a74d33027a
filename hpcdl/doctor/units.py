"""Sizes, durations and rates as people write them."""

from __future__ import annotations

from hpcdl.common.units import format_number, format_seconds, format_size

__all__ = ["format_rate", "format_seconds", "format_size"]


def format_rate(bytes_per_second: float) -> str:
    for name, unit in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if bytes_per_second >= unit:
            return f"{format_number(bytes_per_second / unit)} {name}/s"
    return f"{format_number(bytes_per_second)} B/s"
