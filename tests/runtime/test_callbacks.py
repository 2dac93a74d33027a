"""Completion callbacks, on which front ends with futures stand."""

import textwrap

from support.ranks import run_ranks

PRELUDE = """
from hpcdl.runtime.ops.arrays import operations
from hpcdl.runtime.ops.operations import PROMPT

def start(array, on_done, name=None, urgency=PROMPT):
    how = (hpcdl.Sum, 1, 1, hpcdl.global_process_set, urgency)
    return operations.allreduce([array], name, *how, in_place=True, single=True, on_done=on_done)

init()
"""


def run(source, **options):
    return run_ranks(2, PRELUDE + textwrap.dedent(source), timeout=30, **options)


def test_each_callback_runs_once_with_the_result_in_place_though_nobody_waits():
    source = """
        arrays, seen = np.ones((20, 3)), []
        for index, array in enumerate(arrays):
            on_done = lambda index=index: seen.append([index, arrays[index].sum()])
            start(array, on_done)
        wait_until(lambda: len(seen) >= 20)
        hpcdl.barrier()
        report(sorted(seen))
    """
    expected = [[[index, 6] for index in range(20)]] * 2
    assert run(source).results == expected
    assert run(source, launcher="sockets", nodes="ab").results == expected


def test_a_callback_may_submit_under_the_same_name():
    source = """
        array, finished = np.ones(1), threading.Event()
        def again():
            finished.set() if array[0] == 1024 else start(array, again, "chain")
        again()
        finished.wait()
        report(array)
    """
    assert run(source).results == [[1024]] * 2


def test_a_callback_that_raises_or_blocks_harms_nothing():
    source = """
        seen = []
        start(np.ones(1), lambda: 1 / 0)
        start(np.ones(1), lambda: seen.append(outcome(hpcdl.barrier)))
        wait_until(lambda: seen)
        report([seen[0], hpcdl.allreduce(1, op=hpcdl.Sum)])
    """
    job = run(source)
    assert job.output.count("ZeroDivisionError") == 2
    for message, total in job.results:
        assert "inside a completion callback" in message
        assert total == 2


def test_callbacks_run_after_a_mismatch_and_after_a_stop():
    source = """
        def failure_of(array):
            called = threading.Event()
            pending = start(array, called.set)
            announce(f"started.{len(array)}")
            called.wait()
            return outcome(pending.wait)

        report(failure_of(np.ones(RANK + 1)))
        report(failure_of(np.ones(3))) if RANK == 0 else wait_for("started.3")
    """
    (mismatch, stop), (other,) = run(source).reports
    assert mismatch == other
    assert mismatch.startswith("MismatchError")
    assert stop.startswith("StoppedError")


def test_a_callback_may_shut_down():
    source = """
        finished = threading.Event()
        start(np.ones(1), lambda: (hpcdl.shutdown(), finished.set()))
        finished.wait()
        init()
        report(hpcdl.allreduce(1, op=hpcdl.Sum))
    """
    assert run(source).results == [2, 2]


def test_a_process_may_exit_with_a_callback_pending():
    job = run("start(np.ones(1), lambda: report('called'), f'only {RANK}')")
    assert (job.reports, job.output) == ([["called"]] * 2, "")
