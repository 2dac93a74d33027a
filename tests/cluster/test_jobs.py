"""`hpcdl submit` on a real Slurm cluster, with programs that do not import hpcdl."""

import json
import signal
import subprocess
import sys

import pytest

from support import HPCDL, conda_prefix

# One of each kind of launcher: Slurm's, Hydra and Open MPI's.
each_launcher = pytest.mark.parametrize(
    ("launcher", "mpi"), [("srun", "mvapich"), ("mpiexec", "mvapich"), ("mpiexec", "openmpi")]
)
AWKWARD = [
    *(
        "",
        " a  b ",
        "it's",
        '{"k": "$HOME"}',
        "`id`;*",
        "#x%j,y",
        "é\u2019\udcff",
        "a\\",
        ":",
        "-n",
    ),
    "x\r\nEND_OF_WRAPPER\n#SBATCH --hold\n",
]
REPORT = """
import json, os, socket, sys
report = dict(os.environ, argv=sys.argv[1:], cwd=os.getcwd(), prefix=sys.prefix)
with open(f"{socket.gethostname()}-{os.getpid()}.json", "w") as file:
    json.dump(report, file)
"""


def reports(directory):
    return [json.loads(path.read_text()) for path in sorted(directory.glob("node*.json"))]


@each_launcher
def test_ranks_get_their_arguments_and_environment(cluster, launcher, mpi):
    cluster.directory /= 'it\'s 100%j "$here" é'
    cluster.directory.mkdir()
    home = conda_prefix(mpi)
    name = 'a "b" #c \\ d'
    cluster.submit(
        *("-N2", "--gpus-per-node=2", "-c2", "-J", name, "--wait"),
        *("--launcher", launcher, "--mpi-home", home),
        *(f"--env=V{index}={value}" for index, value in enumerate(AWKWARD)),
        *("--", "python", "-c", REPORT, *AWKWARD),
        NCCL_DEBUG="INFO",
        V1="loses to --env",
    )
    expected = {
        "argv": AWKWARD,
        "cwd": str(cluster.directory),
        "prefix": sys.prefix,
        "NCCL_DEBUG": "INFO",
        "HPCDL_MPI_HOME": str(home),
        "OMP_NUM_THREADS": "2",
        "PYTHONUNBUFFERED": "1",
        "SLURM_CPUS_PER_TASK": "2",
        "SLURM_JOB_NAME": name,
        **{f"V{index}": value for index, value in enumerate(AWKWARD)},
    }
    received = [{key: rank.get(key) for key in expected} for rank in reports(cluster.directory)]
    assert received == [expected] * 4


@each_launcher
def test_a_failed_rank_ends_the_job_with_its_exit_code(cluster, launcher, mpi):
    # The others would sleep past the test's timeout.
    program = """
        [[ ${OMPI_COMM_WORLD_RANK:-$PMI_RANK} == 2 ]] || exec sleep 1000
        echo "the cause" >&2; exit 7
    """
    result = cluster.submit(
        *("-N2", "--ntasks-per-node=2", "--launcher", launcher, "--mpi-home", conda_prefix(mpi)),
        *("--wait", "--", "bash", "-c", program),
        status=7,
    )
    assert "the cause" in result.stdout
    assert "rank 2 on node2 failed with exit code 7" in result.stdout


@pytest.mark.parametrize(("variables", "threads"), [({}, "2"), ({"OMP_NUM_THREADS": 3}, "3")])
def test_ranks_share_the_cpus_unless_told_otherwise(cluster, variables, threads):
    options = ("--ntasks-per-node=2", "--sbatch=--exclusive", "--wait")
    cluster.submit(*options, "python", "-c", REPORT, **variables)
    assert [rank["OMP_NUM_THREADS"] for rank in reports(cluster.directory)] == [threads] * 2


def test_the_kept_script_runs_again_under_plain_sbatch(cluster):
    name = 'a "b" #c \\ d'
    job = cluster.submit("--parsable", "--wait", "-J", name, "python", "-c", REPORT).stdout.strip()
    folder = cluster.directory / ".hpcdl" / "jobs" / job
    assert json.loads((folder / "job.json").read_text())["format"] == 1
    assert folder.stat().st_mode & 0o077 == 0
    cluster.run("sbatch", "--export=NONE", folder / "job.sbatch")
    # sbatch --wait would sleep for ten seconds.
    cluster.run("bash", "-c", "while [[ $(squeue -h) ]]; do sleep 0.2; done")
    ranks = reports(cluster.directory)
    assert [(rank["prefix"], rank["SLURM_JOB_NAME"]) for rank in ranks] == [(sys.prefix, name)] * 2


