"""The atomic checkpoints, in torch's own file format."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, BinaryIO

import torch

from hpcdl.runtime.ops.agreement import on_any_rank, own_rank
from hpcdl.runtime.process_sets import global_process_set
from hpcdl.runtime.training import checkpoints
from hpcdl.torch import checkpoint_folders
from hpcdl.torch.sharding.shard import Shard
from hpcdl.torch.sharding.transfer import gathered
from hpcdl.torch.state_dicts import find_each


def save_checkpoint(state: Any, path: str | os.PathLike[str]) -> None:
    """Replaces the file at `path` with rank 0's `state`, by `torch.save`. All ranks call it.

    A sharded optimizer's state is saved whole. With DTensors, `path` becomes a folder.
    """
    shards, is_first = find_each(state, Shard), own_rank() == 0
    needs_folder = checkpoint_folders.is_needed(state, Path(path))
    flags = [is_first and bool(shards), is_first and needs_folder]
    has_shards, needs_folder = on_any_rank(flags, "save_checkpoint.kind", or_torch=True)
    if has_shards:
        whole = gathered(state, shards, 0, global_process_set)
        state = whole if is_first else state
    if needs_folder:
        checkpoint_folders.save(_dump, state, Path(path))
    else:
        checkpoints.save_with(_dump, state, path)


def load_checkpoint(path: str | os.PathLike[str], *, mesh: Any = None, whole: bool = False) -> Any:
    """What was saved at `path`, or None if there is no such file. All ranks call it.

    DTensors come sharded over `mesh`, by default all ranks, or with `whole` as ordinary tensors.
    """
    if folder := checkpoint_folders.find(Path(path)):
        index = checkpoints.load_with(_load, folder / checkpoint_folders.INDEX)
        return checkpoint_folders.load(index, folder, mesh, whole)
    is_empty_folder = os.path.isdir(path) and not os.listdir(path)
    return checkpoints.load_with(
        _load, Path(path, checkpoint_folders.INDEX) if is_empty_folder else path
    )


def _dump(contents: Any, file: BinaryIO) -> None:
    torch.save(contents, file, checkpoints)  # torch takes its Pickler from the module


def _load(file: BinaryIO) -> Any:
    return torch.load(file, "cpu", weights_only=False)  # or all would load onto rank 0's GPU
