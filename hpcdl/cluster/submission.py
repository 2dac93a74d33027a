"""Checks a job against the cluster and queues it."""

from __future__ import annotations

import os
import re
import shutil
from dataclasses import dataclass

import msgspec

from hpcdl.cluster import limits, lmod, site_survey, slurm
from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.job import Job
from hpcdl.cluster.job_log import prepare_log_folder
from hpcdl.cluster.job_record import JobRecord, prepare_jobs_folder
from hpcdl.cluster.script import batch_script


@dataclass(frozen=True)
class Submission:
    id: slurm.JobId
    remarks: str
    warnings: list[str]


def estimate(job: Job) -> str:
    script = batch_script(job)
    _check_against_cluster(job, script)
    return slurm.estimate(script, job.directives)


def submit(job: Job) -> Submission:
    script = batch_script(job)
    _check_against_cluster(job, script)
    prepare_log_folder(job.request.directory, job.directives)
    prepare_jobs_folder(job.jobs_folder)
    job_id, remarks = slurm.submit(script, job.directives)
    try:
        save_record(job, job_id.number, script).remember()
    except OSError as error:
        raise ClusterError(f"job {job_id} is queued, but was not recorded: {error}") from error
    return Submission(job_id, remarks, _dependency_warnings(job, job_id.cluster))


def save_record(job: Job, name: str, script: bytes) -> JobRecord:
    return JobRecord.save(job.jobs_folder / name, msgspec.to_builtins(job, enc_hook=str), script)


def check_launcher(job: Job) -> None:
    if job.launcher.srun_plugin:
        slurm.check_mpi_plugin(job.launcher.srun_plugin)
    if job.launcher.kind == "site" and not job.site.setup:
        path = lmod.environment_with(job.modules.added, os.environ).get("PATH")
        if not shutil.which(job.launcher.command[0], path=path):
            raise ClusterError(f"the site's launcher {job.launcher.command[0]} is not on the PATH")


def _dependency_warnings(job: Job, cluster: str | None) -> list[str]:
    """Slurm takes a job that it does not know, such as a mistyped one, for a finished one."""
    numbers = set(re.findall(r":([0-9]+)", job.request.dependency or ""))
    if not numbers or cluster:
        return []
    query = ["squeue", "-h", "--all", "--states=all", "-o%A %F", f"--jobs={','.join(numbers)}"]
    try:
        unknown = numbers - set(slurm.output_of(query).split())
    except ClusterError:
        return []  # the job is queued, and its id must still be printed
    return [
        f"Slurm does not know job {n}, so this one does not wait for it" for n in sorted(unknown)
    ]


def _check_against_cluster(job: Job, script: bytes) -> None:
    """Many sites accept a job that is past a limit, and leave it pending for ever."""
    check_launcher(job)
    try:
        partitions, default = site_survey.partitions()
    except ClusterError:
        return  # sbatch will say what is wrong
    try:
        limits.check({"partition": default, **job.directives}, job.shape, partitions, "Slurm")
    except ClusterError as excess:
        # A QOS can lift a limit, and a site can move a job elsewhere, so Slurm has to agree.
        try:
            slurm.estimate(script, job.directives)
        except ClusterError as refusal:
            raise ClusterError(f"{excess}\n{refusal}") from None
