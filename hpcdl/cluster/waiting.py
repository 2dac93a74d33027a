"""Follows a submitted job to its end."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import BinaryIO

from hpcdl.cluster import slurm
from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.job_log import LogFollower, log_path
from hpcdl.cluster.submission import Submission

_LOG_INTERVAL_SECONDS = 0.2
_LONGEST_QUERY_INTERVAL_SECONDS = 10
_CONTROLLER_PATIENCE_SECONDS = 600


def wait_for(submission: Submission, log: BinaryIO, report: Callable[[str], None]) -> int:
    """Copies the job's log to `log`, reports each change of state, and returns the exit code."""
    number = submission.id.number
    follower = LogFollower(log)
    started = time.monotonic()
    host = None
    reported = ""
    while (state := _patient_state_of(submission.id, report)) and not state.is_final:
        host = state.batch_host or host
        if (description := _describe(state)) != reported:
            report(f"job {number} is {description}")
            reported = description
        # Everyone shares the controller, so the longer a job lasts, the less often it is asked.
        now = time.monotonic()
        next_query = now + min((now - started) / 10, _LONGEST_QUERY_INTERVAL_SECONDS)
        while time.monotonic() < next_query:
            time.sleep(_LOG_INTERVAL_SECONDS)
            follower.copy_news(log_path(submission.job, number, host), submission.submitted_at)

    host = (state and state.batch_host) or host
    if host or state is None:
        follower.copy_news(log_path(submission.job, number, host))
    if state is None:
        return _recorded_exit_code(submission)
    # A job that was cancelled or timed out can have the exit code 0.
    exit_code = 0 if state.name == "COMPLETED" else state.exit_code or 1
    report(f"job {number} ended as {state.name}, exit code {exit_code}")
    return exit_code


def _describe(state: slurm.JobState) -> str:
    waits = state.name == "PENDING" and state.reason != "None"
    return f"{state.name} ({state.reason})" if waits else state.name


def _patient_state_of(job: slurm.JobId, report: Callable[[str], None]) -> slurm.JobState | None:
    """Jobs outlive a restart of the controller, and so does the wait."""
    deadline = time.monotonic() + _CONTROLLER_PATIENCE_SECONDS
    while True:
        try:
            return slurm.state_of(job)
        except ClusterError as error:
            if time.monotonic() > deadline:
                raise
            report(f"{error}; trying again")
            time.sleep(_LONGEST_QUERY_INTERVAL_SECONDS)


def _recorded_exit_code(submission: Submission) -> int:
    exit_code = submission.record.exit_code()
    if exit_code is None:
        raise ClusterError(f"Slurm has forgotten job {submission.id}, which left no exit code")
    return exit_code
