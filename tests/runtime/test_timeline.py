"""The timeline is Horovod's Chrome trace, with each rank's real ready time."""

import json
import shutil
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, field

import pytest

from support import require
from support.ranks import run_ranks

DYNAMIC = {"HOROVOD_TIMELINE": "DYNAMIC"}


@dataclass
class Operation:
    row: dict
    activities: list = field(default_factory=list)
    ready: dict = field(default_factory=dict)
    matched: int = 0
    args: dict = field(default_factory=dict)


def operations_in(path):
    """By the row's name. Checks that each row's events nest, and that time never runs back."""
    events = json.loads(path.read_text())
    rows = {each["pid"]: each["args"] for each in events if each.get("name") == "process_name"}
    found, depths, times = defaultdict(list), defaultdict(int), defaultdict(int)
    for event in (each for each in events if each["ph"] in "BXE"):
        pid = event["pid"]
        operations = found[rows[pid]["name"]]
        if event["ph"] == "B":
            assert event["ts"] >= times[pid]
            if event["name"].startswith("NEGOTIATE_"):
                assert depths[pid] == 0
                operations.append(Operation(rows[pid]))
            else:
                operations[-1].matched = event["ts"]
            operations[-1].activities.append(event["name"])
            depths[pid] += 1
        elif event["ph"] == "X":
            assert event["ts"] >= times[pid] and event["dur"] == 0
            operations[-1].ready[int(event["name"])] = event["ts"]
            continue
        else:
            assert event["ts"] >= max(times[pid], *operations[-1].ready.values(), 0)
            operations[-1].args.update(event.get("args", {}))
            depths[pid] -= 1
        times[pid] = event["ts"]
    assert not any(depths.values())
    return found


@pytest.mark.parametrize(
    ("launcher", "nodes", "medium"),
    [
        ("hpcdl", "aaa", "SHM"),
        ("sockets", "abb", "GLOO"),
        pytest.param("mpich", "aab", "MPI", marks=pytest.mark.slow),
    ],
)
def test_every_kind_of_operation_is_recorded(tmp_path, launcher, nodes, medium):
    program = """
        init()
        for step in range(50):
            hpcdl.allreduce(np.ones((3, 4), np.float32), name="fc.weight")
        handles = [hpcdl.allreduce_async(np.ones(2)) for _ in range(3 * (RANK == 0))]
        hpcdl.barrier()
        handles += [hpcdl.allreduce_async(np.ones(2)) for _ in range(3 * (RANK != 0))]
        list(map(hpcdl.synchronize, handles))
        hpcdl.grouped_allreduce([np.ones(2), np.ones(3)], name="group")
        hpcdl.allreduce(np.ones(2), name="sum", op=hpcdl.Adasum)
        hpcdl.allgather(np.ones(RANK + 1), name='a "b"\\\\\\n</script>é')
        hpcdl.broadcast(np.ones(()), 1, name="seed")
        hpcdl.alltoall(np.ones(3), name="x")
        hpcdl.reducescatter(np.ones(3), name="x")
        pair = hpcdl.add_process_set([1, 2])
        if RANK > 0:
            hpcdl.allreduce(np.ones(1), name="pair", process_set=pair)
            (hpcdl.send if RANK == 1 else hpcdl.recv)(np.ones(5), 3 - RANK)
            hpcdl.allreduce(np.ones(1), name="uneven")
        hpcdl.join()
    """
    path = tmp_path / "time line.json"
    run_ranks(3, program, launcher=launcher, nodes=nodes, env={"HPCDL_TIMELINE": str(path)})
    header = json.loads(path.read_text())[0]["args"]
    assert header["hpcdl_timeline_version"] == 1 and header["hosts"] == list(nodes)
    assert header["start_time_since_epoch_in_micros"] > 1e15
    assert "CYCLE_START" not in path.read_text()

    found = operations_in(path)
    assert len(found["allreduce.fc.weight"]) == 50
    for each in found["allreduce.fc.weight"]:
        assert each.activities == ["NEGOTIATE_ALLREDUCE", "ALLREDUCE", f"{medium}_ALLREDUCE"]
        assert list(each.ready) == [0, 1, 2] and "blocked_since" in each.args
        assert [each.args[key] for key in ("dtype", "shape", "bytes")] == ["float32", "[3, 4]", 48]
    assert [len(found[f"allreduce.noname.{row}"]) for row in (1, 2, 3)] == [1, 1, 1]
    assert found["allreduce.group"][0].args["bytes"] == 40
    assert found["allreduce.sum"][0].activities[:2] == ["NEGOTIATE_ADASUM", "ADASUM"]
    assert found['allgather.a "b"\\\n</script>é'][0].activities[1] == "ALLGATHER"
    assert found["broadcast.seed"][0].activities[2] == f"{medium}_BCAST"
    assert found["alltoall.x"] and found["reducescatter.x"] and found["join.noname.1"]
    pair = found["allreduce.pair"][0]
    assert list(pair.ready) == [1, 2] and pair.row["ranks"] == "ranks 1-2"
    assert found["send.1_to_2"][0].args["bytes"] == found["recv.1_to_2"][0].args["bytes"] == 40
    assert list(found["allreduce.uneven"][0].ready) == [1, 2]


