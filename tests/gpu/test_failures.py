"""NCCL and the GPU fail as a lost peer does, on the simulated GPU."""

import pytest

from support.gpu import run_on_simulated_gpus, simulated_gpus

pytestmark = pytest.mark.slow

# The collective returns at once. The program then blocks on its stream, outside hpcdl.
USE_A_RESULT = """
def use_a_result():
    total = api.allreduce(array([1]), name="loss").numpy()
    report("saved a checkpoint")

api.allreduce(array([0])).numpy()
"""


def test_an_asynchronous_error_raises_before_garbage_is_used_and_init_recovers():
    program = """
# This thread hears of the failure first, which must not pass for the program's hearing of it.
listener = threading.Thread(target=outcome, args=(hpcdl.recv, np.zeros(1), 1 - RANK))
listener.start()
number("nccl reports an error", RANK)
report(outcome(use_a_result))
listener.join()
hpcdl.shutdown()
assert number("nccl communicators") == 0 and gpu.device.has_context(0) & 1 == (RANK == 0)
number("nccl reports an error", -RANK)
init()
assert api.allreduce(array([1]), op=api.Sum).numpy() == 2
"""
    job = run_on_simulated_gpus("nccl", 2, USE_A_RESULT + program)
    for (error,) in job.reports:
        assert error.startswith("StoppedError")
        assert "rank 1 on" in error and 'NCCL reported "remote process exited"' in error


def test_a_hang_times_out_and_names_the_operation():
    program = 'number("nccl hangs", 1)\nreport(outcome(use_a_result))'
    env = {"HPCDL_NCCL_TIMEOUT_SECONDS": "3"}
    for (error,) in run_on_simulated_gpus("nccl", 2, USE_A_RESULT + program, env=env).reports:
        assert "had not finished allreduce 'loss' among ranks 0" in error


def test_a_groups_timeout_takes_the_place_of_nccls():
    program = """
        from hpcdl.runtime.ops.set_registry import add_group
        patient = add_group([0, 1], 3600)
        api.allreduce(array([0]), process_set=patient)
        gpu.occupy(2000)
        report(api.allreduce(array([1]), op=api.Sum, process_set=patient).numpy())
    """
    job = run_on_simulated_gpus("nccl", 2, program, env={"HPCDL_NCCL_TIMEOUT_SECONDS": "1"})
    assert job.results == [[2], [2]]


def test_a_peer_that_dies_under_a_running_kernel_is_named():
    program = """
if RANK == 1:
    number("nccl hangs", 1)
    api.allreduce(array([1]), name="loss")
    os.kill(os.getpid(), signal.SIGKILL)
report(outcome(use_a_result))
"""
    job = run_on_simulated_gpus("nccl", 2, USE_A_RESULT + program, check=False)
    assert job.returncodes == [0, -9]
    (error,) = job.reports[0]
    assert error.startswith("StoppedError") and "rank 1 on" in error and "died" in error


def test_a_rank_that_exits_lets_its_kernels_finish():
    program = """
        api.allreduce(array([0]))
        gpu.occupy(700)
        total = api.allreduce(array([1]), op=api.Sum)
        if RANK == 0:
            assert total.numpy() == 2
    """
    run_on_simulated_gpus("nccl", 2, program)


def test_a_rank_that_exits_awaits_its_peers_kernels_and_finalizes_nccl():
    program = """
        from harness import FOLDER
        api.allreduce(array([0])).numpy()
        number("nccl receives late", 1500 * RANK)
        result = api.broadcast(array([5]), 0)
        if RANK == 1:
            time.sleep(1)
            assert not (FOLDER / "event.left").exists() and result.numpy() == 5
            wait_for("left")  # so it has not had to wait for this rank's own end
        hpcdl.shutdown()
        announce("left")
        report([number(f"nccl {what}") for what in ("finalizations", "aborts", "communicators")])
    """
    assert run_on_simulated_gpus("nccl", 2, program, timeout=40).results == [[1, 0, 0]] * 2


def test_a_launch_that_cannot_connect_is_aborted_and_even_that_may_hang():
    program = """
number("nccl's launch cannot connect", 1)
number("nccl's abort hangs", RANK)
report(outcome(use_a_result))
hpcdl.shutdown()
assert number("nccl aborts") == 1
"""
    env = {"HPCDL_NCCL_TIMEOUT_SECONDS": "1"}
    job = run_on_simulated_gpus("nccl", 2, USE_A_RESULT + program, env=env, timeout=40)
    assert all("had not finished allreduce 'loss'" in error for error in job.results)


def test_mpi_delivers_what_it_has_queued_while_the_program_waits_for_nccl():
    program = """
        api.allreduce(array([0])).numpy()
        number("mpi queues its sends", RANK)
        report(api.allreduce(array([1]), op=api.Sum).numpy())
    """
    env = {"HPCDL_NCCL_TIMEOUT_SECONDS": "10"}
    env["HPCDL_NCCL_LIBRARY"] = simulated_gpus("nccl")["HPCDL_NCCL_LIBRARY"]
    assert run_on_simulated_gpus("mpi", 2, program, env=env, nodes="ab").results == [[2], [2]]


def test_an_old_nccl_gets_calls_that_block():
    program = """
        number("nccl is old", 1)
        assert api.allreduce(array([1]), op=api.Sum).numpy() == 2
        hpcdl.shutdown()
        assert number("nccl finalizations") == 1
    """
    run_on_simulated_gpus("nccl", 2, program)


@pytest.mark.parametrize("is_old", [0, 1])
def test_nccl_that_cannot_connect_times_out(is_old):
    program = f'number("nccl is old", {is_old})\nnumber("nccl cannot connect", RANK)\n'
    program += "report(outcome(api.allreduce, array([1])))"
    job = run_on_simulated_gpus("nccl", 2, program, env={"HPCDL_NCCL_TIMEOUT_SECONDS": "1"})
    assert all("NCCL did not connect" in error for error in job.results)


@pytest.mark.parametrize("route", ["staged", "nccl"])
def test_a_fault_on_one_gpu_raises_everywhere(route):
    program = """
def go_on():
    while True:
        api.allreduce(array([1])).numpy()
        number("illegal access", RANK)
report(outcome(go_on))
"""
    for error in run_on_simulated_gpus(route, 2, program).results:
        assert "rank 1 on" in error and "an illegal memory access" in error


def test_scratch_space_takes_what_the_framework_only_caches():
    program = """
        gpu.gpu.free_cache = lambda: number("memory is full", -1)
        tensors = [array([RANK]), array([RANK, RANK])]
        number("memory is full", 1)
        api.grouped_allreduce_(tensors)
        assert tensors[1].tolist() == [0.5, 0.5] and number("memory is full") == 0
    """
    run_on_simulated_gpus("nccl", 2, program)


def test_a_rank_whose_gpu_has_faulted_can_exit():
    program = """
gpu.occupy(600_000, until="illegal access")
api.allreduce(array([1]))
number("illegal access", 1)
"""
    run_on_simulated_gpus("nccl", 2, USE_A_RESULT + program, timeout=30, check=False)
