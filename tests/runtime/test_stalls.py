"""An operation that some rank never calls is explained, and can end the job."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from hpcdl.common import settings

from support.ranks import run_ranks

# They mostly wait, so they need not hold up the rest of their folder.
pytestmark = pytest.mark.xdist_group("stalls")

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
        assert result.startswith("StalledError") and " s for " in result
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
    assert "rank 2 on a did not call it (slow)" in warning
    assert "Set HPCDL_STALL_SHUTDOWN_SECONDS" in warning and "in wait_until" in warning
    assert "rank 0 goes on: allreduce 'loss' has finished after" in warning
    assert "rank 1 on a did not call it, but allgather 'other' (slow)" in warning


def test_a_stopped_rank_is_told_from_a_busy_one_and_from_those_behind_it():
    program = """
        init()
        processes = hpcdl.allgather_object(os.getpid())
        announce(RANK)
        if RANK == 0:
            wait_for(2)
            os.kill(processes[2], signal.SIGSTOP)
            try:
                hpcdl.barrier()
            except hpcdl.StalledError as error:
                report([str(error), error.rank])
            os.kill(processes[2], signal.SIGCONT)
            announce("over")
        wait_for("over")
    """
    message, root_cause = run_ranks(4, program, launcher="sockets", nodes="aabb", env=END).results[
        0
    ]
    assert root_cause == 2 and message.endswith(
        "for barrier: rank 2 on b did not answer (stopped, or cut off); "
        "rank 1 on a did not call it (slow); rank 3 on b cannot be asked (behind a silent rank)"
    )


@pytest.mark.parametrize(
    "launcher", ["hpcdl", *(pytest.param(n, marks=pytest.mark.slow) for n in ("mpich", "torchrun"))]
)
def test_ranks_that_hold_the_gil_show_their_stack_once_and_notice_nothing(launcher):
    program = """
        import ctypes
        init()
        noticed = []
        for number in signal.valid_signals() - {4, 6, 7, 8, 9, 11, 19}:
            signal.signal(number, lambda number, _: noticed.append(number))
        def load_batch():
            with open(f"pipe{RANK}", "rb") as pipe:
                return ctypes.PyDLL(None).read(pipe.fileno(), ctypes.create_string_buffer(1), 1)
        if RANK == 0:
            os.dup2(os.open("warnings", os.O_WRONLY | os.O_CREAT), 2)
            list(map(os.mkfifo, ["pipe1", "pipe2"]))
        hpcdl.barrier()
        if RANK == 0:
            pipes = [open(f"pipe{rank}", "wb", 0) for rank in (1, 2)]
            handle = hpcdl.allreduce_async(np.ones(1), name="loss")
            wait_until(lambda: "'loss'" in open("warnings").read())
            for pipe in pipes:
                pipe.write(b"!")
            hpcdl.synchronize(handle)
            report(open("warnings").read())
        else:
            report([load_batch(), noticed, outcome(os.wait)[:17]])
            hpcdl.allreduce(np.ones(1), name="loss")
    """
    env = {**WARN, "SLURM_JOB_ID": "1"}
    warning, *others = run_ranks(3, program, launcher=launcher, nodes="aaa", env=env).results
    assert others == [[1, [], "ChildProcessError"]] * 2
    assert re.search(
        r"for allreduce 'loss': ranks 1-2 on a did not call it \(slow\). The job ends once "
        r"no rank has worked for 1800 s; HPCDL_STALL_IDLE_SECONDS changes that \(0 for never\).\n"
        r"hpcdl:   ranks 1-2 on a are here \(asleep\), most recent call last:\n"
        r'hpcdl:     File ".*snippet.py", line 27, in <module>\n'
        r'hpcdl:     File ".*snippet.py", line 13, in load_batch\n'
        r"hpcdl:   rank 1 recent operations \(last 1 of 1\): barrier\n",
        warning,
    ), warning


def test_the_smaller_side_of_a_divergence_is_blamed_and_both_stacks_show():
    program = """
        init()
        def evaluate():
            hpcdl.allreduce(np.ones(1), name="accuracy")
        def train():
            hpcdl.allreduce(np.ones(1), name="loss")
        evaluate() if RANK == 0 else train()
    """
    env = {"HPCDL_STALL_SHUTDOWN_SECONDS": "2"}
    job = run_ranks(3, program, nodes="aaa", env=env, check=False)
    assert job.returncodes == [1] and job.output.count("The job ends now") == 1
    assert " did not call it, but allreduce '" in job.output and "(diverged)" in job.output
    for function in ("train", "evaluate"):
        assert re.search(rf"hpcdl:     File .*, in {function}\n", job.output)
    assert "rank 0 failed first" in job.output


@pytest.mark.slow
def test_the_launcher_blames_the_missing_rank_and_shows_one_waiting_traceback():
    program = "init(); time.sleep(600) if RANK == 1 else hpcdl.barrier()"
    output = run_ranks(4, program, env=END, check=False).output
    assert "rank 1 stopped taking part" in output and output.count("Traceback") == 1
    assert "ranks 0, 2-3 then failed because of rank 1" in output


@pytest.mark.parametrize(
    ("variables", "seconds"),
    [
        ({}, 0),
        ({"SLURM_JOB_ID": "7"}, 1800),
        ({"SLURM_JOB_ID": "7", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "0"}, 0),
        ({"SLURM_JOB_ID": "7", "HOROVOD_STALL_CHECK_TIME_SECONDS": "3600"}, 7200),
    ],
)
def test_only_under_slurm_does_a_stall_end_the_job_by_default(variables, seconds):
    assert settings.STALL_IDLE_SECONDS.get(variables) == seconds
    assert settings.STALL_SHUTDOWN_SECONDS.get(variables) == 0


BUSY_NVML = """
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = 1, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** device) { return 0; }
int nvmlDeviceGetUtilizationRates(void* device, unsigned* rates) { return *rates = 90, 0; }
"""
WORK = {
    "cpu": "compute()",
    "grandchild": "in_child(lambda: in_child(compute))",
    "disk": "repeat(lambda: open('data', 'wb').write(bytes(1 << 15)))",
    "gpu": "time.sleep(6)",
}


def test_a_job_goes_on_while_any_rank_works(tmp_path):
    """Rank 0 waits for rank 1, which waits for the one that works."""
    program = """
        def repeat(step):
            end = time.monotonic() + 6
            while time.monotonic() < end:
                step()
                time.sleep(0.05)
        def compute():
            def spin():
                end = time.thread_time() + 0.02
                while time.thread_time() < end:
                    pass
            repeat(spin)
        def in_child(function):
            os.wait() if os.fork() else (function(), os._exit(0))
        init()
        if RANK == 1:
            hpcdl.recv(np.ones(1), 2)
        if RANK == 2:
            %s
            hpcdl.send(np.ones(1), 1)
        report(hpcdl.allreduce(1, op=hpcdl.Sum))
    """
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libnvidia-ml.so.1"]
    subprocess.run(command, input=BUSY_NVML, text=True, check=True, timeout=60)

    def run(kind):
        env = {**WARN, "HPCDL_STALL_IDLE_SECONDS": "3"}
        env.update({"LD_LIBRARY_PATH": str(tmp_path)} if kind == "gpu" else {})
        return run_ranks(3, program % WORK[kind], env=env)

    with ThreadPoolExecutor(len(WORK)) as pool:
        for job in pool.map(run, WORK):
            assert job.results == [3] * 3 and "did not call it (slow)" in job.output


@pytest.mark.parametrize("launcher", ["hpcdl", pytest.param("mpich", marks=pytest.mark.slow)])
def test_a_job_ends_once_no_rank_works_although_its_waits_poll(launcher):
    program = """
        import subprocess
        init()
        with subprocess.Popen("cat", stdin=subprocess.PIPE):  # as a loader's idle worker
            early = hpcdl.recv_async(np.ones(1), 1 - RANK)
            report(outcome(hpcdl.allreduce, 1, name=f"only {RANK}"))
    """
    env = {"HPCDL_STALL_IDLE_SECONDS": "2", "HPCDL_TRANSPORT": "mpi" * (launcher == "mpich")}
    job = run_ranks(2, program, launcher=launcher, env=env)
    assert all(result.startswith("StalledError") for result in job.results)
    assert "The job ends now, since no rank has worked for 2 s" in job.output


def test_a_rank_may_wait_in_join_for_any_time():
    program = """
        init()
        if RANK == 1:
            time.sleep(3)
        report(hpcdl.join())
    """
    assert run_ranks(2, program, env=END).results == [1, 1]


def test_the_time_for_which_a_whole_job_was_suspended_is_no_stall():
    program = """
        import subprocess
        init()
        ranks = " ".join(map(str, hpcdl.allgather_object(os.getpid())))
        if RANK == 1:
            wait_for("waiting")
            subprocess.run(f"kill -STOP {ranks}; sleep 3; kill -CONT {ranks}; sleep .3", shell=True)
        handle = hpcdl.allreduce_async(np.ones(1))
        announce("waiting")
        report(hpcdl.synchronize(handle).tolist())
    """
    job = run_ranks(2, program, env={"HPCDL_STALL_SHUTDOWN_SECONDS": "3"})
    assert job.results == [[1], [1]]


def test_a_timeout_also_limits_the_making_of_its_group():
    program = """
        from hpcdl.runtime.ops.set_registry import add_group
        init()
        if RANK == 0:
            report(outcome(add_group, [0, 1], 0.2))
            announce("failed")
        wait_for("failed")
    """
    error = run_ranks(2, program).results[0]
    assert error.startswith("StalledError") and "all of ranks 0-1 to make that group" in error
