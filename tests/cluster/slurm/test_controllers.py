"""The job commands on two clusters with a database, whose daemons stall, stop and forget."""

import contextlib
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor

from support import HPCDL
from support.slurm import SLURM_LAB, Cluster, on_lab, running_lab

UNTIL_GO = "until [ -e go ]; do sleep 0.1; done"


def submit(shell, *arguments, **options):
    return shell.submit("--parsable", *arguments, **options).stdout.strip()


def sbatch(shell, *arguments, **options):
    return shell.run("sbatch", "--parsable", *arguments, **options).stdout.strip()


def next_number(shell):
    job = sbatch(shell, "--hold", "--wrap=true")
    shell.run("scancel", job)
    return int(job) + 1


def skip_to(shell, number):
    while next_number(shell) < number:
        pass


def endings(shell, job):
    return {each["job"]: (each["state"], each["exit_code"]) for each in shell.status(job)}


def all_endings(shell, jobs):
    with ThreadPoolExecutor() as pool:
        return dict(zip(jobs, pool.map(lambda job: endings(shell, job), jobs)))


def wait_until_accounted(shell, *jobs):
    def have_ended():
        rows = shell.run("sacct", "-nPX", "-oJobID,End", f"--jobs={','.join(jobs)}").stdout
        return "Unknown" not in rows and set(jobs) <= set(re.findall(r"(?m)^[0-9]+", rows))

    shell.wait_until(lambda: not shell.run("squeue", "-h", "-j", ",".join(jobs)).stdout)
    shell.wait_until(have_ended)


def wrap(shell, tool, before):
    """Puts a script in front of one of Slurm's commands."""
    real = shell.run("bash", "-c", f"command -v {tool}").stdout.strip()
    (shell.directory / tool).write_text(f'#!/bin/bash\n{before}\nexec {real} "$@"\n')
    (shell.directory / tool).chmod(0o755)
    return f"{shell.directory}:{shell.variables['PATH']}"


