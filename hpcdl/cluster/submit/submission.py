"""Checks a job against the cluster and queues it."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.modules import lmod
from hpcdl.cluster.sites import survey
from hpcdl.cluster.slurm import commands, job_record
from hpcdl.cluster.slurm.commands import JobId, NoAnswerError
from hpcdl.cluster.slurm.job_listing import from_controller
from hpcdl.cluster.slurm.job_log import prepare_log_folder
from hpcdl.cluster.slurm.job_lookup import Lookup
from hpcdl.cluster.slurm.job_record import JobRecord, prepare_jobs_folder
from hpcdl.cluster.submit import limits
from hpcdl.cluster.submit.job import Job
from hpcdl.cluster.submit.script import batch_script

# A controller that has caught up with squeue may still be busy with the submission.
_LOOKUP_PAUSES_SECONDS = (0, 2, 4, 8, 16)
# Longer than the five minutes for which munge's signature on a request is valid.
_LOOKUP_PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class Submission:
    id: JobId
    record: JobRecord
    remarks: str


def estimate(job: Job) -> str:
    script = batch_script(job)
    _check_against_cluster(job, script)
    return commands.estimate(script, job.directives)


def submit(job: Job) -> Submission:
    script = batch_script(job)
    _check_against_cluster(job, script)
    prepare_log_folder(job.request.directory, job.directives)
    prepare_jobs_folder(job.jobs_folder)
    suffix = job_record.new_suffix()
    job_id, remarks = _queue(job, job_record.with_suffix(script, suffix), suffix)
    folder = job.jobs_folder / f"{job_id.number}.{suffix}"
    try:
        # Without the suffix, so that plain sbatch makes another job of it, with another folder.
        record = JobRecord.save(folder, job, script, job_id.cluster)
    except OSError as error:
        raise ClusterError(f"job {job_id} is queued, but was not recorded: {error}") from error
    record.remember()
    if not job_id.cluster:
        # The job is queued, and its id must still be printed.
        with contextlib.suppress(ClusterError, OSError):
            record.note_cluster(commands.output_of(["scontrol", "show", "config"]))
    return Submission(job_id, record, remarks)


def check_launcher(job: Job) -> None:
    if job.launcher.srun_plugin:
        commands.check_mpi_plugin(job.launcher.srun_plugin)
    if job.launcher.kind == "site" and not job.site.setup:
        path = lmod.environment_with(job.modules.added, os.environ).get("PATH")
        if not shutil.which(job.launcher.command[0], path=path):
            raise ClusterError(f"the site's launcher {job.launcher.command[0]} is not on the PATH")


def _queue(job: Job, script: bytes, suffix: str) -> tuple[JobId, str]:
    path = job.jobs_folder / job_record.submitted_name(suffix)
    try:
        path.touch(mode=0o600)
        path.write_bytes(script)
        return commands.submit(path, job.directives)
    except NoAnswerError as silence:
        with contextlib.suppress(ClusterError, KeyboardInterrupt):
            for seconds in _LOOKUP_PAUSES_SECONDS:
                time.sleep(seconds)
                if job_id := commands.patiently(
                    lambda: _queued_with(job, suffix), _LOOKUP_PATIENCE_SECONDS
                ):
                    return job_id, f"hpcdl: {silence}\nhpcdl: Slurm has queued the job all the same"
        raise ClusterError(
            f"{silence}\nThe job was not found in the queue, but may yet appear there. "
            "Look at hpcdl status before you submit it again."
        ) from None
    finally:
        path.unlink(missing_ok=True)


def _queued_with(job: Job, suffix: str) -> JobId | None:
    clusters = _clusters_of(job)
    for listing in from_controller(f"--user={os.getuid()}", clusters):
        if job_record.suffix_in(listing.command) == suffix:
            return JobId(commands.base_of(listing.job), listing.cluster if clusters else None)
    return None


def _clusters_of(job: Job) -> str | None:
    from_shell = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS")
    return job_record.clusters_in(job.directives) or from_shell


def _check_dependency(kind: str, job: JobId, directory: Path) -> None:
    """Slurm takes a job that its controller does not list for one that has ended as hoped."""
    if from_controller(f"--jobs={job.number}", job.cluster):
        return
    found = Lookup().by_number(job, directory)
    if found and not found.is_final:
        return  # on another cluster of the federation
    states = {status.state for status in found.statuses} if found else {"UNKNOWN"}
    if "UNKNOWN" in states:
        raise ClusterError(
            f"Slurm does not know job {job.number}, and would not wait for it; "
            "correct --dependency, or leave that job out if it has ended"
        )
    succeeded = states == {"COMPLETED"}
    if kind in (("afternotok",) if succeeded else ("afterok", "aftercorr")):
        raise ClusterError(
            f"the dependency {kind}:{job.number} can never be met: "
            f"that job has ended as {' and '.join(sorted(states))}"
        )


def _check_dependencies(job: Job) -> None:
    cluster = _clusters_of(job)
    if cluster and (cluster == "all" or "," in cluster):
        cluster = None  # which makes sense only in a federation, where any cluster can tell
    for kind, numbers in re.findall(r"(after\w*)(:[^,?]*)", job.request.dependency or ""):
        for number in re.findall(r":([0-9]+(?:_[0-9]+)?)", numbers):
            other = JobId(number, cluster)
            commands.patiently(partial(_check_dependency, kind, other, job.request.directory))


def _check_against_cluster(job: Job, script: bytes) -> None:
    """Many sites accept a job that is past a limit, and leave it pending for ever."""
    check_launcher(job)
    commands.check_switches(job.directives)
    _check_dependencies(job)
    try:
        partitions, default = commands.patiently(survey.partitions)
    except NoAnswerError as error:
        raise ClusterError(f"{error}; nothing was submitted") from None
    except ClusterError:
        return  # sbatch will say what is wrong
    try:
        limits.check({"partition": default, **job.directives}, job.shape, partitions, "Slurm")
    except ClusterError as excess:
        # A QOS can lift a limit, and a site can move a job elsewhere, so Slurm has to agree.
        try:
            commands.estimate(script, job.directives)
        except ClusterError as refusal:
            raise ClusterError(f"{excess}\n{refusal}") from None
