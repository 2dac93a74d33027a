"""Runs a job's batch script at once, in an allocation that the user already holds."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.request import JobRequest
from hpcdl.cluster.sites.profiles import load_site
from hpcdl.cluster.slurm import commands
from hpcdl.cluster.slurm.directives import counts_in, gpus_in_gres
from hpcdl.cluster.slurm.job_record import JobRecord, new_suffix, prepare_jobs_folder, with_suffix
from hpcdl.cluster.submit.job import Job
from hpcdl.cluster.submit.script import batch_script
from hpcdl.cluster.submit.submission import check_launcher
from hpcdl.system import ancestry
from hpcdl.system.launcher_variables import OF_STEP, without


def request_in_allocation(ranks: int | None, shell: Mapping[str, str], **fields: Any) -> JobRequest:
    """Its size is `ranks`, else the allocation's tasks, else its GPUs, else its nodes."""
    nodes = int(shell.get("SLURM_JOB_NUM_NODES", "1"))
    gpus = _gpus_per_node(fields.get("site"), shell)
    # `srun --pty` counts its own shell as the one task.
    tasks = int(shell.get("SLURM_NTASKS", "0"))
    tasks = 0 if ancestry.is_in_pty_shell(shell) and tasks <= nodes else tasks
    total = ranks or tasks or nodes * (gpus or 1)
    if total % nodes and total != tasks:
        raise ClusterError(f"{total} ranks do not divide among the allocation's {nodes} nodes")
    cpus = shell.get("SLURM_CPUS_PER_TASK") if total == tasks else None
    return JobRequest(
        directory=Path.cwd(),
        nodes=nodes,
        ntasks_per_node=None if total % nodes else total // nodes,
        sbatch=(f"--ntasks={total}",) if total % nodes else (),
        gpus_per_node=str(gpus) if gpus else None,
        cpus_per_task=int(cpus) if cpus else None,
        run_number=os.getpid(),
        **fields,
    )


def run_in_allocation(job: Job, shell: Mapping[str, str]) -> NoReturn:
    check_launcher(job)
    prepare_jobs_folder(job.jobs_folder)
    suffix = new_suffix()
    folder = job.jobs_folder / f"{shell['SLURM_JOB_ID']}.{job.request.run_number}.{suffix}"
    JobRecord.save(folder, job, with_suffix(batch_script(job), suffix))
    os.execve("/bin/bash", ["bash", str(folder / "job.sbatch")], _as_in_batch_job(job, shell))


def _gpus_per_node(site_choice: str | None, shell: Mapping[str, str]) -> int:
    job, nodes = shell["SLURM_JOB_ID"], int(shell.get("SLURM_JOB_NUM_NODES", "1"))
    if total := shell.get("SLURM_GPUS"):
        return gpus_in_gres(f"gpu:{total}") // nodes
    asked = shell.get("SLURM_GPUS_PER_TASK")  # Slurm 25.11 has only the other
    if per_task := gpus_in_gres(f"gpu:{asked}" if asked else shell.get("SLURM_TRES_PER_TASK", "")):
        return per_task * int(shell.get("SLURM_NTASKS", nodes)) // nodes
    # No variable reports --gres.
    command = ["squeue", "--noheader", f"--jobs={job}", "--format=%T %b"]
    gres = commands.patiently(lambda: commands.output_of(command)).split()
    if "RUNNING" not in gres:
        raise ClusterError(f"this shell's allocation, job {job}, has ended; leave the shell")
    site = load_site(site_choice, Path.cwd(), shell).site
    partition = site.partitions.get(shell.get("SLURM_JOB_PARTITION", ""))
    if site.gpu_request == "none" and partition:
        return max(partition.gpus_per_node, 0)
    return gpus_in_gres(gres[-1])


def _as_in_batch_job(job: Job, shell: Mapping[str, str]) -> dict[str, str]:
    """Launchers take their size from these variables."""
    environment = without(shell, OF_STEP)  # which the shell of `srun --pty bash` has
    if "SLURM_STEP_ID" in shell:
        environment["SLURM_OVERLAP"] = "1"  # the shell's own step holds the CPUs
    per_node = job.directives.get("ntasks-per-node")
    if per_node is None:
        return environment
    nodes, tasks = int(shell.get("SLURM_JOB_NUM_NODES", "1")), int(per_node)
    if str(nodes * tasks) != shell.get("SLURM_NTASKS"):
        for name in ("SLURM_CPUS_PER_TASK", "SLURM_TRES_PER_TASK"):
            environment.pop(name, None)
    if tasks > min(counts_in(shell.get("SLURM_JOB_CPUS_PER_NODE", "1"))):
        environment["SLURM_OVERCOMMIT"] = "1"
    return environment | {
        "SLURM_NTASKS": str(nodes * tasks),
        "SLURM_NPROCS": str(nodes * tasks),
        "SLURM_NTASKS_PER_NODE": per_node,
        "SLURM_TASKS_PER_NODE": f"{tasks}(x{nodes})" if nodes > 1 else per_node,
    }
