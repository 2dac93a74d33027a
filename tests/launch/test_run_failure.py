"""A failed job ends quickly, names its first cause and leaves nothing behind."""

import os
import time
from pathlib import Path

import pytest

from hpcdl.launch.driver import job
from hpcdl.launch.driver.cause import follow_blame
from hpcdl.launch.driver.failure_report import name_ranks
from hpcdl.launch.local import run_local

# Each child escapes a different way of finding it. The segment is the user's, not hpcdl's.
FAMILY = """
from multiprocessing import shared_memory
signal.signal(signal.SIGTERM, signal.SIG_IGN)
segment = shared_memory.SharedMemory(create=True, size=4096)
Path(f"segment.{rank}").write_text(segment.name)
for name, options in {
    "plain": {},
    "daemon": {"start_new_session": True},
    "bare": {"env": {}},
}.items():
    orphan = subprocess.check_output(["/bin/sh", "-c", "sleep 600 >&2 & echo $!"], **options)
    announce(f"{name}.{rank}", int(orphan))
child = subprocess.Popen(["/bin/sleep", "600"], env={}, start_new_session=True)
announce(f"child.{rank}", child.pid)
announce(rank)
time.sleep(600)
"""


def segments_left(jobs):
    names = [path.read_text() for path in jobs.path.glob("segment.*")]
    assert names
    return [name for name in names if Path("/dev/shm", name).exists()]


def summary_of(result):
    return result.stderr[result.stderr.index("hpcdl run: ") :].splitlines()


def test_r15_one_rank_exits_while_another_sleeps(jobs):
    source = f"if rank == 0: wait_until(Path('pid.1').exists); sys.exit(1)\n{FAMILY}"
    launcher = jobs.start(2, source)
    jobs.announced(5)
    started = time.monotonic()
    result = jobs.finish(launcher)
    assert result.returncode == 1 and time.monotonic() - started < 15
    assert summary_of(result) == [
        "hpcdl run: rank 0 failed first: it exited with code 1",
        "hpcdl run: stopped rank 1",
    ]
    assert not jobs.leftovers() and not segments_left(jobs)


def test_nothing_outlives_a_killed_launcher(jobs):
    launcher = jobs.start(2, FAMILY)
    jobs.announced(10)
    launcher.kill()
    jobs.wait_until(lambda: not jobs.leftovers())
    assert not segments_left(jobs)


def test_nothing_outlives_a_successful_job(jobs):
    result = jobs.run(2, "announce(rank, subprocess.Popen(['sleep', '600']).pid)")
    assert result.returncode == 0 and not jobs.leftovers()


def test_a_fatal_signal_is_named(jobs):
    result = jobs.run(2, "rank and os.kill(os.getpid(), signal.SIGKILL)")
    assert result.returncode == 137
    assert "rank 1 failed first: it was killed by SIGKILL" in result.stderr


def test_r16_the_culprit_leads_though_its_victims_exit_first(jobs):
    result = jobs.run(
        4,
        """
        import atexit
        if rank == 2:
            wait_until(lambda: all(map(folder.has_exited, (0, 1, 3))))
            time.sleep(1.2)
            atexit.register(os._exit, 7)
            raise ValueError("bad batch")
        folder.record_blame(rank, 2 if rank else 1)
        print("saving what I have", file=sys.stderr)
        try:
            raise OSError("peer is gone")
        except OSError as error:
            raise RuntimeError("after-effect") from error
        """,
    )
    assert result.returncode == 7
    assert result.stderr.startswith("[2] Traceback") and result.stderr.count("Traceback") == 1
    assert result.stderr.count("saving what I have") == 3
    summary = summary_of(result)
    assert summary[0] == "hpcdl run: rank 2 failed first: it exited with code 7"
    assert summary[-2:] == [
        "[2] ValueError: bad batch",
        "hpcdl run: ranks 0-1, 3 then failed because of rank 2: RuntimeError: after-effect",
    ]


def test_a_culprit_that_left_early_leaves_the_victims_error_and_code(jobs):
    result = jobs.run(
        2,
        """
        if rank == 0:
            wait_until(lambda: folder.has_exited(1))
            folder.record_blame(0, 1)
            raise RuntimeError("rank 1 has left")
        """,
    )
    assert result.returncode == 1 and result.stderr.startswith("[0] Traceback")
    assert "rank 1 left early" in summary_of(result)[0]


@pytest.mark.timeout(60)
def test_a_culprit_that_hangs_is_stopped(jobs, monkeypatch, capfd):
    monkeypatch.setattr(supervisor, "BLAME_GRACE_SECONDS", 0)
    monkeypatch.chdir(jobs.path)
    command = jobs.script("rank and time.sleep(600); folder.record_blame(0, 1); sys.exit(5)")
    assert run_local(command, 2) == 5
    assert "rank 1 stopped taking part" in capfd.readouterr().err


def test_a_victim_that_recovers_loses_no_output(jobs):
    result = jobs.run(
        2,
        """
        import traceback
        if rank == 0:
            folder.record_blame(0, 1)
            try:
                raise RuntimeError("handled")
            except RuntimeError:
                traceback.print_exc()
        """,
    )
    assert result.returncode == 0
    assert result.stderr.startswith("[0] Traceback") and result.stderr.endswith("handled\n")


@pytest.mark.timeout(60)
def test_withdrawn_blame_releases_the_output(jobs):
    source = """
        folder.record_blame(0, 0)
        print("held", file=sys.stderr)
        time.sleep(0.2)
        folder.clear_blame(0)
        wait_until(Path("go").exists)
    """
    launcher = jobs.start(1, source)
    assert launcher.stderr.readline() == b"[0] held\n"
    (jobs.path / "go").touch()
    assert jobs.finish(launcher).returncode == 0


def test_r16_with_real_collectives(jobs):
    before = set(os.listdir("/dev/shm"))
    result = jobs.run(
        4,
        """
        import hpcdl, numpy
        hpcdl.init()
        hpcdl.barrier()
        if rank == 2:
            raise ValueError("bad batch")
        hpcdl.allreduce(numpy.ones(4))
        """,
    )
    assert result.returncode == 1
    assert result.stderr.startswith("[2] Traceback") and result.stderr.count("Traceback") == 1
    assert "rank 2 failed first" in summary_of(result)[0]
    assert "[2] ValueError: bad batch" in summary_of(result)
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "hpcdl" in name]


def test_a_plain_torch_distributed_script_runs_and_its_first_error_leads(jobs):
    result = jobs.run(
        2,
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.ones(1)
        dist.all_reduce(total)
        print(total.item())
        if rank == 1:
            raise ValueError("bad batch")
        dist.all_reduce(total)
        """,
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert "[1] 2.0" in result.stdout and result.returncode != 0
    assert "rank 1 failed first" in summary_of(result)[0]
    assert "[1] ValueError: bad batch" in summary_of(result)


def test_blame_in_a_circle_has_an_end():
    assert follow_blame(3, {3: 0, 0: 1, 1: 0}) == 0


def test_ranks_are_named_in_spans():
    assert name_ranks([4]) == "rank 4"
    assert name_ranks([5, 0, 2, 3, 4]) == "ranks 0, 2-5"
