"""PyTorch's front end and backend with GPU tensors."""

from pathlib import Path

import pytest

from support.gpu import real_gpus, simulated_gpus
from support.ranks import run_ranks

TRAIN = Path(__file__).with_name("train.py")


@pytest.mark.slow
@pytest.mark.parametrize("route", ["staged", "nccl"])
def test_training_on_the_simulated_gpu(route):
    env = {**simulated_gpus(route), "TEST_DEVICE": "cpu"}
    assert run_ranks(2, TRAIN, env=env).results == [route] * 2


@pytest.mark.parametrize("route", ["staged", "nccl"])
def test_training_on_cuda(route):
    env = {**real_gpus(route), "TEST_DEVICE": "cuda"}
    assert run_ranks(2, TRAIN, env=env).results == [route] * 2


def test_a_device_that_the_build_lacks_goes_through_the_cpu_with_one_warning():
    program = """
        import warnings
        import torch, torch._lazy.ts_backend
        import hpcdl.torch as hvd

        torch._lazy.ts_backend.init()
        hvd.init()
        warnings.simplefilter("always")
        mine = torch.full((2,), RANK + 1.0, device="lazy")
        calls = hvd.allreduce, hvd.allgather, hvd.alltoall, hvd.reducescatter
        results = [call(mine) for call in calls]
        results += [hvd.broadcast(mine, 1), hvd.allreduce_(mine, op=hvd.Sum)]
        assert results[-1] is mine and all(each.device.type == "lazy" for each in results)
        report([each.cpu() for each in results])
        with raises(ValueError, "meta device"):
            hvd.allreduce(torch.ones(1, device="meta"))
    """
    job = run_ranks(2, program)
    for results in job.results:
        assert results == [[1.5] * 2, [1, 1, 2, 2], [1, 2], [1.5], [2, 2], [3, 3]]
    assert job.output.count("copies tensors on lazy to the CPU") == 2
