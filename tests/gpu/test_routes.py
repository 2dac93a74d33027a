"""Which route the ranks take, and what is refused, on the simulated GPU."""

import json
import os
import subprocess

import pytest

from support import HPCDL
from support.gpu import run_on_simulated_gpus, simulated_gpus
from support.ranks import MPIS, run_ranks

pytestmark = pytest.mark.slow

REPORT_ROUTE = """
assert api.gpu_route() is None
assert api.allreduce(array([1]), op=api.Sum).numpy() == SIZE
report([api.gpu_route(), number("nccl calls") > 0, number("MPI_Allreduce on the device") > 0])
"""
STAGED, MPI, NCCL = ["staged", False, False], ["mpi", False, True], ["nccl", True, False]


@pytest.mark.parametrize(
    ("setting", "before", "expected"),
    [
        ("auto", "", NCCL),
        ("auto", "gpu.choose(0)", MPI),
        ("auto", "if RANK: os.environ['HPCDL_NCCL_LIBRARY'] = 'none'", MPI),
        ("mpi", "", MPI),
        ("staged", "", STAGED),
    ],
)
def test_the_best_route_that_all_have_unless_one_is_asked_for(setting, before, expected):
    env = {
        "HPCDL_GPU_ROUTE": setting,
        "HPCDL_NCCL_LIBRARY": simulated_gpus("nccl")["HPCDL_NCCL_LIBRARY"],
    }
    assert run_on_simulated_gpus("mpi", 2, before + REPORT_ROUTE, env=env).results == [expected] * 2


@pytest.mark.parametrize("mpi", MPIS)
def test_an_mpi_that_is_not_gpu_aware_gets_no_gpu_address(mpi):
    job = run_on_simulated_gpus("staged", 2, REPORT_ROUTE, launcher=mpi, nodes="ab")
    assert job.results == [STAGED] * 2


@pytest.mark.parametrize(
    ("version", "variables", "expected"),
    [
        ("MVAPICH2 Version: 2.3.7", {}, STAGED),
        ("MVAPICH2 Version: 2.3.7", {"MV2_USE_CUDA": "1"}, MPI),
        ("MPI VERSION: CRAY MPICH version 8.1", {"MPICH_GPU_SUPPORT_ENABLED": "1"}, STAGED),
    ],
)
def test_an_mpi_that_was_built_for_gpus_must_also_be_switched_on(version, variables, expected):
    env = {"TEST_MPI_VERSION": version, **variables}
    assert run_on_simulated_gpus("mpi", 2, REPORT_ROUTE, env=env).results == [expected] * 2


@pytest.mark.parametrize(
    ("version", "variable"),
    [("MVAPICH2 Version: 2.3.7", "MV2_USE_CUDA"), ("MVAPICH-Plus Version: 4.0", "MVP_ENABLE_GPU")],
)
def test_mvapich_that_is_set_up_for_gpus_goes_before_nccl(version, variable):
    env = {"TEST_MPI_VERSION": version, variable: "1"}
    env["HPCDL_NCCL_LIBRARY"] = simulated_gpus("nccl")["HPCDL_NCCL_LIBRARY"]
    assert run_on_simulated_gpus("mpi", 2, REPORT_ROUTE, env=env).results == [MPI] * 2
    env = {**os.environ, **simulated_gpus("mpi"), **env, "UCX_TLS": "self,sm"}
    output = subprocess.check_output([*HPCDL, "info", "--json"], env=env, timeout=60)
    assert json.loads(output)["gpu"]["route"].startswith("mpi")


def test_one_rank_does_not_claim_a_route():
    assert run_on_simulated_gpus("nccl", 1, REPORT_ROUTE).results == [["one rank", False, False]]


@pytest.mark.parametrize("version", ["4.1.6", "5.0.5"])
def test_open_mpi_is_believed_only_when_its_route_is_asked_for(version):
    path = simulated_gpus("mpi")["HPCDL_MPI_LIBRARY"]
    program = f"""
        from types import SimpleNamespace as Fields
        from hpcdl.runtime import gpu_aware_mpi, mpi

        library, found = Fields(version="Open MPI v{version}"), Fields(library={path!r})
        mpi.load = lambda: Fields(name="Open MPI", library=library, found=found)
        assert "set HPCDL_GPU_ROUTE=mpi" in gpu_aware_mpi.why_not("cuda")
        os.environ["HPCDL_GPU_ROUTE"] = "mpi"
        assert gpu_aware_mpi.why_not("cuda") is None
    """
    run_ranks(1, program)


