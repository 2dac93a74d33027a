"""Where Slurm writes a job's log, and how to read it as it grows."""

from __future__ import annotations

import getpass
import os
import re
import shutil
from pathlib import Path
from typing import BinaryIO

from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.job import Job

_SYMBOL = re.compile(r"%([0-9]*)(.)")


def log_path(job: Job, job_id: str | None = None, host: str | None = None) -> Path:
    """Expands sbatch's file name pattern. A symbol whose value is not known yet stays."""
    pattern = job.directives["output"] or ""
    if "\\" in pattern:  # sbatch's way to turn the symbols off
        return job.request.directory / re.sub(r"\\(.?)", r"\1", pattern)
    numbers = {"j": job_id, "J": job_id, "A": job_id, "a": "4294967294", "n": "0", "t": "0"}
    if "array" in job.directives:
        numbers.update(j=None, J=None, a=None)
    words = {"%": "%", "x": job.directives["job-name"], "N": host, "s": "batch"}

    def expand(match: re.Match[str]) -> str:
        if number := numbers.get(match[2]):
            return number.zfill(min(int(match[1] or 0), 10))
        return getpass.getuser() if match[2] == "u" else words.get(match[2]) or match[0]

    return job.request.directory / _SYMBOL.sub(expand, pattern)


def prepare_log_folder(job: Job) -> None:
    """Before Slurm 23.02, a job whose log cannot be opened fails without a trace."""
    path = log_path(job)
    if path.parent != log_path(job, job_id="1", host="node").parent:
        raise ClusterError(
            "--output has the job's id or node in a directory name, which cannot be created "
            "in advance; put it in the file name, as in logs/%j.out"
        )
    if path.is_dir() or (job.directives["output"] or "").endswith("/"):
        raise ClusterError(f"--output names the directory {path}; add a file name such as %j.out")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ClusterError(f"cannot create {path.parent} for the log: {error.strerror}") from error
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ClusterError(f"cannot write the log {path}: permission denied")


class LogFollower:
    def __init__(self, destination: BinaryIO) -> None:
        self._destination = destination
        self._offset_bytes = 0

    def copy_news(self, path: Path, written_after: float = 0) -> None:
        """Skips a file last written before that time: it is still an earlier job's log."""
        if not path.is_file():
            return
        # Opened anew each time, which is what makes NFS show the latest contents.
        with path.open("rb") as log:
            status = os.fstat(log.fileno())
            if status.st_mtime < written_after:
                return
            # A requeued job starts its log again.
            log.seek(self._offset_bytes if status.st_size >= self._offset_bytes else 0)
            shutil.copyfileobj(log, self._destination)
            self._offset_bytes = log.tell()
        self._destination.flush()
