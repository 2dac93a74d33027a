"""Grammar for messages."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Iterable, Sequence


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def nearest(word: str, choices: Iterable[str]) -> str:
    """What to write in place of an unknown word."""
    choices = list(dict.fromkeys(choices))
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean {close[0]}?" if close else f"use one of {', '.join(choices)}"


def name_ranks(ranks: Iterable[int]) -> str:
    """For example `rank 3` or `ranks 0, 2-5`."""
    ordered = sorted(ranks)
    spans = []
    for _, run in itertools.groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(spans)}"


def first_few(items: Sequence[object], most: int = 6) -> str:
    """For example `a, b and 3 more`."""
    rest = f" and {len(items) - most} more" if items[most:] else ""
    return ", ".join(map(str, items[:most])) + rest
