"""Where a requeued job finds the checkpoint that a library wrote in its last run."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from hpcdl.common.atomic_files import replacing
from hpcdl.runtime.ops.agreement import on_any_rank
from hpcdl.runtime.training import preemption
from hpcdl.runtime.training.checkpoints import on_rank_0

_claimed: set[str] = set()


def can_be_requeued() -> bool:
    return preemption.WARNING_FILE_VARIABLE in os.environ


class ResumePoint:
    """Of the training that writes into `folder`. It is kept in the job's folder, so that another
    job's checkpoints, and those that a kill has cut short, are never taken for it.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = os.path.abspath(folder)
        job_folder = Path(os.environ[preemption.WARNING_FILE_VARIABLE]).parent
        self.job = job_folder.name
        self._file = job_folder / f"resume.{hashlib.sha256(os.fsencode(self.folder)).hexdigest()}"

    def claim(self) -> None:
        if self.folder in _claimed:
            raise ValueError(
                f"this is the second training in {self.folder}, and after a requeue the first "
                "would resume from its checkpoint; give each training a folder of its own"
            )
        _claimed.add(self.folder)

    def get(self) -> str | None:
        try:
            return os.fsdecode(self._file.read_bytes())
        except FileNotFoundError:
            return None

    def set(self, checkpoint: str) -> None:
        """All ranks call it, each when it has written its part."""
        on_any_rank([False], "checkpoint written", or_torch=True)
        on_rank_0(lambda: self._write(checkpoint), checkpoint)

    def _write(self, checkpoint: str) -> None:
        with replacing(self._file, sole_writer=True) as file:
            file.write(os.fsencode(checkpoint))
