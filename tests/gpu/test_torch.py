"""PyTorch's front end and backend with GPU tensors."""

from pathlib import Path

import pytest

from support import framework_variables
from support.gpu import simulated_gpus
from support.ranks import run_ranks


@pytest.mark.slow
@pytest.mark.parametrize("route", ["staged", "nccl"])
def test_cases_on_the_simulated_gpu(route):
    cases = Path(__file__).with_name("simulated_torch_cases.py")
    assert run_ranks(2, cases, env=simulated_gpus(route)).results == [route] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "resent"), [("nccl", [False, True, True]), ("staged", [False] * 3)]
)
def test_keras_gives_up_float16_where_pytorch_does(route, resent):
    program = """
        import keras, torch, torch_on_simulated_gpu
        import hpcdl.keras as hvd

        hvd.init()
        for value, factor in (50_001.0, 1), (50_001.0, 1.25), (1e-4, 1):
            weight = keras.Variable([0.0])
            optimizer = hvd.DistributedOptimizer(
                keras.optimizers.SGD(1.0),
                compression=hvd.Compression.fp16,
                gradient_predivide_factor=factor,
            )
            optimizer.apply([torch.tensor([value])], [weight])
            error = abs(weight.value / value + 1).item()
            assert error < 2e-3, (value, factor, weight.value)
            report(error < 1e-6)
    """
    env = {**framework_variables("keras"), **simulated_gpus(route), "KERAS_BACKEND": "torch"}
    assert run_ranks(2, program, env=env).reports == [resent] * 2


@pytest.fixture(scope="module")
def job_without_gpus():
    program = """
        import warnings
        import torch, torch._lazy.ts_backend
        torch.cuda.device_count = lambda: 2
        import hpcdl.torch as hvd
        from hpcdl.torch.gpu import gpu, is_native

        torch._lazy.ts_backend.init()
        hvd.init()
        warnings.simplefilter("always")
        mine = torch.full((3,), RANK + 1.0, device="lazy")
        calls = hvd.allreduce, hvd.allgather, hvd.alltoall, hvd.reducescatter
        results = [call(mine) for call in calls]
        results += [hvd.broadcast(mine, 1), hvd.allreduce_(mine, op=hvd.Sum)]
        assert results[-1] is mine and all(each.device.type == "lazy" for each in results)
        report({"gpu": hvd.gpu_index(), "lazy": [each.cpu() for each in results]})
        with raises(ValueError, "meta device"):
            hvd.allreduce(torch.ones(1, device="meta"))

        gpu.vendor = lambda: ""
        assert not any(is_native(torch.device("cuda", 0)) for _ in range(2))
    """
    return run_ranks(3, program, env={"CUDA_VISIBLE_DEVICES": ""})


def test_surplus_ranks_share_the_gpus_that_torch_counts(job_without_gpus):
    assert [each["gpu"] for each in job_without_gpus.results] == [0, 1, 0]


def test_a_cpu_only_build_says_once_how_to_get_the_fast_route(job_without_gpus):
    assert job_without_gpus.output.count("fast route, install it again with `HPCDL_GPU=") == 3


def test_a_device_that_the_build_lacks_goes_through_the_cpu_with_one_warning(job_without_gpus):
    expected = [[2] * 3, [1, 1, 1, 2, 2, 2, 3, 3, 3], [1, 2, 3], [2], [2] * 3, [6] * 3]
    assert [each["lazy"] for each in job_without_gpus.results] == [expected] * 3
    assert job_without_gpus.output.count("copies tensors on lazy to the CPU") == 3
