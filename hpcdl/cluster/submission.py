"""Checks a job against the cluster and queues it."""

from __future__ import annotations

import time
from dataclasses import dataclass

from hpcdl.cluster import slurm
from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.job import Job
from hpcdl.cluster.job_log import prepare_log_folder
from hpcdl.cluster.job_record import JobRecord, prepare_records
from hpcdl.cluster.script import batch_script


@dataclass(frozen=True)
class Submission:
    job: Job
    id: slurm.JobId
    record: JobRecord
    submitted_at: float
    remarks: str


def estimate(job: Job) -> str:
    _check_launcher(job)
    return slurm.estimate(batch_script(job), job.directives)


def submit(job: Job) -> Submission:
    _check_launcher(job)
    prepare_log_folder(job)
    prepare_records(job.request.directory)
    script = batch_script(job)
    submitted_at = time.time()
    job_id, remarks = slurm.submit(script, job.directives)
    try:
        record = JobRecord.save(job_id.number, job, script)
    except OSError as error:
        raise ClusterError(f"job {job_id} is queued, but was not recorded: {error}") from error
    return Submission(job, job_id, record, submitted_at, remarks)


def _check_launcher(job: Job) -> None:
    if job.launcher.srun_plugin:
        slurm.check_mpi_plugin(job.launcher.srun_plugin)
