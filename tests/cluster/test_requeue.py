"""Jobs that outlive a warning, on a real Slurm cluster."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow
TRAIN = ("python", Path(__file__).with_name("train.py"))


def saves(log):
    """The run and the step of each rank's save."""
    return [tuple(map(int, found)) for found in re.findall(r"run (\d+) saved at step (\d+)", log)]


def submit_dawdler(shell, *options, program=(*TRAIN, "--stops=1", "--steps=200")):
    job = shell.submit("--requeue", "--parsable", "-o", "log", *options, *program).stdout.strip()
    log = shell.directory / "log"
    shell.wait_until(lambda: log.exists() and "dawdling" in log.read_text())
    return job


def test_two_requeues_end_with_the_weights_of_an_unbroken_run(cluster, launchers):
    def check(shell, name, options):
        flags = ["--ddp"] if name == "torchrun" else []
        unbroken = shell.inside("unbroken")
        unbroken.hpcdl("run", "-np", "2", sys.executable, TRAIN[1], *flags)
        command = (*TRAIN, *flags, "--stops=2", "--warn")
        shell.submit("-N2", *options, "--requeue", "-o", "log", "--wait", *command)
        log = (shell.directory / "log").read_text()
        first, also_first, second, also_second = saves(log)
        assert (first, second) == (also_first, also_second) and (first[0], second[0]) == (0, 1)
        assert log.count("hpcdl: requeueing") == 2
        weights = [np.load(each.directory / "weights.npy") for each in (shell, unbroken)]
        np.testing.assert_array_equal(*weights)

    cluster.for_each(launchers, check)


def test_what_does_and_does_not_requeue(cluster):
    def time_limit(shell):
        options = ("-t1", "--warn-before=55", "--max-restarts=1", "--requeue", "--wait")
        log = shell.submit(*options, *TRAIN, "--stops=9", "--steps=200", status=75).stdout
        assert [run for run, _ in saves(log)] == [0, 1]
        assert "not requeued: --max-restarts is 1" in log

    def cancelled(shell):
        job = submit_dawdler(shell)
        shell.hpcdl("cancel", job)
        log = shell.hpcdl("logs", "-f", job, status=None).stdout
        assert shell.status(job)[0]["state"] == "CANCELLED" and "requeueing" not in log

    def finished_after_the_warning(shell):
        warn = "scancel --batch --signal=USR1 $SLURM_JOB_ID; sleep 2; echo finished"
        assert shell.submit("--requeue", "--wait", "bash", "-c", warn).stdout.count("finished") == 1

    def failed_while_saving(shell):
        program = (
            "import hpcdl, os, time\n"
            "os.system('scancel --batch --signal=USR1 $SLURM_JOB_ID')\n"
            "while not hpcdl.preempted(): time.sleep(0.1)\n"
            "exit(3)"
        )
        log = shell.submit("--requeue", "--wait", "python", "-c", program, status=3).stdout
        assert "requeueing" not in log

    def array_task(shell):
        command = (*TRAIN, "--stops=1", "--warn")
        log = shell.submit("--array=4", "--requeue", "--wait", *command).stdout
        assert len(saves(log)) == 1 and (shell.directory / "weights.npy").exists()

    cases = (time_limit, cancelled, finished_after_the_warning, failed_while_saving, array_task)
    cluster.for_each({case.__name__: case for case in cases}, lambda shell, _, case: case(shell))


def test_preempted_jobs_save_and_run_again(cluster, launchers):
    saves_state = (
        "import hpcdl, time\n"
        "hpcdl.init()\n"
        "if hpcdl.load_checkpoint('checkpoint'): print('resumed'); exit()\n"
        "while not hpcdl.preempted(): print('dawdling'); time.sleep(0.2)\n"
        "hpcdl.save_checkpoint(True, 'checkpoint'); print('saved')"
    )
    never_asks = "[[ ! $SLURM_RESTART_COUNT ]] || exec echo resumed; echo dawdling; exec sleep 999"
    # Together they fill the cluster.
    jobs = {name: ("-N2", *launchers[name]) for name in ("srun", "mpiexec", "mpirun_rsh")}
    jobs["torchrun"] = ("--sbatch=--nodelist=node1", "--launcher=torchrun")
    jobs["never_asks"] = ("--sbatch=--nodelist=node2",)
    numbers = {}

    def start(shell, name, options):
        program = (
            ("bash", "-c", never_asks) if name == "never_asks" else ("python", "-c", saves_state)
        )
        numbers[name] = submit_dawdler(shell, "-p", "spare", *options, program=program)

    cluster.for_each(jobs, start)
    cluster.submit("-N2", "--sbatch=--exclusive", "--wait", "true")
    for name, job in numbers.items():
        log = cluster.hpcdl("logs", "-f", job).stdout
        assert "resumed" in log and ("saved" in log or name == "never_asks"), log
        # Slurm itself would requeue it only at the end of the grace time.
        assert log.count("hpcdl: requeueing") == 1, log