def test_ready_times_are_real_although_the_hosts_clocks_differ(tmp_path):
    shifted = ["unshare", "--time", "--monotonic", "86400"]
    works = shutil.which("unshare") and subprocess.run([*shifted, "true"]).returncode == 0
    require(works, "needs time namespaces")
    program = f"""
        if RANK == 1 and len(sys.argv) == 1:
            os.execvp("unshare", [*{shifted}, sys.executable, __file__, "shifted"])
        init()
        for late in range(3):
            hpcdl.barrier()
            time.sleep(0.2 * (RANK == late))
            before = time.time()
            handle = hpcdl.allreduce_async(np.ones(1), name="step")
            report([before, time.time(), time.monotonic()])
            hpcdl.synchronize(handle)
    """
    path = tmp_path / "t.json"
    job = run_ranks(3, program, launcher="sockets", nodes="abc", env={"HPCDL_TIMELINE": str(path)})
    assert job.results[1][2] - job.results[0][2] > 86000
    start = json.loads(path.read_text())[0]["args"]["start_time_since_epoch_in_micros"]
    steps = operations_in(path)["allreduce.step"]
    assert len(steps) == 3
    for step, operation in enumerate(steps):
        for rank in range(3):
            before, after, _ = job.reports[rank][step]
            assert before - 0.05 < (start + operation.ready[rank]) / 1e6 < after + 0.05


def test_only_rank_0s_starts_and_stops_count_and_it_is_readable_meanwhile(tmp_path):
    program = f"""
        import json
        os.chdir({str(tmp_path)!r})
        init()
        step = lambda name: hpcdl.allreduce(np.ones(1), name=name)
        step("before")
        if RANK == 0:
            hpcdl.stop_timeline()
            hpcdl.start_timeline("a.json", mark_cycles=True)
        step("a")
        if RANK == 0:
            hpcdl.start_timeline("./a.json")
            with raises(FileNotFoundError, "cannot write the timeline to", "missing/b.json"):
                hpcdl.start_timeline("missing/b.json")
            wait_until(lambda: "blocked_since" in open("a.json").read())
            wait_until(lambda: isinstance(outcome(json.load, open("a.json")), list))
        step("a")
        if RANK == 0:
            hpcdl.start_timeline("b.json")
        step("b")
        if RANK == 0:
            wait_for("stopped")
        hpcdl.stop_timeline()
        announce("stopped")
        if RANK == 0:
            assert "allreduce.b" in open("b.json").read()
        step("after")
    """
    run_ranks(2, program, env=DYNAMIC)
    for name, count in (("a", 2), ("b", 1)):
        found = operations_in(tmp_path / f"{name}.json")
        assert list(found) == [f"allreduce.{name}"]
        assert [list(each.ready) for each in found[f"allreduce.{name}"]] == [[0, 1]] * count
    assert (tmp_path / "a.json").read_text().count('"CYCLE_START"') == 2