@pytest.mark.parametrize(
    ("routes", "reason"),
    [
        (["staged", "auto"], "HPCDL_GPU_ROUTE is staged on rank 0, but not on rank 1"),
        (["nccl", "nccl"], "found no NCCL"),
        (["mpi", "mpi"], "no GPU-aware MPI"),
    ],
)
def test_a_route_that_cannot_be_had_raises_on_all_ranks(routes, reason):
    program = f"""
        os.environ["HPCDL_GPU_ROUTE"] = {routes}[RANK]
        with raises(hpcdl.CollectiveError, {reason!r}):
            api.allreduce(array([1]))
        assert hpcdl.allreduce(np.ones(1)) == 1
    """
    run_on_simulated_gpus("staged", 2, program)


def test_misuse_is_refused_and_the_job_goes_on():
    program = """
        if RANK == 0:
            with raises(hpcdl.CollectiveError, "rank 1 called join() before using a GPU"):
                api.allreduce(array([1]))
        api.join()
        if RANK == 0:
            assert api.allreduce(array([1])).numpy() == 0.5
        api.join(RANK)

        with raises(hpcdl.MismatchError, "devices", "CUDA", "CPU"):
            api.allreduce(array([1]) if RANK else np.ones(1, "float32"))
        with raises(ValueError, "no float128"):
            api.allreduce(array([1], "float128"))
        mine = array([1])
        with gpu.on_stream(gpu.new_stream()), raises(ValueError, "GPU graph"):
            gpu.device.begin_capture(gpu.c_void_p(gpu.current_stream()))
            api.allreduce_(mine)
        gpu.choose(5)
        with raises(ValueError, f"is on GPU 5, but this rank has used GPU {RANK}"):
            api.allreduce_(mine)
        gpu.choose(RANK)
        assert api.allreduce(mine, op=api.Sum).numpy() == 2
    """
    run_on_simulated_gpus("nccl", 2, program)


def test_groups_and_messages_may_mix_cpu_and_gpu():
    program = """
        on_cpu, on_gpu = api.grouped_allreduce([np.ones(3), array([RANK])], op=api.Sum)
        assert on_cpu.tolist() == [2, 2, 2] and on_gpu.numpy() == 1
        on_gpu, on_cpu = api.grouped_allgather([array([RANK]), np.full(RANK + 1, 7)])
        assert on_gpu.numpy().tolist() == [0, 1] and on_cpu.tolist() == [7, 7, 7]
        if RANK == 0:
            api.send(array([5]), 1)
        else:
            assert api.recv(np.zeros(1, "float32"), 0) == 5
        if RANK == 0:
            assert api.recv(array([0]), 1).numpy() == 6
        else:
            api.send(np.full(1, 6, "float32"), 0)
    """
    run_on_simulated_gpus("nccl", 2, program)


@pytest.mark.parametrize("route", ["staged", "mpi", "nccl"])
def test_info_shows_the_route(route):
    env = {**os.environ, **simulated_gpus(route), "UCX_TLS": "self,sm"}
    output = subprocess.check_output([*HPCDL, "info", "--json"], env=env, timeout=60)
    gpu = json.loads(output)["gpu"]
    assert gpu["visible"] == 8
    assert gpu["route"].startswith(route)
    assert (gpu["gpu-aware mpi"] == "yes") == (route == "mpi")


@pytest.mark.parametrize("route", ["mpi", "nccl"])
def test_info_says_that_a_forced_route_is_missing(route):
    env = {**os.environ, **simulated_gpus("staged"), "HPCDL_GPU_ROUTE": route}
    output = subprocess.check_output([*HPCDL, "info", "--json"], env=env, timeout=60)
    assert f"{route}, which is not available" in json.loads(output)["gpu"]["problem"]


def test_adasum_sends_only_each_nodes_average_to_the_other():
    program = """
        total = api.allreduce(array(np.full(4000, RANK // 2 + 1)), op=api.Adasum)
        report(sum(number(f"nccl bytes to {peer}") for peer in range(4) if peer // 2 != RANK // 2))
        assert (total.numpy() == 1.5).all()
    """
    assert (
        run_on_simulated_gpus("nccl", 4, program, nodes="aabb", launcher="mpich").results
        == [4000] * 4
    )
