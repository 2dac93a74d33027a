"""An operation that some rank never calls is explained, and can end the job."""

import pytest

from support.ranks import run_ranks

WARN = {"HPCDL_STALL_WARNING_SECONDS": "1"}
END = {"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "1"}


@pytest.mark.parametrize(("launcher", "nodes"), [("hpcdl", "aaaa"), ("sockets", "aabb")])
def test_r14_a_skipped_collective_ends_the_job_and_is_named(launcher, nodes):
    program = """
        init()
        if RANK == 2:
            wait_for("failed")
        if RANK == 3:
            report(outcome(hpcdl.recv, np.ones(1), 2))
        else:
            report(outcome(hpcdl.allreduce, np.ones(3), name="loss"))
        announce("failed")
    """
    job = run_ranks(4, program, launcher=launcher, nodes=nodes, env=END)
    for result in job.results:
        assert result.startswith("StoppedError") and " s for " in result
        assert "rank 2 on " in result and "did not call it" in result


def test_the_warning_says_what_the_others_do_and_the_job_goes_on():
    program = """
        init()
        if RANK == 0:
            os.dup2(os.open("warnings", os.O_WRONLY | os.O_CREAT), 2)
        announce(RANK)
        wait_for(0)
        if RANK == 1:
            other = hpcdl.allgather_async(np.ones(1), name="other")
        if RANK > 0:
            wait_until(lambda: "hpcdl:" in open("warnings").read())
        hpcdl.allreduce(np.ones(3), name="loss")
        hpcdl.synchronize(other) if RANK == 1 else hpcdl.allgather(np.ones(1), name="other")
        report(open("warnings").read())
    """
    warning = run_ranks(3, program, nodes="aaa", env=WARN).results[0]
    assert "rank 0 has waited" in warning and "for allreduce 'loss'" in warning
    assert "rank 2 on a did not call it" in warning
    assert "rank 1 on a did not call it, but allgather 'other'" in warning


def test_a_stopped_rank_is_told_from_a_busy_one():
    program = """
        init()
        processes = hpcdl.allgather_object(os.getpid())
        if RANK == 0:
            os.kill(processes[1], signal.SIGSTOP)
            report(outcome(hpcdl.barrier))
            os.kill(processes[1], signal.SIGCONT)
            announce("over")
        wait_for("over")
    """
    result = run_ranks(2, program, nodes="aa", env=END).results[0]
    assert "for barrier: rank 1 on a did not answer" in result


def test_a_rank_may_wait_in_join_for_any_time():
    program = """
        init()
        if RANK == 1:
            time.sleep(3)
        report(hpcdl.join())
    """
    assert run_ranks(2, program, env=END).results == [1, 1]
