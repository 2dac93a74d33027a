"""The elastic driver on one machine."""

import signal
import sys
import textwrap
from pathlib import Path

import pytest

from hpcdl.cli import main
from hpcdl.launch.driver import blacklist

from support import framework_variables
from support.training import IMPATIENT

DISCOVER = "--host-discovery-script discover"
HOROVODRUN = [str(Path(sys.executable).with_name("horovodrun"))]


def python(source):
    return [sys.executable, "-c", "import hpcdl, os, sys, time\n" + textwrap.dedent(source)]


def test_a_lost_rank_costs_only_itself_until_too_few_are_left(training):
    training.start("--gloo -np 4 -H localhost:4 --min-np 2", launcher=HOROVODRUN)
    assert training.world(4) == [0, 1, 2, 3]
    training.signal(0)
    assert training.world(3) == [1, 2, 3]
    training.signal(2)
    assert training.world(2) == [1, 3]
    training.signal(3)
    training.ends_with(
        137,
        "horovodrun: worker 0 on localhost was killed by SIGKILL",
        "going on with 3 ranks on localhost:3",
        "going on with 2 ranks on localhost:2",
        "giving up on the job: it has 1 usable slot and needs 2",
    )


@pytest.mark.slow
def test_a_frozen_rank_is_evicted_and_one_that_holds_the_gil_is_not(training):
    training.start("-np 3 --min-np 1", **IMPATIENT)
    training.world(3)
    training.order(1, phase="collective", busy=5)
    training.wait_until(lambda: not (training.folder / "fault.1").exists())
    training.signal(2, signal.SIGSTOP)
    assert training.world(2) == [0, 1]
    training.finish(2)
    assert "worker 2 on localhost was frozen for 2 s" in training.log


@pytest.mark.slow
def test_discovery_adds_and_removes_hosts_within_the_limits(training):
    training.offer("localhost:1")
    training.start("-np 2 --min-np 1 --max-np 3 --slots-per-host 4", DISCOVER)
    training.wait_until(lambda: "it has 1 usable slot and needs 2" in training.log)
    training.offer("localhost:1 '' 127.0.0.1")
    assert training.world(3) == [0, 1, 2]
    training.write("discover", "#!/bin/sh\necho no scheduler >&2; exit 3")
    training.wait_until(lambda: "code 3: no scheduler; keeping the last list" in training.log)
    # The state has to pass from the old hosts to one that is new.
    steps = training.published()[0]["steps"]
    training.offer("127.0.0.2:2")
    assert training.world(2, without=[0, 1, 2]) == [3, 4]
    assert training.published()[3]["steps"] > steps
    training.finish(2)
    assert "worker" not in training.log


@pytest.mark.slow
def test_a_slot_returns_after_its_cooldown_until_the_reset_limit(training):
    training.start("-np 2 --min-np 2 --blacklist-cooldown-range 1 1 --reset-limit 1")
    training.world(2)
    training.signal(0)
    assert training.world(2, without=[0]) == [1, 2]
    training.signal(1)
    training.ends_with(137, "it has reached its limit of 1 reset")


def test_a_newcomer_is_told_the_slot_that_was_free(training):
    source = """
        if os.environ["HPCDL_WORKER"] == "0": os._exit(1)
        hpcdl.init()
        print("slot", hpcdl.local_rank(), *map(os.getenv, ["LOCAL_RANK", "HOROVOD_LOCAL_RANK"]))
    """
    flags = "-np 2 --min-np 2 --blacklist-cooldown-range 1 1"
    training.start(flags, launcher=HOROVODRUN, command=python(source))
    training.ends_with(0, "[1]<stdout>:slot 1 1 1", "[2]<stdout>:slot 0 0 0")


def test_each_failure_doubles_the_cooldown_within_its_range(monkeypatch):
    now = 0
    monkeypatch.setattr(blacklist.time, "monotonic", lambda: now)
    barred = blacklist.Blacklist((10, 60))
    for shortest, longest in [(20, 30), (40, 50), (60, 60)]:
        barred.bar("a", 1)
        now += shortest - 0.5
        assert not barred.allows("a", 1) and barred.allows("a", 0)
        now += longest - shortest + 0.5
        assert barred.allows("a", 1)
    barred.bar("a", None)
    assert not barred.allows("a", 0) and barred.allows("b", 0)


@pytest.mark.timeout(60)
def test_too_few_slots_end_the_job_after_the_timeout(run_here):
    flags = ["--elastic-timeout", "0", "--host-discovery-script", "echo localhost:1"]
    result = run_here(2, words=[*flags, "true"])
    assert result.returncode == 1 and "after 0 s, it has 1 usable slot and needs 2" in result.stderr


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("\nexit 4", "exited with code 4"),
        ("\necho -oProxyCommand=x:1", "is not a host with its slots"),
        ("\r\necho localhost:1\r\n", "has CRLF line ends"),
    ],
)
def test_a_discovery_script_must_work_the_first_time(run_here, script, words):
    Path("discover").write_text(f"#!/bin/sh{script}")
    Path("discover").chmod(0o755)
    result = run_here(1, words=[*DISCOVER.split(), "true"])
    assert result.returncode == 1 and words in result.stderr


