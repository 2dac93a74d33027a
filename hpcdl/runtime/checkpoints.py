"""Checkpoints that are either whole or absent, whenever the job is killed."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from hpcdl.runtime.agreement import on_any_rank, own_rank

__all__ = ["load_checkpoint", "save_checkpoint"]

FORMAT_VERSION = 1
_VERSION_KEY = "hpcdl_checkpoint"


def save_checkpoint(state: Any, path: str | os.PathLike[str]) -> None:
    """Replaces the file at `path` with rank 0's `state`, pickled. All ranks call it."""
    save_with(lambda contents, file: pickle.dump(contents, file, protocol=5), state, path)


def load_checkpoint(path: str | os.PathLike[str]) -> Any:
    """What was saved at `path`, or None if there is no such file. All ranks call it."""
    return load_with(pickle.load, path)


def save_with(
    dump: Callable[[Any, BinaryIO], None], state: Any, path: str | os.PathLike[str]
) -> None:
    failure = None
    if own_rank() == 0:
        try:
            # One name for each job, so that a requeued job overwrites the draft that it left.
            write(dump, state, path, os.environ.get("SLURM_JOB_ID", str(os.getpid())))
        except Exception as error:
            failure = error
    # Also keeps the other ranks from exiting, and so ending the job, before the file is safe.
    if on_any_rank(failure is not None, "hpcdl.save_checkpoint"):
        raise failure or OSError(f"rank 0 could not save the checkpoint {path}")


def load_with(load: Callable[[BinaryIO], Any], path: str | os.PathLike[str]) -> Any:
    own_rank()  # refuses ranks that cannot agree
    # A rank that cannot see what the others see must fail, not start from scratch.
    if not on_any_rank(os.path.lexists(path), "hpcdl.load_checkpoint"):
        return None
    return read(load, path)


def read(load: Callable[[BinaryIO], Any], path: str | os.PathLike[str]) -> Any:
    """On this rank alone."""
    with open(path, "rb") as file:
        try:
            contents = load(file)
        except Exception as error:
            raise ValueError(
                f"cannot load the checkpoint {path}, which is damaged or of another kind "
                f"(hpcdl and hpcdl.torch each read their own): {error}"
            ) from error
    if not isinstance(contents, dict) or _VERSION_KEY not in contents:
        raise ValueError(f"{path} was not written by save_checkpoint()")
    if contents[_VERSION_KEY] != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {contents[_VERSION_KEY]}, and this hpcdl reads {FORMAT_VERSION}"
        )
    return contents["state"]


def write(
    dump: Callable[[Any, BinaryIO], None], state: Any, path: str | os.PathLike[str], writer: str
) -> None:
    """On this rank alone, through a draft that is named after `writer`."""
    path, contents = Path(path).resolve(), {_VERSION_KEY: FORMAT_VERSION, "state": state}
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{writer}.partial")
    try:
        with draft.open("wb") as file:
            dump(contents, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
