"""init_process_group("hpcdl") under each launcher and without one, and leaving again."""

import importlib.metadata
import subprocess
import sys
import textwrap

import pytest
from packaging.version import Version

from support.forked import TORCH, run_forked
from support.ranks import run_ranks

AUTOLOADS = Version(importlib.metadata.version("torch")) >= Version("2.5")
PRELUDE = f"""\
import os, socket, sys
import torch
import torch.distributed as dist
{"" if AUTOLOADS else "import hpcdl.torch"}
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]

# Destroying a Gloo group of torch 2.1 deadlocks if its thread is just freeing a tensor.
totals = []

def count(group=None):
    totals.append(torch.ones(1))
    dist.all_reduce(totals[-1], group=group)
    return int(totals[-1])
"""
# Nothing is compiled under a launcher here, and to import Dynamo would double each rank's cost.
WITHOUT_DYNAMO = "torch._disable_dynamo = lambda function: function\n"
THREE_WORLDS = """
        from harness import RANK, SIZE, report
        for place in ({}, {}, {"rank": SIZE - 1 - RANK, "world_size": SIZE}):
            dist.init_process_group("hpcdl", **place)
            assert dist.get_backend() == "hpcdl" and dist.get_rank() == place.get("rank", RANK)
            dist.all_gather_object(ranks := [None] * SIZE, dist.get_rank())
            assert ranks == list(range(SIZE))
            report([count(), count(dist.new_group(backend="gloo"))])
            dist.destroy_process_group()
        assert SIZE == 1 or os.environ["LOCAL_RANK"] == str(RANK)
"""
slow = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    def run_script(size, program, launcher="by hand", imports=TORCH, **options):
        script, body = tmp_path / "script.py", textwrap.dedent(program)
        if launcher in ("by hand", "plain"):
            script.write_text(PRELUDE + body)
            return run_forked(size, script, imports, launcher=launcher, **options)
        script.write_text(PRELUDE + WITHOUT_DYNAMO + body)
        return run_ranks(size, script, launcher=launcher, **options)

    return run_script


@pytest.mark.skipif(not AUTOLOADS, reason="needs torch 2.5")
def test_plain_python_has_gloo_untouched_and_loads_hpcdl_only_when_asked(run):
    program = """
        from harness import raises, report
        with raises(ValueError, "RANK"):
            dist.init_process_group("gloo")
        for backend in ("cpu:gloo", "gloo", None):
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
            assert count() == 1 and dist.group.WORLD.name() == "gloo", backend
            dist.destroy_process_group()
        report(sorted(name for name in sys.modules if name.startswith("hpcdl")))
    """
    # Not forked from Dynamo, which adds a backend of its own.
    (reports,) = run(1, program + THREE_WORLDS, launcher="plain", imports=()).reports
    assert reports == [["hpcdl", "hpcdl.torch_backend", "hpcdl.watch"], *[[1, 1]] * 3]


