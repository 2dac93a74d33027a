"""Runs Slurm's commands and reads their answers."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from hpcdl.cluster.directives import Directives, as_arguments
from hpcdl.cluster.errors import ClusterError

_ALLOCATION_VARIABLE = re.compile(
    r"SLURM_(?!CONF|CLUSTERS$|JWT$)|SLURMD_|SRUN_|PMI_|PMIX_(?!MCA_)|(OMPI|MV2|MVP)_COMM_WORLD_"
    r"|MPI_LOCAL|MPI(SPAWN|RUN)_|TORCHELASTIC_|HPCDL_((WARNING|VICTIM)_FILE|JOB_RANK)$"
    r"|(LOCAL_)?(RANK|WORLD_SIZE)$"
)
# These would drop the job's environment, or change what squeue and scancel select.
_MISLEADING_VARIABLE = re.compile(r"SBATCH_(EXPORT|WAIT|ARRAY_INX)$|SQUEUE_|SINFO_|SCANCEL_")


@dataclass(frozen=True)
class JobId:
    number: str
    """Such as 123, or 123_4 for a task of an array."""
    cluster: str | None = None

    @classmethod
    def parse(cls, text: str) -> JobId:
        match = re.fullmatch(r"([0-9]+(?:_[0-9]+)?)(?:;([\w.-]+))?", text.strip())
        if not match:
            raise ClusterError(f"{text!r} is not a job id, such as 123 or 123_4")
        return cls(match[1], match[2])

    @property
    def cluster_option(self) -> list[str]:
        return [f"--clusters={self.cluster}"] if self.cluster else []

    def __str__(self) -> str:
        return f"{self.number};{self.cluster}" if self.cluster else self.number


def submit(script: bytes, directives: Directives) -> tuple[JobId, str]:
    """The new job, and any remarks that sbatch made."""
    answer = _sbatch("--parsable", script, directives)
    # Some sites print a banner on stdout first.
    ids = re.findall(r"^([0-9]+)(?:;(\S+))?$", answer.stdout, re.MULTILINE)
    if not ids:
        raise ClusterError(f"sbatch gave no job id, so look at squeue:\n{_text_of(answer)}")
    number, cluster = ids[-1]
    return JobId(number, cluster or None), answer.stderr.strip()


def estimate(script: bytes, directives: Directives) -> str:
    """When and where Slurm would start the job."""
    return _text_of(_sbatch("--test-only", script, directives))


def check_mpi_plugin(plugin: str) -> None:
    answer = _run(["srun", "--mpi=list"])
    if answer.returncode == 0 and plugin not in re.findall(r"\w+", _text_of(answer)):
        raise ClusterError(
            f"this MPI needs srun --mpi={plugin}, which this Slurm lacks (see srun --mpi=list); "
            "use --launcher mpiexec"
        )


def cancel(job: JobId) -> None:
    output_of(["scancel", *job.cluster_option, job.number])


def output_of(command: Sequence[str]) -> str:
    """Empty if the controller does not know the job that the command asks about."""
    answer = _run(command)
    if answer.returncode != 0 and "Invalid job id" not in answer.stderr:
        raise ClusterError(f"{command[0]} failed: {_text_of(answer)}")
    return answer.stdout


def _sbatch(mode: str, script: bytes, directives: Directives) -> subprocess.CompletedProcess[str]:
    # The directives are repeated as arguments, or a stray SBATCH_PARTITION would beat them.
    answer = _run(["sbatch", mode, *as_arguments(directives)], script)
    if answer.returncode != 0:
        raise ClusterError(f"Slurm refused the job:\n{_text_of(answer)}")
    return answer


def _run(command: Sequence[str], stdin: bytes = b"") -> subprocess.CompletedProcess[str]:
    try:
        raw = subprocess.run(command, input=stdin, env=_environment(), capture_output=True)
    except FileNotFoundError:
        raise ClusterError(
            f"{command[0]} is not on the PATH, so this is no Slurm login node; "
            "--dry-run prints the batch script, and hpcdl run starts ranks on this host"
        ) from None
    stdout, stderr = os.fsdecode(raw.stdout), raw.stderr.decode(errors="replace")
    return subprocess.CompletedProcess(command, raw.returncode, stdout, stderr)


def _environment() -> dict[str, str]:
    """A job submitted from inside another must not inherit that one's sizes and bindings."""
    in_job = "SLURM_JOB_ID" in os.environ
    inherited = dict(os.environ)
    if "HPCDL_JOB_RANK" in inherited:  # or the new job would resume from this rank's state
        inherited.pop("HPCDL_ELASTIC_CHECKPOINT", None)
    return {
        name: text
        for name, text in inherited.items()
        if not (_MISLEADING_VARIABLE.match(name) or (in_job and _ALLOCATION_VARIABLE.match(name)))
    }


def _text_of(answer: subprocess.CompletedProcess[str]) -> str:
    return (answer.stdout + answer.stderr).strip()
