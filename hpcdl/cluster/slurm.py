"""Runs Slurm's commands and reads their answers."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from hpcdl.cluster.directives import Directives, as_arguments
from hpcdl.cluster.errors import ClusterError

_FINAL_STATES = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY"),
    *("NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE"),
)
_ALLOCATION_VARIABLE = re.compile(
    r"SLURM_(?!CONF|CLUSTERS$|JWT$)|SLURMD_|SRUN_|PMI_|PMIX_(?!MCA_)|OMPI_COMM_WORLD_|MPI_LOCAL"
)


@dataclass(frozen=True)
class JobId:
    number: str
    cluster: str | None = None

    def __str__(self) -> str:
        return f"{self.number};{self.cluster}" if self.cluster else self.number


@dataclass(frozen=True)
class JobState:
    name: str
    reason: str
    exit_code: int
    batch_host: str | None

    @property
    def is_final(self) -> bool:
        return self.name in _FINAL_STATES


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


def state_of(job: JobId) -> JobState | None:
    """None once the controller has forgotten the job. Needs no accounting database."""
    cluster = [f"--clusters={job.cluster}"] if job.cluster else []
    answer = _run(["scontrol", *cluster, "show", "job", job.number])
    if "Invalid job id" in answer.stderr:
        return None
    # Anchored to the starts of lines, because a job's name may hold any of these words.
    state = re.search(r"^ +JobState=(\S+) Reason=(\S+)", answer.stdout, re.MULTILINE)
    ending = re.search(r"^ +Requeue=.* ExitCode=(\d+):(\d+)", answer.stdout, re.MULTILINE)
    host = re.search(r"^ +BatchHost=(\S+)", answer.stdout, re.MULTILINE)
    if not (state and ending):
        raise ClusterError(f"scontrol did not describe job {job.number}: {_text_of(answer)}")
    code, signal = int(ending[1]), int(ending[2])
    exit_code = code or (128 + signal if 0 < signal < 128 else 0)
    return JobState(state[1], state[2], exit_code, host[1] if host else None)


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
    stdout, stderr = (stream.decode(errors="replace") for stream in (raw.stdout, raw.stderr))
    return subprocess.CompletedProcess(command, raw.returncode, stdout, stderr)


def _environment() -> dict[str, str]:
    """A job submitted from inside another must not inherit that one's sizes and bindings."""
    if "SLURM_JOB_ID" not in os.environ:
        return dict(os.environ)
    return {name: text for name, text in os.environ.items() if not _ALLOCATION_VARIABLE.match(name)}


def _text_of(answer: subprocess.CompletedProcess[str]) -> str:
    return (answer.stdout + answer.stderr).strip()
