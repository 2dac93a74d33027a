"""The latest commit as a file, from which a job resumes at any world size."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import time
import warnings
from pathlib import Path
from typing import Any, NoReturn, Protocol

import cloudpickle

from hpcdl.common.errors import ShardedStateError
from hpcdl.elastic.handlers import StateHandler
from hpcdl.runtime.api import lifecycle
from hpcdl.runtime.ops.agreement import on_any_rank
from hpcdl.runtime.ops.objects import broadcast_object
from hpcdl.runtime.training import checkpoints, preemption

FORMAT_VERSION = 1
_VERSION_KEY = "hpcdl_elastic_state"


class Committed(Protocol):
    """What the file needs of a state."""

    _commits: int

    def _sharded_handlers(self) -> list[StateHandler]: ...
    def commit_contents(self) -> Any: ...
    def load_commit_contents(self, contents: Any) -> None: ...


class CommitFile:
    """Rank 0 alone reads and writes it."""

    def __init__(self, path: str | os.PathLike[str], seconds: float) -> None:
        if not seconds >= 0:
            raise ValueError(f"seconds must be 0 or more, not {seconds!r}")
        self.path, self._seconds = Path(path).resolve(), seconds
        self._due = 0.0
        self._written = 0

    def load(self, state: Committed) -> int | None:
        """Loads it on rank 0. All ranks get the size of the world that wrote it, or raise."""
        _check_complete(state)
        size, failure = None, None
        if lifecycle.rank() == 0:
            try:
                size = self._read(state)
            except Exception as error:
                failure = error
        size, problem = broadcast_object((size, failure and str(failure)), 0, "hpcdl.elastic.file")
        if problem is not None:
            raise ValueError(f"cannot keep the state in {self.path}: {problem}") from failure
        return None if size is None else int(size)

    def is_due(self) -> bool:
        return lifecycle.rank() == 0 and time.monotonic() >= self._due

    def write_and_leave(self, state: Committed) -> NoReturn:
        """After Slurm's warning: the batch script requeues a job that ends in this way."""
        self.write(state)
        # Nobody exits, and so ends the job, before the file is safe.
        on_any_rank([True], "elastic.written")
        preemption.ask_for_requeue()
        raise SystemExit(0)

    def write(self, state: Committed) -> None:
        """All ranks call it. A failure only warns: raising would cost each rank 0 in turn."""
        for handler in state._sharded_handlers():
            handler.gather_commit()
        if lifecycle.rank() != 0 or self._written == state._commits:
            return
        try:
            contents = state.commit_contents()
            saved = {_VERSION_KEY: FORMAT_VERSION, "size": lifecycle.size(), "contents": contents}
            # An earlier rank 0 may be cut off, and still writing an older commit.
            checkpoints.write(cloudpickle.dump, saved, self.path, sole_writer=True)
            self._written = state._commits
        except Exception as error:
            warnings.warn(f"the job goes on, but {self.path} is stale: {error}", stacklevel=4)
        finally:
            self._due = time.monotonic() + self._seconds

    def _read(self, state: Committed) -> int | None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(self.path.parent, os.W_OK):
            raise ValueError("its folder is not writable")
        if not self.path.exists():
            # A state that cannot be written says so now, before any work is at stake.
            with open(os.devnull, "wb") as nowhere, contextlib.suppress(ShardedStateError):
                cloudpickle.dump(state.commit_contents(), nowhere)
            return None
        saved = checkpoints.read(pickle.load, self.path)
        if not isinstance(saved, dict) or _VERSION_KEY not in saved:
            raise ValueError("that file is a checkpoint of another kind")
        if saved[_VERSION_KEY] != FORMAT_VERSION:
            raise ValueError(
                f"it has format {saved[_VERSION_KEY]}, and this hpcdl reads {FORMAT_VERSION}"
            )
        state.load_commit_contents(saved["contents"])
        # Or a file that an earlier run has left would go unnoticed.
        written = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self.path.stat().st_mtime))
        print(f"hpcdl: resuming from {self.path}, written {written}", file=sys.stderr)
        return int(saved["size"])


def _check_complete(state: Committed) -> None:
    """Whatever a subclass saves beyond its base would silently be missing from the file."""
    for kind in type(state).__mro__:
        if "commit_contents" in vars(kind):
            return
        if "save" in vars(kind):
            raise ValueError(
                f"{kind.__name__} has its own save(), so to go to disk it also needs "
                "commit_contents() and load_commit_contents()"
            )
