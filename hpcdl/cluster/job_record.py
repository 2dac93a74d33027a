"""The folder in which a submitted job keeps its script, its settings and its exit code."""

from __future__ import annotations

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path

from hpcdl import __version__
from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.job import Job

FORMAT_VERSION = 1
EXIT_CODE_FILE = "exit-code"


def records_in(directory: Path) -> Path:
    return directory / ".hpcdl" / "jobs"


def prepare_records(directory: Path) -> None:
    """Fails now if the job would be unable to write its wrapper later."""
    records = records_in(directory)
    try:
        records.mkdir(parents=True, exist_ok=True)
        ignore_file = records.parent / ".gitignore"
        if not ignore_file.exists():
            ignore_file.write_text("*\n")
        writable = os.access(records, os.W_OK | os.X_OK)
    except OSError:
        writable = False
    if not writable:
        raise ClusterError(
            f"cannot write to {records}; submit from a writable directory that the nodes share"
        )


@dataclass(frozen=True)
class JobRecord:
    folder: Path

    @classmethod
    def save(cls, job_id: str, job: Job, script: bytes) -> JobRecord:
        folder = records_in(job.request.directory) / job_id
        # Private, because --env values are in it. The job itself may have got here first.
        folder.mkdir(mode=0o700, exist_ok=True)
        (folder / "job.sbatch").write_bytes(script)
        settings = {"format": FORMAT_VERSION, "hpcdl": __version__, **dataclasses.asdict(job)}
        (folder / "job.json").write_text(json.dumps(settings, indent=2, default=str) + "\n")
        return cls(folder)

    def exit_code(self) -> int | None:
        try:
            return int((self.folder / EXIT_CODE_FILE).read_text())
        except (FileNotFoundError, ValueError):
            return None
