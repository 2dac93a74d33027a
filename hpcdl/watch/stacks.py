"""Ranks' stacks as text, equal ones together. The wording is that of the core's stall report."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from hpcdl.common.wording import first_few, name_ranks
from hpcdl.watch.link import Message


def who(ranks: Sequence[Message]) -> str:
    hosts = list(dict.fromkeys(each["host"] for each in ranks))
    return f"{name_ranks(each['rank'] for each in ranks)} on {first_few(hosts, 4)}"


def grouped(ranks: Iterable[Message]) -> list[list[Message]]:
    """The rarest stack first, since that is mostly the one to blame."""
    groups: dict[str, list[Message]] = {}
    for each in ranks:
        if "stack" in each:
            groups.setdefault(repr(each["stack"]), []).append(each)
    return sorted(groups.values(), key=len)


def lines_of(group: Sequence[Message], most_calls: int | None = None) -> Iterator[str]:
    yield f"{who(group)} {'are' if group[1:] else 'is'} here, most recent call last:"
    calls = [f'  File "{file}", line {line}, in {name}' for file, line, name in group[0]["stack"]]
    if most_calls and len(calls) > most_calls:
        half = most_calls // 2
        calls[half:-half] = [f"  ... {len(calls) - 2 * half} more calls"]
    yield from calls
