"""The atomic checkpoints, in torch's own file format."""

from __future__ import annotations

import os
from typing import Any

import torch

from hpcdl.runtime.training import checkpoints


def save_checkpoint(state: Any, path: str | os.PathLike[str]) -> None:
    """Replaces the file at `path` with rank 0's `state`, by `torch.save`. All ranks call it."""
    # torch takes its Pickler from the module that it is given.
    checkpoints.save_with(
        lambda contents, file: torch.save(contents, file, checkpoints), state, path
    )


def load_checkpoint(path: str | os.PathLike[str]) -> Any:
    """What was saved at `path`, or None if there is no such file. All ranks call it."""
    # On the CPU, or every rank would load onto rank 0's GPU.
    return checkpoints.load_with(lambda file: torch.load(file, "cpu", weights_only=False), path)
