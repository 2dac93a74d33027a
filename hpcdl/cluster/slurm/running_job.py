"""Reaches the server inside a running job."""

from __future__ import annotations

import math
import os
import socket
import subprocess
import tempfile
import weakref
from pathlib import Path
from typing import Any

from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.slurm import commands
from hpcdl.cluster.slurm.commands import JobId, patiently
from hpcdl.cluster.slurm.job_lookup import FoundJob, find_job
from hpcdl.cluster.slurm.job_record import folders_of_runs
from hpcdl.cluster.slurm.job_status import JobStatus
from hpcdl.cluster.slurm.waiting import describe
from hpcdl.watch import FILE_NAME, command_of, link

_STEP_SECONDS = 60


class JobEndedError(ClusterError):
    pass


class RunningJob:
    """It takes one step of the job, and then asks neither Slurm nor the file system."""

    def __init__(self, job: FoundJob, status: JobStatus) -> None:
        self.name = status.job
        if status.state != "RUNNING":
            raise ClusterError(f"job {self.name} is {describe([status])}, not running")
        record = job.record and job.record.task(status.job)
        folders = [*folders_of_runs(self.name, Path.cwd()), *([record.folder] if record else [])]
        files = [str(each / FILE_NAME) for each in folders if os.path.exists(each / FILE_NAME)]
        if not files:
            raise ClusterError(
                f"job {self.name} cannot be watched: it is only just starting, is another user's, "
                "has HPCDL_WATCH=0, or was not started by `hpcdl submit`"
            )
        number = next(iter(record.started() if record else ()), self.name)  # an array task's own
        relay = [*command_of("relay"), *files]
        near, far = socket.socketpair()
        with far, tempfile.TemporaryFile() as errors:
            step = commands.start_step(JobId(number, status.cluster), relay, far, errors)
            weakref.finalize(self, _end, near, step)
            far.close()
            near.settimeout(_STEP_SECONDS)
            self._link = link.Link(near)
            self._answers = iter(self._link)
            if (greeting := next(self._answers, None)) is None:
                errors.seek(0)
                said = errors.read().decode(errors="replace").strip() or "srun has started no step"
                raise ClusterError(f"cannot reach job {self.name}: {said}")
        self.folder = Path(greeting["key_file"]).parent

    @classmethod
    def find(cls, text: str) -> RunningJob:
        job = patiently(lambda: find_job(JobId.parse(text), Path.cwd()))
        statuses = job.statuses_with_script
        if statuses[1:]:
            raise ClusterError(
                f"job {job.id.number} is an array; name a task, as in {statuses[0].job}"
            )
        return cls(job, statuses[0])

    def ask(self, what: str, **options: Any) -> list[link.Message]:
        if math.isnan(options.get("seconds", 0)):
            raise ClusterError("--seconds must be a number")
        self._link.connection.settimeout(options.get("seconds", 0) + _STEP_SECONDS)
        self._link.send(ask=what, **options)
        answer = next(self._answers, None)
        if answer is None:
            raise JobEndedError(f"job {self.name} has ended, or no longer answers")
        ranks: list[link.Message] = answer["ranks"]
        return ranks

    def no_rank_yet(self) -> str:
        return f"no rank of job {self.name} has imported torch or called hpcdl's init() yet"


def _end(connection: socket.socket, step: subprocess.Popen[bytes]) -> None:
    connection.close()  # at which the relay ends
    try:
        step.wait(2)
    except subprocess.TimeoutExpired:
        step.terminate()
