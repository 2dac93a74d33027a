"""Calls that must end, or must not, when a rank stays away."""

import textwrap

import pytest

from support.forked import TORCH, run_forked
from support.ranks import run_ranks

PRELUDE = """\
import time, warnings
from datetime import timedelta
import torch
import torch.distributed as dist
import hpcdl.torch
from harness import RANK, announce, raises, report, wait_for
"""


@pytest.fixture
def run(tmp_path):
    def run_script(size, program):
        script = tmp_path / "script.py"
        script.write_text(PRELUDE + textwrap.dedent(program))
        return run_forked(size, script, TORCH, timeout=60)

    return run_script


@pytest.mark.parametrize(
    ("call", "whose"),
    [
        ("dist.monitored_barrier(timeout=short)", "call"),
        ("dist.group.WORLD.allreduce(torch.ones(1), timeout=short).wait()", "call"),
        ("dist.group.WORLD.set_timeout(short), dist.recv(torch.ones(1))", "group"),
    ],
)
def test_a_timeout_names_all_who_are_missing(run, call, whose):
    program = f"""
        dist.init_process_group("hpcdl", timeout=timedelta(hours=1))
        short = timedelta(seconds=0.2)
        if RANK == 0:
            with raises(hpcdl.StalledError, "ranks 1-2", "did not call it"):
                {call}
            announce("raised")
        wait_for("raised")
        if RANK == 1:
            with raises(hpcdl.StalledError):
                dist.monitored_barrier()
    """
    assert f"The job ends now; the {whose}'s timeout=" in run(3, program).output


def test_a_breakpoint_outlasts_a_timeout_and_gloo_keeps_torchs_functions(run):
    program = """
        import inspect, os, pdb
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        pdb.Pdb.set_trace = lambda *_: time.sleep(1)
        dist.init_process_group("hpcdl")
        groups = dist.group.WORLD, dist.new_group(backend="gloo")
        dist.monitored_barrier(groups[1], timedelta(minutes=1))
        with raises(RuntimeError, "No device associated"):
            dist.split_group(groups[1], [[0]])
        assert "wait_all_ranks" in inspect.signature(dist.monitored_barrier).parameters

        groups[0].set_timeout(timedelta(seconds=0.1))
        warnings.simplefilter("error")
        dist.breakpoint(1)
        report([each._get_backend(torch.device("cpu")).options._timeout.seconds for each in groups])
    """
    assert run(2, program).results == [[3600, 3600]] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "nodes"), [("gloo", ""), ("mpich", "abc")])
def test_a_receive_from_anybody_lasts_until_the_last_sender_has_left(launcher, nodes):
    program = """
        init()
        if RANK == 0:
            report([hpcdl.recv(np.zeros(1), None)[0] for _ in range(2)])
            with raises(hpcdl.StoppedError, "recv from any rank with tag 0 failed because rank"):
                hpcdl.recv(np.zeros(1), None)
        else:
            if RANK == 1:
                wait_for("left")
                time.sleep(0.2)
            hpcdl.send(np.full(1, float(RANK)), 0)
            hpcdl.shutdown()
            announce("left")
    """
    job = run_ranks(3, program, launcher=launcher, nodes=nodes, timeout=60)
    assert job.results[0] == [2, 1]
