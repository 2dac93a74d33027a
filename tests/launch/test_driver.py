"""A job of fixed size under the driver, with two names for this machine as its hosts."""

import os
import re
import signal
import subprocess
import time

import pytest

from hpcdl.control import messages
from hpcdl.launch.agent.supervisor import Agent

from support import HPCDL
from support.ranks import run_ranks
from support.training import IMPATIENT

HOSTS = "-H localhost:2,127.0.0.1:1"


def test_one_machine_needs_no_torch_and_can_init_again_and_the_root_cause_is_named():
    source = """
        for turn in range(2):
            turn and hpcdl.shutdown()
            init()
            report([hpcdl.local_size(), hpcdl.allgather(np.array([RANK])), "torch" in sys.modules])
        announce(RANK)
        wait_for(0, 1, 2)
        sys.exit(5) if RANK == 2 else hpcdl.barrier()
    """
    job = run_ranks(3, source, launcher="gloo", check=False)
    assert job.reports == [[[size, [0, 1, 2], False]] * 2 for size in (1, 2, 2)]
    assert job.returncodes == [5]
    assert "rank 2 failed first: it exited with code 5" in job.output
    assert "then failed because of rank 2" in job.output


def test_without_torch_the_error_names_the_extra():
    source = "sys.modules['torch'] = None; report(outcome(init))"
    for error in run_ranks(2, source, launcher="gloo", nodes="ab").results:
        assert "hpcdl[gloo]" in error and "torch's CPU build" in error


@pytest.mark.timeout(60)
@pytest.mark.parametrize("hosts", [[], ["-H", "localhost:2"]], ids=["one host", "driver"])
def test_a_rank_that_never_calls_init_is_named(jobs, run_here, monkeypatch, hosts):
    result = run_here(2, words=[*hosts, *jobs.script("rank or __import__('hpcdl').init()")])
    assert "InitError: rank 1 exited without calling init()" in result.stderr
    assert result.returncode == 1 and "rank 1 left early" in result.stderr
    monkeypatch.setenv("HPCDL_START_TIMEOUT", "1")
    source = """
        try:
            wait_until(Path("told").exists) if rank else __import__("hpcdl").init()
        finally:
            Path("told").touch()
    """
    errors = run_here(2, words=[*hosts, *jobs.script(source)]).stderr
    assert re.search(r"rank 1 did not call init\(\) (on \S+ )?within 1 s", errors)


def test_a_missing_command_is_reported_once(training):
    training.start(HOSTS, command=["no-such-program"])
    training.ends_with(127)
    assert training.log.count("command not found: 'no-such-program'") == 1


@pytest.mark.timeout(60)
def test_the_reason_for_a_failed_start_can_be_passed_on_to_other_ranks():
    heard = []
    agent = Agent(heard.append)
    agent.receive(messages.Configure([b"true"], [], directory=b"/no/such/\xff"))
    agent.receive(messages.Start(0, messages.pack_variables({"HPCDL_LOCAL_SIZE": "1"})))
    agent.receive(messages.End(0))
    agent.run()
    assert b"cannot change to /no/such/" in messages.encode(messages.Broken(heard[0].reason))


@pytest.mark.timeout(60)
def test_other_hosts_are_reached_through_srun_or_ssh(jobs, run_here, monkeypatch):
    stand_ins = {
        "scontrol": "echo in-job",
        "srun": 'echo "$* $SLURM_HINT." > srun.log; until [ $1 = env ]; do shift; done; exec "$@"',
        "ssh": 'echo "$*" > ssh.log; printf Welcome; shift 10; exec env -i PATH=$PATH sh -c "$1"',
    }
    for name, script in stand_ins.items():
        (jobs.path / name).write_text(f"#!/bin/sh\n{script}\n")
        (jobs.path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(jobs.path), prepend=":")
    job = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "in-job", "SLURM_HINT": "nomultithread"}
    for name, text in {**job, "WORD": "kept", "CUDA_VISIBLE_DEVICES": "3"}.items():
        monkeypatch.setenv(name, text)
    flags = ["-H", "in-job:1,outside:1", "--ssh-port", "2222", "--ssh-identity-file", "key"]
    show = 'echo "$WORD $MASTER_ADDR $HPCDL_WORKER $(pwd -P) $CUDA_VISIBLE_DEVICES"'
    result = run_here(2, words=[*flags, "sh", "-c", show])
    assert (result.returncode, sorted(result.stdout.splitlines())) == (
        0,
        [f"[0] kept in-job 0 {os.getcwd()} 3", f"[1] kept in-job 1 {os.getcwd()} "],
    )
    assert " -p 2222 -i key -- outside exec env " in (jobs.path / "ssh.log").read_text()
    assert re.search(r"--nodelist=in-job env .*agent \.$", (jobs.path / "srun.log").read_text())


@pytest.mark.slow
def test_a_frozen_host_fails_the_job(training):
    training.start(HOSTS, **IMPATIENT)
    training.world(3)
    for name in ("agent", "pid"):
        os.kill(training.published()[2][name], signal.SIGSTOP)
    training.ends_with(1, "rank 2 failed first: it was lost with 127.0.0.1 (it sent no heartbeat")


@pytest.mark.slow
def test_a_stalled_reader_loses_no_output_and_no_host():
    command = [*HPCDL, "run", *HOSTS.split(), "sh", "-c", r"printf '\377\n'; seq 100000"]
    variables = {**os.environ, "HPCDL_HEARTBEAT_TIMEOUT_SECONDS": "2"}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) as launcher:
        time.sleep(4)
        lines = launcher.communicate(timeout=120)[0].splitlines()
    assert launcher.returncode == 0
    expected = [b"\xff", *(b"%d" % number for number in range(1, 100001))]
    for label in (b"[0] ", b"[1] ", b"[2] "):
        assert [line[4:] for line in lines if line.startswith(label)] == expected
