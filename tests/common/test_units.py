"""Sizes, durations and rates as people write them."""

from hpcdl.common.units import (
    format_rate,
    format_round_seconds,
    format_seconds,
    format_size,
    parse_size,
)


def test_units():
    sizes = [parse_size(text) for text in ("4", "8B", "64k", "16 MiB", "1GiB")]
    assert list(map(format_size, sizes)) == ["4 B", "8 B", "64 KiB", "16 MiB", "1 GiB"]
    assert list(map(format_seconds, (3.5e-6, 0.0123, 2))) == ["3.50 µs", "12.3 ms", "2.00 s"]
    assert list(map(format_round_seconds, (0, 1e-4, 2))) == ["0", "100 µs", "2 s"]
    assert list(map(format_rate, (5, 2.5e9))) == ["5.00 B/s", "2.50 GB/s"]
