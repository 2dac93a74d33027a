"""Names the parameters whose bits differ between ranks, without sending them."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Callable

import numpy as np

from hpcdl.common.errors import DriftError, MismatchError
from hpcdl.runtime.ops.objects import allgather_object
from hpcdl.runtime.process_sets import ProcessSet

Named = list[tuple[str, Any]]
_MOST_NAMED = 10
_MOST_RANKS = 16


def with_names(parameters: Any, name_of: Callable[[Any], str | None] = lambda _: None) -> Named:
    """From a dictionary, whose order does not matter, or a list of pairs or of tensors."""
    if isinstance(parameters, Mapping):
        return sorted(((str(key), value) for key, value in parameters.items()), key=lambda p: p[0])
    if not isinstance(parameters, Iterable) or hasattr(parameters, "shape"):
        raise ValueError(
            f"give a model, or a dictionary or list of its parameters, not {type(parameters)}"
        )
    return [
        each if isinstance(each, tuple) else (name_of(each) or f"#{index}", each)
        for index, each in enumerate(parameters)
    ]


def check(named: Named, array_of: Callable[[Any], Any], process_set: ProcessSet) -> None:
    """Parameters are paired by position. `array_of` gives one's bits in host memory."""
    own = [digest(array_of(value)) for _, value in named]
    whole = hashlib.sha256(b"".join(own)).digest()
    wholes = allgather_object(whole, "consistency", process_set)
    ranks_with: dict[bytes, list[int]] = {}
    for rank, each in zip(process_set.ranks, wholes):
        ranks_with.setdefault(each, []).append(rank)
    if len(ranks_with) == 1:
        return
    # One rank sends the digests for all that are alike.
    sends = ranks_with[whole][0] == process_set.ranks[process_set.rank() or 0]
    gathered = allgather_object(own if sends else None, "consistency", process_set)
    digests = [each for each in gathered if each is not None]
    # Keras numbers its layers as it makes them, so each rank uses its own names.
    _explain([name for name, _ in named], list(ranks_with.values()), digests)


def digest(value: Any) -> bytes:
    array = np.asarray(value)
    hasher = hashlib.sha256(f"{array.dtype} {array.shape}".encode())
    if array.dtype.hasobject:  # such as TensorFlow's strings
        hasher.update(repr(array.tolist()).encode())
    else:
        hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return hasher.digest()[:16]


def _explain(names: list[str], groups: list[list[int]], digests: list[list[bytes]]) -> None:
    for ranks, theirs in zip(groups, digests):
        if len(theirs) != len(digests[0]):
            raise MismatchError(
                f"rank {ranks[0]} has {len(theirs)} variables, "
                f"and rank {groups[0][0]} has {len(digests[0])}"
            )
    drifted: dict[str, list[int]] = {}
    findings = []
    for index, versions in enumerate(zip(*digests)):
        holders = {rank: bits for ranks, bits in zip(groups, versions) for rank in ranks}
        usual = Counter(holders.values()).most_common(1)[0][0]  # in a tie, the lowest rank's
        if odd := sorted(rank for rank, bits in holders.items() if bits != usual):
            name = names[index]
            drifted[f"{name} #{index}" if name in drifted else name] = odd
            reference = next(rank for rank, bits in holders.items() if bits == usual)
            findings.append(f"{name} on ranks {_listed(odd)} differs from rank {reference}'s")
    rest = f"; and {len(findings) - _MOST_NAMED} more" if len(findings) > _MOST_NAMED else ""
    raise DriftError(
        f"{len(findings)} of {len(digests[0])} parameters differ between ranks: "
        f"{'; '.join(findings[:_MOST_NAMED])}{rest}",
        drifted,
    )


def _listed(ranks: list[int]) -> str:
    rest = f" and {len(ranks) - _MOST_RANKS} more" if len(ranks) > _MOST_RANKS else ""
    return f"{ranks[:_MOST_RANKS]}{rest}"
