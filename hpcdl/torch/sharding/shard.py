"""A rank's part of an optimizer's state, as it stands in `state_dict()["state"]`."""

from __future__ import annotations

import copy
import functools
import io
import os
import pickle
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hpcdl.common.errors import ShardedStateError
from hpcdl.torch.sharding.plan import Form, Piece, Plan
from hpcdl.torch.state_dicts import replace_each

Entry = dict[str, Any]
"""What the optimizer keeps for a parameter. For a piece of one, its tensors are flat."""


@dataclass(frozen=True)
class Outline:
    """What all shards of one state have in common."""

    version: int
    """Tells this state from any other, also from itself a step later."""
    forms: dict[str, Form]
    keys: dict[str, Any]
    """Of the sharded parameters, in an ordinary state dict."""
    splits: bool
    unsharded: dict[Any, Any]
    """The rest of that state dict's `state`, which every rank has."""


@dataclass(eq=False, repr=False)
class Shard:
    """Refuses to be read or pickled, so that it never passes for the whole state."""

    outline: Outline
    plan: Plan
    rank: int
    entries: dict[str, Entry]

    def as_state(self) -> dict[Any, Any]:
        keys = self.outline.keys
        own = {keys[label]: self.entries[label] for label in keys if self.entries.get(label)}
        return own | self.outline.unsharded

    def to_bytes(self) -> NDArray[np.uint8]:
        return to_bytes((self.outline, self.plan, self.rank, self.entries))

    @staticmethod
    def from_bytes(data: NDArray[np.uint8]) -> Shard:
        return Shard(*from_bytes(data))

    def __deepcopy__(self, memo: dict[int, Any]) -> Shard:
        return Shard(*copy.deepcopy((self.outline, self.plan, self.rank, self.entries), memo))

    def __repr__(self) -> str:
        return f"<rank {self.rank}'s shard of an optimizer's state>"

    def refuse(self, *_: Any) -> NoReturn:
        raise ShardedStateError(
            f"with shard=True, state_dict() has only rank {self.rank}'s part of the optimizer's "
            "state. On all ranks, give it to hpcdl.torch.save_checkpoint(), or call "
            "optimizer.gather_state_dict(), which returns the whole on the first"
        )

    __reduce_ex__ = __getitem__ = __iter__ = __len__ = items = keys = values = get = refuse


def cut(entry: Entry, held: Piece, start: int, stop: int) -> Entry:
    """Of the entry for `held`, the part for these elements. It shares no memory if it is less."""
    if (start, stop) == (held.start, held.stop):
        return entry

    def part_of(tensor: Tensor) -> Tensor:
        if not tensor.ndim:  # such as the count of steps
            return tensor.clone()
        return tensor.to_dense().reshape(-1)[start - held.start : stop - held.start].clone()

    part: Entry = replace_each(entry, Tensor, part_of)
    return part


def joined(parts: list[Entry], whole: Form | None) -> Entry:
    """Of neighbouring pieces. `whole` is the parameter's form, if they are all of it."""
    entry = dict(parts[0])
    for key, first in entry.items() if len(parts) > 1 else ():
        if isinstance(first, Tensor) and first.ndim:
            entry[key] = flat = torch.cat([part[key].cpu() for part in parts])
            if whole is not None:
                entry[key] = flat.new_empty_strided(whole.shape, whole.strides)
                entry[key].copy_(flat.view(whole.shape))
    return entry


def to_bytes(value: Any) -> NDArray[np.uint8]:
    torch.save(value, file := io.BytesIO())
    return np.frombuffer(file.getbuffer(), np.uint8)


def from_bytes(data: NDArray[np.uint8]) -> Any:
    return torch.load(io.BytesIO(data.data), "cpu", weights_only=False)


class _WithoutTensors(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (int, ()) if isinstance(value, Tensor) else NotImplemented


@functools.cache
def refuse_before_saving() -> None:
    """`torch.save` empties its file before it pickles, so a refusal would cost the old one."""
    save = torch.save

    @functools.wraps(save)
    def checked_save(obj: Any, *args: Any, **kwargs: Any) -> None:
        with open(os.devnull, "wb") as nowhere:
            try:
                _WithoutTensors(nowhere, protocol=5).dump(obj)
            except ShardedStateError:
                raise
            except Exception:  # the real save may have another pickler
                pass
        save(obj, *args, **kwargs)

    torch.save = checked_save
