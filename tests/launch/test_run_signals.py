"""Signals sent to the launcher."""

import os
import shlex
import signal
import time

import pytest

from hpcdl.launch.driver import job
from hpcdl.launch.local import run_local

SLEEPER = "announce(rank); time.sleep(600)"

# Saves on a signal, for which it needs its worker.
CHECKPOINTER = """
    worker = subprocess.Popen(["sleep", "600"])
    caught = []
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), lambda number, _: caught.append(number))
    announce(rank)
    wait_until(lambda: caught)
    time.sleep(0.3)
    print("caught", caught, "worker", "alive" if worker.poll() is None else "dead")
    worker.kill()
"""


@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP", "SIGTERM", "SIGUSR1", "SIGUSR2"])
def test_each_rank_gets_a_signal_once(jobs, name):
    number = getattr(signal, name)
    launcher = jobs.start(
        2,
        CHECKPOINTER,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    )
    jobs.announced(2)
    os.killpg(launcher.pid, number)  # As a terminal does.
    result = jobs.finish(launcher)
    worker = "dead" if name in ("SIGINT", "SIGHUP") else "alive"
    expected = [f"[{rank}] caught [{number:d}] worker {worker}" for rank in range(2)]
    assert (result.returncode, sorted(result.stdout.splitlines())) == (0, expected)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_a_signal_passes_through_a_wrapper_script(jobs, number):
    wrapper = jobs.path / "train.sh"
    wrapper.write_text(f"#!/bin/bash\n{shlex.join(jobs.script(CHECKPOINTER))}\necho next\n")
    wrapper.chmod(0o755)
    launcher = jobs.start(1, words=["./train.sh"])
    jobs.announced(1)
    launcher.send_signal(number)
    rest = "[0] next\n" if number == signal.SIGUSR1 else ""
    assert jobs.finish(launcher).stdout == f"[0] caught [{number:d}] worker alive\n{rest}"


def test_an_unhandled_signal_gives_its_exit_code(jobs):
    launcher = jobs.start(2, SLEEPER)
    jobs.announced(2)
    launcher.terminate()
    result = jobs.finish(launcher)
    assert (result.returncode, result.stderr) == (143, "hpcdl run: stopped by SIGTERM\n")
    assert not jobs.leftovers()


def test_a_rank_that_stops_at_once_does_not_cut_anothers_checkpoint_short(jobs):
    launcher = jobs.start(
        2,
        """
        def stop(*_):
            time.sleep(1.5 if rank == 0 else 0)
            print("saved")
            sys.exit(99)
        signal.signal(signal.SIGTERM, stop)
        announce(rank)
        time.sleep(600)
        """,
    )
    jobs.announced(2)
    launcher.terminate()
    result = jobs.finish(launcher)
    assert (result.returncode, result.stdout) == (99, "[1] saved\n[0] saved\n")


def test_a_second_signal_kills(jobs):
    launcher = jobs.start(2, f"signal.signal(signal.SIGTERM, signal.SIG_IGN); {SLEEPER}")
    jobs.announced(2)
    launcher.terminate()
    time.sleep(1)
    launcher.terminate()
    assert launcher.wait(timeout=15) == 143
    assert "had to kill ranks 0-1" in jobs.finish(launcher).stderr
    assert not jobs.leftovers()


@pytest.mark.timeout(60)
def test_ranks_that_ignore_a_signal_are_killed_after_the_grace(monkeypatch):
    monkeypatch.setattr(job, "STOP_GRACE_SECONDS", 0.2)
    assert run_local(["sh", "-c", "trap '' TERM; kill -TERM $PPID; sleep 600"], 1) == 143


def test_nohup_is_respected(jobs):
    launcher = jobs.start(
        1,
        "announce(rank); time.sleep(0.3)",
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN),
    )
    jobs.announced(1)
    launcher.send_signal(signal.SIGHUP)
    result = jobs.finish(launcher)
    assert (result.returncode, result.stderr) == (0, "")


def test_ctrl_z_suspends_the_ranks_too(jobs):
    launcher = jobs.start(2, SLEEPER, preexec_fn=os.setpgrp)
    pids = [*jobs.announced(2), launcher.pid]
    launcher.send_signal(signal.SIGTSTP)
    jobs.wait_until(lambda: all(jobs.state(pid) == "T" for pid in pids))
    launcher.send_signal(signal.SIGCONT)
    jobs.wait_until(lambda: all(jobs.state(pid) != "T" for pid in pids))
    launcher.terminate()
    assert jobs.finish(launcher).returncode == 143
