"""PyTorch's front end and backend with GPU tensors."""

from pathlib import Path

import pytest

from support import framework_variables
from support.gpu import simulated_gpus, torch_gpus
from support.ranks import run_ranks

TRAIN = Path(__file__).with_name("train.py")


@pytest.mark.slow
@pytest.mark.parametrize("route", ["staged", "nccl"])
def test_training_on_the_simulated_gpu(route):
    env = {**simulated_gpus(route), "TEST_DEVICE": "cpu"}
    assert run_ranks(2, TRAIN, env=env).results == [route] * 2


@pytest.mark.parametrize("route", ["staged", "nccl"])
def test_training_on_cuda(route):
    launcher, variables = torch_gpus(route)
    env = {**variables, "TEST_DEVICE": "cuda"}
    assert run_ranks(2, TRAIN, launcher=launcher, env=env).results == [route] * 2


@pytest.mark.slow
def test_a_gradient_is_sent_on_the_stream_that_made_it_and_a_device_id_is_accepted():
    program = """
        import simulated_gpu, torch, torch_on_simulated_gpu
        import torch.distributed as dist
        import hpcdl.torch as hvd
        from hpcdl.torch.tensors import operations

        hvd.init()
        model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(3)))
        made_on, sent_on = {}, {}
        for name, weight in model.named_parameters():
            made_on[name] = stream = simulated_gpu.new_stream()
            # As autograd does for a layer that ran on a side stream.
            weight.register_hook(lambda _, stream=stream: simulated_gpu.set_stream(stream))
        optimizer = torch.optim.SGD(model.parameters(), 1)
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        allreduce = operations.allreduce_in_place

        def spy(tensor, name, *rest):
            if name.endswith("weight"):
                sent_on[name[-8:]] = simulated_gpu.current_stream()
            return allreduce(tensor, name, *rest)

        operations.allreduce_in_place = spy
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        assert sent_on == made_on

        torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cuda")
        torch.accelerator.device_count = lambda: 2
        dist.init_process_group("hpcdl", device_id=torch.device("cuda", RANK))
        total = torch.ones(1)
        dist.all_reduce(total, group=dist.new_group([0, 1]))
        assert total == 2
    """
    run_ranks(2, program, env=simulated_gpus("nccl"))


float16_routes = pytest.mark.parametrize(
    ("route", "resent"), [("nccl", [False, True, True]), ("staged", [False] * 3)]
)


@pytest.mark.slow
@float16_routes
def test_float16_is_given_up_only_where_the_route_would_spoil_it(route, resent):
    program = """
        import torch, torch_on_simulated_gpu
        import hpcdl.torch as hvd

        hvd.init()
        for value, factor in (50_001.0, 1), (50_001.0, 1.25), (1e-4, 1):
            weight = torch.zeros(1, requires_grad=True)
            optimizer = hvd.DistributedOptimizer(
                torch.optim.SGD([weight], 0),
                compression=hvd.Compression.fp16,
                gradient_predivide_factor=factor,
            )
            for _ in range(3):  # the third checks the range on the GPU
                optimizer.zero_grad()
                (weight * value).backward()
                optimizer.step()
                assert abs(weight.grad / value - 1) < 2e-3
            report(abs(weight.grad / value - 1).item() < 1e-6)
    """
    assert run_ranks(2, program, env=simulated_gpus(route)).reports == [resent] * 2


@pytest.mark.slow
@float16_routes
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


def test_surplus_ranks_share_the_gpus_that_torch_counts():
    program = """
        import torch
        torch.cuda.device_count = lambda: 2
        import hpcdl.torch as hvd

        hvd.init()
        report(hvd.gpu_index())
    """
    assert run_ranks(3, program, env={"CUDA_VISIBLE_DEVICES": ""}).results == [0, 1, 0]


def test_a_cpu_only_build_says_once_how_to_get_the_fast_route():
    program = """
        import warnings
        import torch
        from hpcdl.torch.gpu import gpu, is_native

        gpu.vendor = lambda: ""
        warnings.simplefilter("always")
        assert not any(is_native(torch.device("cuda", 0)) for _ in range(2))
    """
    assert run_ranks(1, program).output.count("fast route, install it again with `HPCDL_GPU=") == 1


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


@pytest.mark.slow
def test_gpu_checksums_see_each_bit_and_its_place_but_not_the_address():
    program = """
        import torch, torch_on_simulated_gpu
        from hpcdl.torch.reduction.fingerprint import fingerprint, fingerprints

        hpcdl.init()
        for dtype in (torch.float64, torch.float32, torch.bfloat16):
            plain = torch.rand(70_001).to(dtype)
            nudged = plain.clone()
            nudged.view(torch.uint8)[-plain.element_size()] ^= 1
            shifted = torch.cat([plain[:1], plain])[1:]
            tensors = [plain, nudged, plain.flip(0), -plain, shifted, plain * 0, plain[:0]]
            numbers = fingerprints(tensors * 30)  # more than one launch takes
            assert numbers == [fingerprint(each) for each in tensors] * 30
            assert len({0, *numbers[:4]}) == 5 and numbers[4:7] == [numbers[0], 0, 0]
    """
    run_ranks(1, program, env=simulated_gpus("staged"))