def test_ranks_lost_before_and_during_init_are_left_out(training):
    source = """
        from hpcdl.runtime.bootstrap import node_meeting
        from hpcdl.runtime.ops import set_registry
        die = lambda *_: os._exit(3)
        worker = os.environ["HPCDL_WORKER"]
        if worker == "0": node_meeting.NodeMeeting.hold = die
        if worker == "1": die()
        if worker == "2": set_registry.register_at_init = die
        hpcdl.init()
        print("joined", worker, hpcdl.rank(), os.environ["RANK"], hpcdl.size())
        assert hpcdl.local_rank() == hpcdl.gpu_index() == int(worker)
    """
    training.start("-np 5 --min-np 2", command=python(source), CUDA_VISIBLE_DEVICES="")
    training.ends_with(0, "joined 3 0 0 2", "joined 4 1 1 2")


@pytest.mark.slow
def test_a_rank_that_freezes_while_gloo_connects_is_left_out(training):
    source = """
        from hpcdl.runtime.bootstrap import gloo
        worker = os.environ["HPCDL_HOSTNAME"] = os.environ["HPCDL_WORKER"]
        if worker == "1":
            get = gloo._GlooStore.get
            def freeze(store, key):  # once its own address is out
                if "rank" not in key: time.sleep(0.2); os.kill(os.getpid(), 19)
                return get(store, key)
            gloo._GlooStore.get = freeze
        hpcdl.init()
        print("joined", worker, hpcdl.size())
    """
    framework_variables("torch")
    training.start("-np 3 --min-np 2", command=python(source), **IMPATIENT)
    training.ends_with(0, "worker 1 on localhost was frozen", "joined 0 2", "joined 2 2")


def test_a_failure_in_the_last_lines_fails_the_job(training):
    source = "hpcdl.init(); hpcdl.barrier(); sys.exit(0 if hpcdl.rank() else 7)"
    training.start("-np 2 --min-np 1", command=python(source))
    training.ends_with(7, "a rank failed when the others had finished")


def test_a_new_world_waits_for_a_rank_that_works_and_not_for_one_that_is_late_or_idle(
    new_training,
):
    work = """
        end = time.monotonic() + 3.5 * hpcdl.rank()
        while time.monotonic() < end: pass
        hpcdl.shutdown(); hpcdl.init(); print("formed again"); hpcdl.barrier()
    """
    source = """
        hpcdl.init(); hpcdl.barrier(){}
        time.sleep(600) if hpcdl.rank() else (hpcdl.shutdown(), hpcdl.init())
    """
    late, idle, flags = new_training(), new_training(), "-np 2 --min-np 1"
    late.start(flags, command=python(source.format("")), HPCDL_STALL_SHUTDOWN_SECONDS=2)
    idle.start(flags, command=python(source.format(work)), HPCDL_STALL_IDLE_SECONDS=2)
    late.ends_with(1, "worker 1 on localhost has kept the others waiting", "has stalled")
    idle.ends_with(1, "formed again", "has kept the others waiting", "has stalled")


def test_a_job_that_is_stopped_before_it_has_ranks_is_no_success(training):
    training.offer("localhost:1")
    training.start("-np 2", DISCOVER)
    training.wait_until(lambda: "the job waits" in training.log)
    training.launcher.terminate()
    training.ends_with(143, "stopped by SIGTERM")


def test_signals_reach_every_rank(training):
    source = """
        import signal
        signal.signal(signal.SIGUSR1, lambda *_: print("warned"))
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
        hpcdl.init(); print("up"); time.sleep(600)
    """
    training.start("-np 2 --min-np 1", command=python(source))
    training.wait_until(lambda: training.log.count("up") == 2)
    training.launcher.send_signal(signal.SIGUSR1)
    training.wait_until(lambda: training.log.count("warned") == 2)
    training.launcher.terminate()
    training.ends_with(0, "[0] saved", "[1] saved", "stopped by SIGTERM")


def test_no_rank_outlives_a_killed_launcher(training):
    training.start("-np 2 --min-np 1")
    training.world(2)
    training.launcher.kill()
    training.leaves_nothing()


def test_horovod_run_returns_the_results_of_the_last_world(training):
    source = """
        import horovod
        def work():
            if os.environ["HOROVOD_RANK"] == "0": os._exit(1)
            hpcdl.init()
            return hpcdl.rank(), hpcdl.size(), os.environ["HOROVOD_ELASTIC"]
        print(horovod.run(work, num_proc=3, min_num_proc=2))
    """
    training.start(launcher=(), command=python(source))
    training.ends_with(0, "[(0, 2, '1'), (1, 2, '1')]")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-np 2 --min-np 3", "--min-np <= -np <= --max-np"),
        ("--min-np 0", "at least one rank"),
        ("-np 3 --min-np 1 -H localhost:2", "the hosts have 2 slots"),
        ("--min-np 1 --blacklist-cooldown-range 0 5", "1 <= LOW <= HIGH <= 3600"),
        ("--min-np 1 --reset-limit -1", "--reset-limit must be 0 or more"),
        ("-np 2 --max-np 4", "needs --min-np or --host-discovery-script"),
        ("-H localhost:1 --host-discovery-script s", "not both"),
    ],
)
def test_flags_that_make_no_sense_are_refused(flags, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *flags.split(), "true"])
    assert words in capsys.readouterr().err


def test_local_and_cross_rank_tell_ranks_apart_after_a_loss(training):
    source = """
        if os.environ["HPCDL_WORKER"] == "0":
            sys.exit(1)
        hpcdl.init()
        print("place", hpcdl.local_rank(), hpcdl.cross_rank(), hpcdl.cross_size())
    """
    training.start("-H localhost:2,127.0.0.1:2 --min-np 3 -np 3", command=python(source))
    training.ends_with(0, "place 1 0 2", "place 0 0 1", "place 1 1 2")
