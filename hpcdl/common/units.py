"""Sizes and durations as people write them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from hpcdl.bench.worker.plan import FLOAT32_BYTES

_SIZE = re.compile(r"(\d+) ?(?:([KMG])(?:iB)?|B)?", re.IGNORECASE)
_UNIT_BYTES = {"G": 1 << 30, "M": 1 << 20, "K": 1 << 10}


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 4, 64KiB or 16MiB")
    size_bytes = int(match[1]) * (_UNIT_BYTES[match[2].upper()] if match[2] else 1)
    if size_bytes == 0 or size_bytes % FLOAT32_BYTES:
        raise ValueError(f"{text!r} is not a positive multiple of 4 B, the size of a float32")
    return size_bytes


def format_size(size_bytes: int) -> str:
    for letter, unit in _UNIT_BYTES.items():
        if size_bytes >= unit:
            return f"{size_bytes / unit:.4g} {letter}iB"
    return f"{size_bytes} B"


def format_seconds(seconds: float) -> str:
    for name, unit in (("s", 1.0), ("ms", 1e-3)):
        if abs(seconds) >= unit:
            return f"{format_number(seconds / unit)} {name}"
    return f"{format_number(seconds * 1e6)} µs"


def format_estimate(estimate: Mapping[str, Any] | None, style: str = ".2f") -> str:
    if estimate is None:
        return "unclear"
    low, high = estimate["interval"]
    return f"{estimate['value']:{style}} ({low:{style}} to {high:{style}})"


def format_change(ratio: Mapping[str, Any]) -> str:
    interval = [end - 1 for end in ratio["interval"]]
    return format_estimate({"value": ratio["value"] - 1, "interval": interval}, "+.1%")


def format_number(value: float) -> str:
    """About three digits, and never an exponent."""
    decimals = 0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    return f"{value:.{decimals}f}"