def test_a_torch_that_refuses_the_backend_still_imports():
    program = """
        import sys, types
        sys.modules["torch"] = torch = types.ModuleType("torch")
        sys.modules["torch.distributed"] = torch.distributed = types.ModuleType("distributed")
        from hpcdl.torch_backend import register
        register()
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert "cannot be a backend" in done.stderr


@slow
@pytest.mark.parametrize(
    "launcher", ["hpcdl", "torchrun", "by hand", "mvapich", "mpich", "openmpi"]
)
def test_a_launcher_is_enough_and_a_world_can_be_made_again(run, launcher):
    assert run(2, THREE_WORLDS, launcher=launcher).reports == [[[2, 2]] * 3] * 2


def test_the_variables_of_srun_are_enough_on_one_node(run):
    program = """
        from harness import FOLDER, RANK, report
        os.environ.update(SLURM_STEP_NUM_TASKS="2", SLURM_PROCID=str(RANK))
        os.environ["SLURM_JOB_ID"] = FOLDER.name
        dist.init_process_group("hpcdl")
        report([dist.get_rank(), count()])
    """
    assert run(2, program, launcher="plain").results == [[0, 2], [1, 2]]


def test_two_nodes_need_a_master_only_for_gloo(run):
    program = """
        from harness import raises, report
        for mixture in ("cpu:hpcdl,cuda:nccl", "cpu:gloo,cuda:hpcdl"):
            with raises(ValueError, "cannot share a group"):
                dist.init_process_group(mixture)
        dist.init_process_group("hpcdl")
        with raises(RuntimeError, "set MASTER_ADDR"):
            dist.new_group(backend="gloo")
        report(count(dist.new_group()))
        dist.broadcast_object_list(port := [free_port()])
        dist.destroy_process_group()

        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port[0]))
        dist.init_process_group("hpcdl")
        report(count(dist.new_group(backend="gloo")))
    """
    assert run(2, program, launcher="mpich", nodes="ab").reports == [[2, 2]] * 2


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=slow)])
def test_processes_that_the_program_starts_itself(run, start_method):
    program = f"""
        def work(rank, ports):
            def check(size=2, **way):
                dist.init_process_group("hpcdl", rank=rank, world_size=size, **way)
                assert count() == count(dist.new_group()) == size, way
                dist.destroy_process_group()

            check()
            check(init_method=f"tcp://127.0.0.1:{{ports[0]}}")
            check(init_method=f"file://{{os.getcwd()}}/meeting")
            store = dist.FileStore("store", -1)
            check(store=store)
            check(store=store)
            if rank == 0:
                check(1, store=dist.HashStore())
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(ports[1]))
            check()

        if __name__ != "__main__":  # spawned
            {WITHOUT_DYNAMO}
        else:
            ports = free_port(), free_port()
            torch.multiprocessing.start_processes(work, (ports,), 2, start_method="{start_method}")
    """
    run(1, program, launcher="plain")


def test_an_hpcdl_group_in_a_gloo_world(run):
    program = """
        from harness import RANK, raises, report
        dist.init_process_group("gloo")
        if RANK == 0:
            with raises(ValueError, "hpcdl starts on all ranks"):
                dist.new_group([0], backend="hpcdl", use_local_synchronization=True)
        everybody, last = (dist.new_group(ranks, backend="hpcdl") for ranks in ([0, 1], [1]))
        report([count(everybody), count(last) if RANK == 1 else None])
    """
    assert run(2, program).results == [[2, None], [2, 1]]


def test_a_rank_that_cleans_up_after_an_exception_holds_nobody_up(run):
    program = """
        from harness import RANK, outcome, report
        dist.init_process_group("hpcdl")
        dist.new_group()
        try:
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
            if RANK == 1:
                raise KeyError("bad sample")
            report(outcome(model(torch.ones(2)).sum().backward))
        finally:
            dist.destroy_process_group()
    """
    job = run(2, program, check=False)
    assert job.returncodes == [0, 1], job.output
    assert "rank 1" in job.results[0] and "bad sample" in job.results[0]


def test_a_given_timeout_is_the_limit_of_its_group(run):
    program = """
        import time
        from datetime import timedelta
        import hpcdl
        from harness import RANK, announce, outcome, report, wait_for

        def be_late(event, seconds):
            announce(event) if RANK == 0 else (wait_for(event), time.sleep(seconds))

        announce(RANK)
        wait_for(0, 1)
        be_late("starting", 2.5)
        # As long as torch's default, but given.
        dist.init_process_group("hpcdl", timeout=timedelta(minutes=30))
        assert os.environ["HPCDL_START_TIMEOUT"] == "2"
        short = dist.new_group(timeout=timedelta(seconds=1.5))
        early = dist.irecv(torch.ones(1), 1, short) if RANK == 0 else None
        beside = hpcdl.allreduce_async(1) if RANK == 0 else None
        be_late("preparing", 2.5)
        report([count(), hpcdl.synchronize(beside) if beside else hpcdl.allreduce(1)])
        early.wait() if early else dist.send(torch.ones(1), 0, short)
        if RANK == 0:
            report(outcome(count, short))
            announce("failed")
        wait_for("failed")
    """
    job = run(2, program, env={"HPCDL_STALL_IDLE_SECONDS": "1", "HPCDL_START_TIMEOUT": "2"})
    assert job.reports[0][0] == job.reports[1][0] == [2, 1]
    assert job.reports[0][1].startswith("StalledError")
    assert "The job ends now; the group's timeout=" in job.output


def test_a_timeout_beats_the_setting_and_a_default_is_none(run):
    program = """
        import time
        from datetime import timedelta
        from harness import RANK, announce, outcome, report, wait_for
        start = 'dist.init_process_group("hpcdl", timeout=timedelta(minutes=30))'
        # Rank 0 starts as Hugging Face's Trainer does.
        exec(start, {**globals(), "__name__": "accelerate.state"}) if RANK == 0 else None
        dist.init_process_group("hpcdl") if RANK == 1 else None
        patient = dist.new_group(timeout=timedelta(hours=3))
        time.sleep(3 * RANK)
        report(count(patient))
        if RANK == 0:
            report(outcome(count))
            announce("failed")
        wait_for("failed")
    """
    job = run(2, program, env={"HPCDL_STALL_SHUTDOWN_SECONDS": "2"})
    assert job.reports[0][0] == 2 and job.reports[0][1].startswith("StalledError")
    assert "The job ends now; HPCDL_STALL_SHUTDOWN_SECONDS" in job.output