@contextlib.contextmanager
def started(shell, *arguments, **variables):
    """Yields an hpcdl command that runs meanwhile."""
    with subprocess.Popen(
        ["timeout", "200", *HPCDL, *arguments],
        cwd=shell.directory,
        env=shell.variables | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def read_until(stream, text):
    assert any(text in line for line in stream), f"never said {text!r}"


@on_lab(accounting=True)
def test_a_job_that_was_sent_to_another_cluster(shell):
    other = shell.other
    number = max(map(next_number, (shell, other))) + 1
    for each in (shell, other):
        skip_to(each, number)
    assert (
        submit(shell, "--sbatch=--clusters=other", "--sbatch=--hold", "true") == f"{number};other"
    )
    [status] = shell.status(str(number))
    assert (status["state"], status["cluster"]) == ("PENDING", "other")

    assert submit(shell, "--sbatch=--hold", "true") == str(number)
    refusal = shell.hpcdl("cancel", str(number), status=1).stderr
    assert f"'{number};lab' or '{number};other'" in refusal
    shell.hpcdl("cancel", f"{number};lab")
    assert other.run("squeue", "-h", "-o%T").stdout == "PENDING\n"
    assert shell.hpcdl("cancel", str(number)).stdout == f"Cancelled job {number}\n"
    assert not other.run("squeue", "-h").stdout

    # This one is known here by its folder alone, which says nothing of an end.
    job = submit(other, "--sbatch=--hold", "-J", "far", "true")
    refusal = shell.hpcdl("cancel", job, status=1).stderr
    assert "UNKNOWN (submitted on another cluster, other)" in refusal


@on_lab(accounting=True)
def test_two_clusters_of_one_name_share_a_home_and_a_job_number(twin):
    with running_lab() as lab:
        share_a_job_number(Cluster.logged_in(twin, lab), twin)


def share_a_job_number(cluster, twin):
    controller = twin.controller
    skip_to(cluster, next_number(twin))  # past the numbers that the database has
    number = next_number(cluster)
    controller.forget_jobs(next_number=number)
    # The one that fails has left its exit code before the other one ends.
    program = (
        "bash",
        "-c",
        'echo "$WHO"; [[ $WHO == twin ]] || exit 7; ' + UNTIL_GO,
    )
    assert submit(twin, "-o", "twin.log", *program, WHO="twin") == str(number)
    assert submit(cluster, "-o", "first.log", *program, WHO="first") == str(number)
    # So does one script under plain sbatch.
    script = cluster.directory / ".hpcdl" / "jobs" / str(number) / "job.sbatch"
    script = script.resolve()  # the link leads to the newest
    for shell, who in ((twin, "twin"), (cluster, "first")):
        assert sbatch(shell, "-o", f"{who}-again.log", script, WHO=who) == str(number + 1)
    jobs = (str(number), str(number + 1))
    for job in jobs:
        assert cluster.hpcdl("logs", "-f", job, status=7).stdout.startswith("first\n")
    (cluster.directory / "go").touch()
    for job in jobs:
        assert twin.hpcdl("logs", "-f", job).stdout == "twin\n"
        codes = script.parents[1].glob(f"{job}.*/exit-code")
        assert sorted(path.read_text() for path in codes) == ["0\n", "7\n"]

    # After a reset the number recurs, for a job that has nothing to do with those folders.
    controller.forget_jobs(next_number=number)
    assert sbatch(twin, "-J", "bash", "--hold", "--wrap=true") == str(number)
    [status] = twin.status(str(number))
    assert (status["state"], status["log"], status["has_started"]) == ("PENDING", None, False)
    assert twin.hpcdl("logs", jobs[1]).stdout == "twin\n"
    next_number(twin)  # leaves later tests only numbers that the database lacks


@on_lab(accounting=True)
def test_jobs_that_only_the_database_remembers(shell):
    controller = shell.controller
    killed = submit(shell, "bash", "-c", "exit 143")
    array = submit(shell, "-a", "0-3%1", "bash", "-c", UNTIL_GO)
    # So scattered that sacct would shorten its list of them.
    indices = [index**2 for index in range(30)]
    plain = sbatch(shell, "--hold", f"--array={','.join(map(str, indices))}%1", "--wrap=true")
    parts = sbatch(shell, "-n1", ":", "-n1", f"--wrap=echo both; {UNTIL_GO}; exit 3")
    shell.wait_until((shell.directory / f"slurm-{array}_0.out").exists)
    shell.run("scancel", f"{array}_2")
    shell.run("scancel", "--state=PENDING", array)
    shell.run("scancel", plain)
    # The database may not learn of the components of a job that ends before it hears of its start.
    running = ("sacct", "-nPX", "-oJobID,State", f"--jobs={parts}")
    components = {f"{parts}+0|RUNNING", f"{parts}+1|RUNNING"}
    shell.wait_until(lambda: components <= set(shell.run(*running).stdout.split()))
    (shell.directory / "go").touch()
    assert shell.hpcdl("logs", "-f", parts, status=3).stdout == "both\n"
    wait_until_accounted(shell, killed, array, plain, parts)
    cancelled = ("CANCELLED", 1)
    expected = {
        killed: {killed: ("FAILED", 143)},
        array: {f"{array}_0": ("COMPLETED", 0)} | {f"{array}_{n}": cancelled for n in (1, 2, 3)},
        plain: {f"{plain}_{index}": cancelled for index in indices},
        f"{parts}+0": {f"{parts}+0": ("FAILED", 3)},
    }
    assert all_endings(shell, expected) == expected
    controller.forget_jobs(next_number=int(parts) + 10)
    assert all_endings(shell, expected) == expected
    shell.hpcdl("logs", "-f", array, status=1)

    # Older versions of Slurm would start this one at once.
    assert "ended as FAILED" in shell.submit("-d", f"afterok:{killed}", "true", status=1).stderr
    shell.submit("--sbatch=--hold", "-d", f"afterany:{killed}:{array}_0", "true")

    with contextlib.ExitStack() as stack:
        with controller.down("slurmdbd"):
            [status] = shell.status(killed)
            assert status["exit_code"] == 143 and "database does not answer" in status["reason"]
            asking = stack.enter_context(started(shell, "status", parts))
            read_until(asking.stderr, "trying again")
        assert "FAILED" in asking.communicate()[0]


@on_lab(accounting=True)
def test_commands_outlast_a_stalled_controller(shell):
    controller = shell.controller
    held, doomed = (submit(shell, "--sbatch=--hold", "true") for _ in range(2))
    running = submit(shell, "bash", "-c", f"echo up; {UNTIL_GO}; echo on; exit 5")
    # The controller stalls just as the job is on its way, and reads it afterwards.
    stall = shlex.join([str(SLURM_LAB), "signal", "STOP", "slurmctld"])
    path = wrap(shell, "sbatch", stall)
    with contextlib.ExitStack() as stack:
        following = stack.enter_context(started(shell, "logs", "-f", running))
        read_until(following.stdout, "up")
        with controller.impatient_commands():
            options = ("--wait", "-J", "once", "echo", "ran")
            submitting = stack.enter_context(started(shell, "submit", *options, PATH=path))
            try:
                read_until(submitting.stderr, "trying again")
                commands = (("status", held), ("cancel", doomed), ("doctor", "--job", held))
                others = [stack.enter_context(started(shell, *words)) for words in commands]
                (shell.directory / "go").touch()
                for process in (following, *others):
                    read_until(process.stderr, "trying again")
            finally:
                controller.slurm_lab("signal", "CONT", "slurmctld")
        assert [process.wait() for process in (following, submitting, *others)] == [5, 0, 0, 0, 3]
        assert following.stdout.readline() == "on\n"
        announcement, line = submitting.stdout.read().splitlines()
    job = announcement.removeprefix("Submitted batch job ")
    assert line == "ran" and (shell.directory / ".hpcdl" / "jobs" / job / "job.json").exists()
    assert shell.run("squeue", "-h", "--states=all", "--name=once", "-o%i").stdout == f"{job}\n"
    assert endings(shell, doomed) == {doomed: ("CANCELLED", 1)}


@on_lab()
def test_following_a_job_without_a_log_asks_slurm_seldom(shell):
    job = sbatch(shell, "-o", "/dev/null", f"--wrap=bash -c '{UNTIL_GO}'")
    shell.wait_until(lambda: shell.run("squeue", "-h", "-o%T", "-j", job).stdout == "RUNNING\n")
    calls = shell.directory / "calls"
    for tool in ("squeue", "scontrol"):
        path = wrap(shell, tool, f"echo $EPOCHREALTIME >>{calls}")
    calls.touch()
    with started(shell, "logs", "-f", job, PATH=path):
        shell.wait_until(lambda: len(calls.read_text().split()) >= 3)
    times = list(map(float, calls.read_text().split()))
    assert times[2] - times[0] >= 2


@on_lab(accounting=True)
def test_a_federated_job_runs_and_restarts_on_either_cluster(shell):
    other = shell.other

    def open_only(cluster):
        for each in sorted((shell, other), key=lambda each: each is cluster):
            state = "UP" if each is cluster else "DOWN"
            each.run("scontrol", "update", "PartitionName=cpu", f"State={state}")

    shell.run("sacctmgr", "-i", "add", "federation", "both", "clusters=lab,other")
    try:
        for each in (shell, other):
            shell.wait_until(lambda s=each: "Yes/Yes" in s.run("scontrol", "show", "fed").stdout)
        open_only(other)
        program = ("bash", "-c", f"echo on $SLURM_CLUSTER_NAME; {UNTIL_GO}; exit 4")
        job = submit(shell, "--sbatch=--open-mode=append", *program)
        script = (shell.directory / ".hpcdl" / "jobs" / job / "job.sbatch").resolve()
        again, doomed = sbatch(shell, script), submit(shell, "sleep", "1000")
        logs = [shell.directory / f"slurm-{number}.out" for number in (job, again)]
        shell.wait_until(
            lambda: all(log.exists() and "on other" in log.read_text() for log in logs)
        )
        assert endings(shell, job) == endings(shell, f"{job};lab") == {job: ("RUNNING", None)}
        shell.hpcdl("cancel", doomed)

        open_only(shell)
        shell.run("scontrol", "requeue", f"{job},{again}")
        shell.wait_until(lambda: all("on lab" in log.read_text() for log in logs))
        (shell.directory / "go").touch()
        assert "on other\n" in shell.hpcdl("logs", "-f", job, status=4).stdout
        assert "on lab\n" in shell.hpcdl("logs", "-f", again, status=4).stdout
        assert [len(list(script.parents[1].glob(f"{n}.*"))) for n in (job, again)] == [1, 1]
        assert shell.status(doomed)[0]["state"] == "CANCELLED"
    finally:
        for each in (shell, other):
            each.run("scontrol", "update", "PartitionName=cpu", "State=UP")
        shell.run("sacctmgr", "-i", "delete", "federation", "both")
        for each in (shell, other):
            shell.wait_until(lambda s=each: "both" not in s.run("scontrol", "show", "fed").stdout)
