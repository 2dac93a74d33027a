"""Moves sharded state between ranks: to gather it on one, or to shard it over other ranks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hpcdl.common.errors import ShardedStateError
from hpcdl.runtime import session
from hpcdl.runtime.ops import arrays
from hpcdl.runtime.ops.objects import allgather_object, broadcast_object
from hpcdl.runtime.process_sets import ProcessSet
from hpcdl.torch.sharding.plan import Piece, extended, pieces_of
from hpcdl.torch.sharding.shard import Entry, Outline, Shard, cut, from_bytes, joined, to_bytes
from hpcdl.torch.sharding.versions import version_after
from hpcdl.torch.state_dicts import find_each, replace_each

_NAME = "hpcdl.shards"
_ROUND_BYTES = 64 << 20  # of the parameters whose state a rank sends or receives at once


class _Move(NamedTuple):
    label: str
    held: Piece
    wanted: Piece


def outlined(value: Any) -> Any:
    """With each shard's outline in its place. That can be pickled."""

    def outline_of(shard: Shard) -> Outline:
        rest = replace_each(shard.outline.unsharded, Tensor, lambda each: each.to("cpu", copy=True))
        return replace(shard.outline, unsharded=rest)

    return replace_each(value, Shard, outline_of)


def resharded(value: Any, held: list[Shard], ranks: Sequence[int], process_set: ProcessSet) -> Any:
    """Replaces each outline by this rank's shard among `ranks`, or by the whole if it is alone.

    All members give the same outlines, and whatever shards they hold.
    """
    states = _fetch_all(find_each(value, Outline), held, ranks, process_set)
    return replace_each(value, Outline, lambda outline: states[outline.version])


def gathered(value: Any, held: list[Shard], root_rank: int, process_set: ProcessSet) -> Any:
    """On the root, `value` with the whole state for each shard or outline. Elsewhere None."""
    is_root = session.current_place().rank == root_rank
    value = outlined(value) if is_root else None
    outlines = broadcast_object(find_each(value, Outline), root_rank, _NAME, process_set)
    try:
        states = _fetch_all(outlines, held, [root_rank] if is_root else [], process_set)
    except ShardedStateError as error:
        raise ShardedStateError(f"{error}; all ranks have to give theirs, of one step") from None
    return replace_each(value, Outline, lambda outline: states[outline.version])


def exchange(
    messages: dict[int, NDArray[np.uint8]], process_set: ProcessSet
) -> dict[int, NDArray[np.uint8]]:
    """By the rank that is to get each, and in the result by the rank that has sent it."""
    parts = [messages.get(rank, np.empty(0, np.uint8)) for rank in process_set.ranks]
    data = next(iter(messages.values())) if len(messages) == 1 else np.concatenate(parts)
    received, sizes = arrays.alltoall(data, list(map(len, parts)), _NAME, process_set)
    by_sender = zip(process_set.ranks, np.split(received, np.cumsum(sizes)[:-1]))
    return {rank: message for rank, message in by_sender if len(message)}


def _fetch_all(
    outlines: list[Outline], held: list[Shard], ranks: Sequence[int], process_set: ProcessSet
) -> dict[int, Any]:
    states = {}
    for version, outline in {each.version: each for each in outlines}.items():
        own = [shard for shard in held if shard.outline.version == version]
        shard = _fetch(outline, own, ranks, process_set)
        states[version] = shard if len(ranks) > 1 else shard.as_state()
    return states


def _fetch(
    outline: Outline, held: list[Shard], ranks: Sequence[int], process_set: ProcessSet
) -> Shard:
    me = session.current_place().rank
    plan = extended({}, outline.forms, ranks, outline.splits) if ranks else {}
    wanted = pieces_of(me, plan)
    entries = {
        (label, piece._replace(rank=me)): shard.entries[label]
        for shard in held
        for label, piece in pieces_of(shard.rank, shard.plan).items()
    }
    offers, wishes = zip(*allgather_object((list(entries), wanted), _NAME, process_set))
    parts: defaultdict[str, dict[int, Entry]] = defaultdict(dict)
    for moves in _in_rounds(_moves(offers, wishes), outline):
        outgoing = defaultdict(list)
        for label, source, (target, start, stop) in moves:
            if source.rank == me:
                part = cut(entries[label, source], source, start, stop)
                outgoing[target].append((label, start, part))
        arrived = outgoing.pop(me, [])
        messages = {rank: to_bytes(each) for rank, each in outgoing.items()}
        for message in exchange(messages, process_set).values():
            arrived += from_bytes(message)
        for label, start, part in arrived:
            parts[label][start] = part

    def entry_of(label: str) -> Entry:
        whole = outline.forms[label] if len(plan[label]) == 1 else None
        return joined([part for _, part in sorted(parts.pop(label).items())], whole)

    moved = replace(outline, version=version_after(outline.version, "moved"))
    return Shard(moved, plan, me, {label: entry_of(label) for label in wanted})


def _moves(
    offers: Iterable[list[tuple[str, Piece]]], wishes: Iterable[dict[str, Piece]]
) -> Iterator[_Move]:
    sources = defaultdict(list)
    for offer in offers:
        for label, piece in offer:
            sources[label].append(piece)
    for wish in wishes:
        for label, (rank, start, stop) in wish.items():
            while True:
                last = min(start, stop - 1)  # an empty parameter has an entry too
                found = [
                    each for each in sources[label] if each.start <= start and last < each.stop
                ]
                if not found:
                    raise ShardedStateError(f"no rank has all of the optimizer's state for {label}")
                source = max(found, key=lambda each: (each.rank == rank, each.stop))
                yield _Move(label, source, Piece(rank, start, min(stop, source.stop)))
                if (start := source.stop) >= stop:
                    break


def _in_rounds(moves: Iterable[_Move], outline: Outline) -> list[list[_Move]]:
    """So that the copies on their way stay small beside the state."""
    rounds, traffic = defaultdict(list), Counter[int]()
    for move in moves:
        source, target = move.held.rank, move.wanted.rank
        before = max(traffic[source], traffic[target])
        rounds[before // _ROUND_BYTES].append(move)
        size = (move.wanted.stop - move.wanted.start) * outline.forms[move.label].element_bytes
        traffic[source] = traffic[target] = before + size
    return list(rounds.values())