def test_fused_operations_share_a_batch(tmp_path):
    program = """
        init()
        if RANK == 1:
            wait_for("submitted")
        handles = [hpcdl.allreduce_async(np.ones(n + 1), name=f"g{n}") for n in range(100)]
        announce("submitted")
        for handle in handles:
            hpcdl.synchronize(handle)
    """
    run_ranks(2, program, env={"HPCDL_TIMELINE": str(tmp_path / "t.json")})
    batches = defaultdict(list)
    for (operation,) in operations_in(tmp_path / "t.json").values():
        batches[operation.args["batch"]].append(operation)
    assert len(batches) < sum(map(len, batches.values())) == 100
    for batch in batches.values():
        assert {each.args["batch_bytes"] for each in batch} == {sum(o.args["bytes"] for o in batch)}
        assert len({each.matched for each in batch}) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_after_a_new_init_it_goes_on_in_another_file(tmp_path, dynamic):
    path = tmp_path / "t.json"
    path.write_text("from an earlier run")
    program = f"""
        for life in range(3):
            init()
            if {dynamic} and life == 0:
                hpcdl.start_timeline({str(path)!r})
            hpcdl.allreduce(np.ones(1), name=str(life))
            hpcdl.shutdown()
    """
    run_ranks(2, program, env=DYNAMIC if dynamic else {"HOROVOD_TIMELINE": str(path)})
    for life, name in enumerate(["t.json", "t.2.json", "t.3.json"]):
        found = operations_in(tmp_path / name)
        assert {row: list(each[0].ready) for row, each in found.items()} == {
            f"allreduce.{life}": [0, 1]
        }


def test_it_is_valid_after_a_rank_was_killed(tmp_path):
    program = """
        init()
        for step in range(100):
            if (RANK, step) == (1, 20):
                os.kill(os.getpid(), signal.SIGKILL)
            hpcdl.allreduce(np.ones(1), name="step")
    """
    run_ranks(2, program, env={"HPCDL_TIMELINE": str(tmp_path / "t.json")}, check=False)
    assert len(operations_in(tmp_path / "t.json")["allreduce.step"]) >= 19


def test_a_full_disk_ends_the_timeline_but_not_the_job(tmp_path):
    program = """
        import resource
        init()
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        for step in range(500):
            hpcdl.allreduce(np.ones(1), name="step")
        hpcdl.stop_timeline()
        report(hpcdl.allreduce(np.ones(1)))
    """
    job = run_ranks(2, program, env={"HPCDL_TIMELINE": str(tmp_path / "t.json")})
    assert job.results == [[1], [1]] and job.output.count("the timeline ends here") == 1
    assert json.loads((tmp_path / "t.json").read_text())


def test_what_cannot_work_is_refused(tmp_path):
    program = f"""
        with raises(ValueError, "init()"):
            hpcdl.start_timeline("t.json")
        init()
        with raises(ValueError, "HOROVOD_TIMELINE", "DYNAMIC"):
            hpcdl.start_timeline("t.json")
        hpcdl.shutdown()
        os.mkfifo("pipe")
        for path in ("missing/t.json", {str(tmp_path)!r}, "/dev/full", "pipe"):
            os.environ["HOROVOD_TIMELINE"] = path
            with raises(hpcdl.InitError, "cannot write the timeline to", path):
                init()
            assert not hpcdl.is_initialized()
    """
    run_ranks(1, program, launcher="plain")


def test_horovodruns_flags(tmp_path):
    source = "import hpcdl; hpcdl.init(); hpcdl.barrier()"
    flags = ["-np", "2", "--timeline-filename", "t.json", "--timeline-mark-cycles"]
    horovodrun = [sys.executable, "-m", "horovod.runner.launch"]
    subprocess.run(
        [*horovodrun, *flags, sys.executable, "-c", source], cwd=tmp_path, check=True, timeout=120
    )
    assert list(operations_in(tmp_path / "t.json")["barrier.noname.1"][0].ready) == [0, 1]
    assert "CYCLE_START" in (tmp_path / "t.json").read_text()
