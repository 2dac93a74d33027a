"""Jobs that fail for real on the cluster, and what `hpcdl doctor` then says first."""

import re
import sys
import tarfile

from hpcdl.cluster.slurm.job_record import JobRecord

from support import conda_prefix
from support.slurm import ON_RANK, on_lab

SCRIPT = ON_RANK / "fail.py"
STALL_LIMITS = ("--env=HPCDL_STALL_WARNING_SECONDS=2", "--env=HPCDL_STALL_SHUTDOWN_SECONDS=4")


def at(source):
    lines = SCRIPT.read_text().splitlines()
    return rf"\(at \S+/fail\.py:{next(n for n, line in enumerate(lines, 1) if source in line)}\)"


def submit(shell, how, *options, launcher="srun", ranks_per_node=1):
    mpi = conda_prefix("openmpi" if launcher == "mpirun" else "mvapich")
    shape = ("-N2", f"--ntasks-per-node={ranks_per_node}", "--output=job.log", "--parsable")
    choice = (f"--launcher={launcher}", f"--mpi-home={mpi}")
    return shell.submit(*shape, *choice, *options, "--", sys.executable, SCRIPT, how).stdout.strip()


def wait_for_the_end(shell, job):
    # squeue lists a job until all its processes have gone.
    shell.wait_until(lambda: not shell.run("squeue", "--noheader", f"--jobs={job}").stdout)


def expect(shell, job, first_line, status=1):
    """With Slurm's help, and from the log alone."""
    wait_for_the_end(shell, job)
    for arguments in (("--job", job), ("job.log",)):
        result = shell.hpcdl("doctor", *arguments, status=None)
        seen = result.stdout + result.stderr + (shell.directory / "job.log").read_text()
        assert re.fullmatch(first_line, result.stdout.partition("\n")[0]), seen
        assert result.returncode == status, seen


def reaches_the_time_limit(shell):
    job = submit(shell, "endless", "--time=10")
    shell.wait_until((shell.directory / "started").exists)
    shell.reach_time_limit(job)
    expect(shell, job, "error: the job reached its time limit")


def raises(shell):
    job = submit(shell, "raises", ranks_per_node=2)
    line = at('int("no number")')
    expect(shell, job, rf"error: rank 1 on node1 raised ValueError: invalid literal .* {line}")


def segfaults(shell):
    job = submit(shell, "segfaults", launcher="mpiexec")
    expect(shell, job, rf"error: rank 1 on node2 crashed with SIGSEGV {at('string_at')}")


def is_killed(shell):
    job = submit(shell, "killed", launcher="mpirun")
    expect(shell, job, "error: rank 1 on node2 was killed by SIGKILL")


def is_stopped(shell):
    job = submit(shell, "stopped", *STALL_LIMITS)
    expect(shell, job, "error: rank 1 on node2 stopped answering, and allreduce 'loss' waited .*")


def skips_a_collective(shell):
    job = submit(shell, "skips", *STALL_LIMITS)
    expect(shell, job, r"error: the ranks diverged: rank 1 on node2 did not call allreduce .*")


def is_slow(shell):
    job = submit(shell, "slow", STALL_LIMITS[0])
    place = f"({at('time.sleep(0.1)')}|{at('has waited')})"
    line = rf"warning: rank 1 on node2 was slow: .* 'loss' .* {place}; then the job went on"
    expect(shell, job, line, status=3)


def has_the_wrong_mpi_plugin(shell):
    command = f"srun --mpi=pmix {sys.executable} {SCRIPT} well"
    options = ("--parsable", "-N2", "--output=out.log", "--error=job.log", f"--wrap={command}")
    job = shell.run("sbatch", *options, HPCDL_MPI_HOME=conda_prefix("mvapich")).stdout.strip()
    expect(shell, job, "error: srun had the wrong --mpi= .* which needs --mpi=pmi2.*")


def misses_a_module(shell):
    # Submitting checks the modules, so this one vanishes while the job waits.
    module = shell.directory / "modules" / "data" / "1.0.lua"
    module.parent.mkdir(parents=True)
    module.touch()
    options = ("--parsable", "--output=job.log", "--module=data/1.0", "--sbatch=--hold")
    command = (sys.executable, "-m", "hpcdl", "submit", *options, "--", "true")
    job = shell.with_lmod('module use modules; "$@"', *command).stdout.strip()
    module.unlink()
    shell.run("scontrol", "release", job)
    expect(shell, job, "error: the module data/1.0 does not exist where the job ran")


def has_the_number_of_another_cluster_s_job(shell):
    options = ("--parsable", "--output=job.log", "--wrap=echo 'ERROR: no data'; exit 1")
    job = shell.run("sbatch", *options).stdout.strip()
    stale = shell.directory / ".hpcdl" / "jobs" / job
    stale.parent.mkdir(parents=True)
    directives = {"job-name": "other", "output": "other.log"}
    settings = {"request": {"directory": "/elsewhere"}, "directives": directives}
    JobRecord.save(stale, settings, b"echo another job")
    expect(shell, job, "error: no rule knows this failure; its first error is: ERROR: no data")
    shell.hpcdl("doctor", "--job", job, "--bundle=all.tar.gz", status=1)
    with tarfile.open(shell.directory / "all.tar.gz") as archive:
        assert b"exit 1" in archive.extractfile("hpcdl-bundle/job/job.sbatch").read()


def fails_in_part_of_an_array(shell):
    secret = "correct horse battery"
    command = ("bash", "-c", 'echo "$PHRASE"; exit $((SLURM_ARRAY_TASK_ID ? 7 : 0))')
    options = ("--parsable", "--array=0-1", f"--env=PHRASE={secret}")
    job = shell.submit(*options, "--", *command).stdout.strip()
    wait_for_the_end(shell, job)
    text = shell.hpcdl("doctor", "--job", job, "--bundle=all.tar.gz", status=1).stdout
    assert re.match(rf"error: task {job}_1: rank 0 on node\d exited with code 7", text), text
    with tarfile.open(shell.directory / "all.tar.gz") as archive:
        files = {entry.name: archive.extractfile(entry).read().decode() for entry in archive}
    assert "export PHRASE=" in files["hpcdl-bundle/job/job.sbatch"]
    assert not [name for name, text in files.items() if secret in text]
    healthy = shell.hpcdl("doctor", "--job", f"{job}_0").stdout
    assert healthy == f"No problem found in job {job}_0, which is COMPLETED.\n"


@on_lab()
def test_the_first_line_names_the_true_cause(cluster):
    cluster.side_by_side(
        *(reaches_the_time_limit, raises, segfaults, is_killed, is_stopped, skips_a_collective),
        *(is_slow, has_the_wrong_mpi_plugin, misses_a_module, fails_in_part_of_an_array),
        has_the_number_of_another_cluster_s_job,
    )
