"""Prints a job's log, or those of an array's tasks, and follows them to the end."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.job_log import LogFollower
from hpcdl.cluster.job_status import JobStatus, log_known_to_controller, status_of, status_since
from hpcdl.cluster.slurm import JobId

_LOG_INTERVAL_SECONDS = 0.2
_LONGEST_QUERY_INTERVAL_SECONDS = 10
_CONTROLLER_PATIENCE_SECONDS = 600


class JobLogs:
    def __init__(self, job: JobId, destination: BinaryIO) -> None:
        self._job = job
        self._destination = destination
        self._logs: dict[str, tuple[Path, LogFollower]] = {}
        self._finished: set[str] = set()

    def copy_news(self, statuses: list[JobStatus]) -> bool:
        """Returns whether any log exists."""
        for status in statuses:
            if status.job not in self._logs and (path := self._path(status)):
                label = "" if status.job == self._job.number else f"[{status.job}] "
                self._logs[status.job] = path, LogFollower(self._destination, label)
            if status.job in self._logs and status.job not in self._finished:
                path, follower = self._logs[status.job]
                follower.copy_news(path, status.is_final)
                if status.is_final and status.job != self._job.number:
                    self._finished.add(status.job)  # an array can have thousands
        return bool(self._logs)

    def _path(self, status: JobStatus) -> Path | None:
        if status.log:
            # Until the job has started, a file of that name is an earlier job's.
            has_run = status.has_started or status.state in ("COMPLETED", "FAILED")
            path: str | None = status.log if has_run else None
        elif status.state == "PENDING":
            path = None
        else:
            path = log_known_to_controller(JobId(status.job, self._job.cluster))
        return Path(path) if path and Path(path).is_file() else None


def wait_for(job: JobId, directory: Path, log: BinaryIO, report: Callable[[str], None]) -> int:
    """Copies the job's log to `log`, reports each change of state, and returns the exit code.

    That of an array is its first task's that is not 0.
    """
    logs = JobLogs(job, log)
    started = time.monotonic()
    reported = ""
    statuses = status_of(job, directory)
    while not all(status.is_final for status in statuses):
        if (description := describe(statuses)) != reported:
            report(f"job {job.number} is {description}")
            reported = description
        # Everyone shares the controller, so the longer a job lasts, the less often it is asked.
        now = time.monotonic()
        next_query = now + min((now - started) / 10, _LONGEST_QUERY_INTERVAL_SECONDS)
        while time.monotonic() < next_query:
            time.sleep(_LOG_INTERVAL_SECONDS)
            logs.copy_news(statuses)
        statuses = _patient_status_since(statuses, job, directory, report)

    logs.copy_news(statuses)
    if any(status.exit_code is None for status in statuses):
        raise ClusterError(f"Slurm has forgotten job {job.number}, which left no exit code")
    exit_code = next((status.exit_code for status in statuses if status.exit_code), 0)
    report(f"job {job.number} ended as {describe(statuses)}, exit code {exit_code}")
    return exit_code


def describe(statuses: list[JobStatus]) -> str:
    if len(statuses) > 1:
        counts = Counter(status.state for status in statuses)
        return ", ".join(f"{count} {state}" for state, count in counts.items())
    [status] = statuses
    return f"{status.state} ({status.reason})" if status.reason else status.state


def _patient_status_since(
    earlier: list[JobStatus], job: JobId, directory: Path, report: Callable[[str], None]
) -> list[JobStatus]:
    """Jobs outlive a restart of the controller, and so does the wait."""
    deadline = time.monotonic() + _CONTROLLER_PATIENCE_SECONDS
    while True:
        try:
            return status_since(earlier, job, directory)
        except ClusterError as error:
            if time.monotonic() > deadline:
                raise
            report(f"{error}; trying again")
            time.sleep(_LONGEST_QUERY_INTERVAL_SECONDS)