def test_flags_beat_stray_slurm_variables(cluster):
    cluster.submit(
        *("-p", "gpu", "--wait", "python", "-c", REPORT),
        SBATCH_PARTITION="cpu",
        # As if submitted from inside another job.
        SLURM_JOB_ID=999,
        SLURM_MEM_PER_CPU=99999,
    )
    [rank] = reports(cluster.directory)
    assert rank["SLURM_JOB_PARTITION"] == "gpu" and "SLURM_MEM_PER_CPU" not in rank


def test_wait_streams_a_log_from_a_new_folder(cluster):
    options = ("--parsable", "--wait", "-J", "run", "-o", "logs/%x/%N %4j%%.out")
    job, line = cluster.submit(*options, "echo", "hello").stdout.splitlines()
    [log] = (cluster.directory / "logs" / "run").iterdir()
    assert line == "hello" and log.name.endswith(f" {job:0>4}%.out")


def test_wait_does_not_replay_an_earlier_log(cluster):
    (cluster.directory / "train.log").write_text("an earlier job's long output\n")
    output = cluster.submit("--parsable", "--wait", "-o", "train.log", "echo", "new").stdout
    assert output.splitlines()[1:] == ["new"]


@pytest.mark.parametrize("ending", ["scancel", "ctrl-c"])
def test_wait_streams_while_the_job_runs(cluster, ending):
    command = [*HPCDL, "submit", "--parsable", "--wait", "bash", "-c", "echo up; exec sleep 1000"]
    with subprocess.Popen(
        command,
        cwd=cluster.directory,
        env=cluster.variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A test run in the background would pass on an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as waiter:
        try:
            job = waiter.stdout.readline().strip()
            assert waiter.stdout.readline() == "up\n"
            if ending == "scancel":
                cluster.run("scancel", job)
                assert "CANCELLED" in waiter.communicate(timeout=60)[1]
                assert waiter.returncode != 0
            else:
                waiter.send_signal(signal.SIGINT)
                assert f"scancel {job}" in waiter.communicate(timeout=60)[1]
                assert cluster.run("squeue", "-h", "-o%T", "-j", job).stdout == "RUNNING\n"
        finally:
            waiter.kill()


def test_modules_are_loaded_in_the_job_and_can_bring_the_mpi(cluster):
    home = conda_prefix("openmpi")
    (cluster.directory / "site-mpi.lua").write_text(
        f'prepend_path("PATH", "{home}/bin")\nsetenv("FROM_MODULE", "yes")\n'
    )
    submit = ('module use "$PWD"; "$@"', *HPCDL, "submit", "--wait")
    cluster.with_lmod(*submit, "--module=site-mpi", "python", "-c", REPORT)
    [rank] = reports(cluster.directory)
    assert (rank["FROM_MODULE"], rank["HPCDL_MPI_HOME"]) == ("yes", str(home))
    refusal = cluster.with_lmod(*submit, "--module=absent", "true", status=1)
    assert "cannot load module 'absent'" in refusal.stderr and not refusal.stdout


def test_test_only_queues_nothing(cluster):
    assert "to start at" in cluster.submit("--test-only", "-N2", "true").stdout
    assert not list(cluster.directory.iterdir())


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--partition=absent", "invalid partition"),
        ("--nodes=3", "Slurm refused the job"),
        ("--output=%j/log", "cannot be created in advance"),
        ("--output=.", "names the directory"),
    ],
)
def test_a_job_that_cannot_run_is_refused(cluster, option, cause):
    result = cluster.submit(option, "true", status=1)
    assert cause in result.stderr and not result.stdout


def test_a_plugin_that_slurm_lacks_is_refused(cluster, tmp_path):
    stacks = tmp_path / "stacks.toml"
    stacks.write_text('[mpich]\nsrun_mpi = "pmix_v1"\n')
    options = ("--mpi-home", conda_prefix("mpich"))
    result = cluster.submit(*options, "true", HPCDL_MPI_STACKS=stacks, status=1)
    assert "use --launcher mpiexec" in result.stderr
