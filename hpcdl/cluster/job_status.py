"""What has become of a job: the controller says, else the accounting database, else its record."""

from __future__ import annotations

import dataclasses
import os
import re
from dataclasses import dataclass
from pathlib import Path

from hpcdl.cluster import slurm
from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.job_log import log_path
from hpcdl.cluster.job_record import JobRecord, remembered_jobs
from hpcdl.cluster.slurm import JobId

_FINAL_STATES = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY"),
    *("NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE", "UNKNOWN"),
)
_RECENT_JOBS = 10
_JOB = r"(?P<job>[0-9]+(?:_[0-9]+)?)"


class UnknownJobError(ClusterError):
    pass


@dataclass(frozen=True)
class JobStatus:
    job: str
    state: str
    """Slurm's name, or UNKNOWN for a job that it has forgotten and that left no exit code."""
    name: str = ""
    reason: str = ""
    elapsed: str = ""
    time_limit: str = ""
    nodes: str = ""
    exit_code: int | None = None
    log: str | None = None
    has_started: bool = False

    @property
    def is_final(self) -> bool:
        return self.state in _FINAL_STATES


def status_of(job: JobId, directory: Path) -> list[JobStatus]:
    """One for a job or a task, and one for each task of an array."""
    known = _from_controller([*job.cluster_option, f"--jobs={job.number}"])
    record = record_of(job, list(known.values()), directory)
    recorded = record.jobs() if record else []
    if not known or set(recorded) - known.keys():
        known = {**_from_accounting(job), **known}
    # An array's own folder stands for no job.
    unlisted = [name for name in recorded if name not in known and ("_" in name or not known)]
    statuses = [*known.values(), *(JobStatus(name, "UNKNOWN") for name in unlisted)]
    if not statuses:
        raise UnknownJobError(f"neither Slurm nor hpcdl knows a job {job.number}")
    return _in_order(
        [_completed(each, record and record.task(each.job), job.cluster) for each in statuses]
    )


def record_of(job: JobId, statuses: list[JobStatus], directory: Path) -> JobRecord | None:
    """Not another job's with the same number. Its name tells, or if renamed, its directory."""

    def fits(record: JobRecord) -> bool:
        try:
            settings = record.settings()
        except ClusterError:
            return True  # its status says what is wrong with it
        if not settings or not statuses or any(each.name == settings.name for each in statuses):
            return True
        found = _search_details(job, r"^ +WorkDir=(.+)$")
        return not found or Path(found[1]) == settings.directory

    return JobRecord.find(job.number, directory, fits)


def status_since(earlier: list[JobStatus], job: JobId, directory: Path) -> list[JobStatus]:
    """Keeps what has vanished since then: Slurm forgets a waiting task as it is cancelled."""
    try:
        statuses = {status.job: status for status in status_of(job, directory)}
    except UnknownJobError:
        statuses = {}
    for status in earlier:
        statuses.setdefault(status.job, _vanished(status))
    return _in_order(list(statuses.values()))


def _vanished(status: JobStatus) -> JobStatus:
    if status.is_final:
        return status
    if status.state == "PENDING" and "_" in status.job:
        return dataclasses.replace(status, state="CANCELLED", reason="", exit_code=1)
    return dataclasses.replace(status, state="UNKNOWN", reason="")


def recent_statuses(directory: Path) -> list[JobStatus]:
    """All of the user's jobs that the controller has, and the last few that hpcdl submitted."""
    known = _from_controller([f"--user={os.getuid()}"])
    statuses = [
        _completed(each, record_of(JobId(each.job), [each], directory)) for each in known.values()
    ]
    listed = {name.partition("_")[0] for name in known}
    for number in remembered_jobs()[-_RECENT_JOBS:]:
        if number not in listed:
            statuses += status_of(JobId(number), directory)
    return _in_order(statuses)


def log_known_to_controller(job: JobId) -> str | None:
    found = _search_details(job, r"^ +StdOut=(.+)$")
    return found[1] if found else None


def _search_details(job: JobId, pattern: str) -> re.Match[str] | None:
    text = slurm.output_of(["scontrol", *job.cluster_option, "show", "job", job.number])
    return re.search(pattern, text, re.MULTILINE)


def _exit_code_in(ending: str) -> int:
    """Slurm writes CODE:SIGNAL."""
    code, signal = map(int, ending.split(":"))
    return code or (128 + signal if 0 < signal < 128 else 0)


def _from_controller(selection: list[str]) -> dict[str, JobStatus]:
    options = ["--noheader", "--all", "--array", "--states=all", "--format=%i|%T|%r|%M|%l|%D|%j"]
    statuses = {}
    for line in slurm.output_of(["squeue", *options, *selection]).splitlines():
        if re.match(rf"{_JOB}\|", line):
            job, state, reason, elapsed, limit, nodes, name = line.split("|", 6)
            reason = reason if state == "PENDING" and reason != "None" else ""
            statuses[job] = JobStatus(job, state, name, reason, elapsed, limit, nodes)
    return statuses


def _from_accounting(job: JobId) -> dict[str, JobStatus]:
    fields = "--format=JobID,State,ExitCode,Elapsed,Timelimit,NNodes,JobName"
    options = ["--noheader", "--parsable2", "--allocations", fields, f"--jobs={job.number}"]
    try:
        lines = slurm.output_of(["sacct", *job.cluster_option, *options]).splitlines()
    except ClusterError:
        return {}  # there is no database
    statuses = {}
    for line in lines:
        if re.match(rf"{_JOB}\|", line):
            number, state, ending, elapsed, limit, nodes, name = line.split("|", 6)
            code = _exit_code_in(ending)
            # As in "CANCELLED by 1000".
            state = state.partition(" ")[0]
            statuses[number] = JobStatus(number, state, name, "", elapsed, limit, nodes, code)
    return statuses


def _completed(
    status: JobStatus, record: JobRecord | None, cluster: str | None = None
) -> JobStatus:
    """Adds what squeue does not tell, mostly from the job's folder."""
    state, name, reason, log = status.state, status.name, status.reason, None
    code = status.exit_code or (record.exit_code() if record else None)
    if code is None and state == "FAILED":
        ending = _search_details(JobId(status.job, cluster), r" ExitCode=([0-9]+:[0-9]+)")
        code = _exit_code_in(ending[1]) if ending else None
    started = record.started() if record else []
    try:
        settings = record.settings() if record else None
    except ClusterError as error:
        # It must not hide the user's other jobs, or keep this one from being cancelled.
        settings, reason = None, reason or str(error)
    if settings:
        name = settings.name
        log = str(log_path(settings.directory, settings.directives, status.job, started))
    if state == "UNKNOWN" and record and record.was_cancelled():
        state = "CANCELLED"
    elif state == "UNKNOWN" and code is not None:
        state = "FAILED" if code else "COMPLETED"
    if not status.is_final or state == "UNKNOWN":
        code = None
    else:
        # A job that was cancelled or timed out can have the exit code 0.
        code = 0 if state == "COMPLETED" else code or 1
    return dataclasses.replace(
        status,
        state=state,
        name=name,
        reason=reason,
        exit_code=code,
        log=log,
        has_started=bool(started),
    )


def _in_order(statuses: list[JobStatus]) -> list[JobStatus]:
    return sorted(statuses, key=lambda status: [int(part) for part in status.job.split("_")])
