"""Renders a job's batch script, which holds its per-rank wrapper."""

from __future__ import annotations

import os

from hpcdl import __version__
from hpcdl.cluster import job_record
from hpcdl.cluster.job import Job
from hpcdl.cluster.templates import render


def batch_script(job: Job) -> bytes:
    """Bytes, since paths and arguments need not be valid text."""
    text = render(
        "slurm_templates",
        "job.sbatch.j2",
        job=job,
        version=__version__,
        records=job_record.records_in(job.request.directory),
        exit_code_file=job_record.EXIT_CODE_FILE,
    )
    return os.fsencode(text)
