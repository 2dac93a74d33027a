"""Sizes, durations and rates as people write them."""

from __future__ import annotations

import re

_SIZE = re.compile(r"(\d+) ?(?:([KMG])(?:iB)?|B)?", re.IGNORECASE)
_UNIT_BYTES = {"G": 1 << 30, "M": 1 << 20, "K": 1 << 10}


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 4, 64KiB or 16MiB")
    return int(match[1]) * (_UNIT_BYTES[match[2].upper()] if match[2] else 1)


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


def format_round_seconds(seconds: float) -> str:
    """Without trailing zeros, for an axis."""
    number, unit = format_seconds(seconds).split()
    return f"{float(number):g} {unit}" if seconds else "0"


def format_rate(bytes_per_second: float) -> str:
    for name, unit in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if bytes_per_second >= unit:
            return f"{format_number(bytes_per_second / unit)} {name}/s"
    return f"{format_number(bytes_per_second)} B/s"


def format_number(value: float) -> str:
    """About three digits, and never an exponent."""
    decimals = 0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    return f"{value:.{decimals}f}"
