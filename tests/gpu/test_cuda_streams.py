"""hpcdl among PyTorch's own streams, allocator and autograd threads."""

import textwrap

import pytest

from support.gpu import torch_gpus
from support.ranks import run_ranks

START = """
import gc, warnings
import torch, torch.distributed as dist
import hpcdl.torch as hvd
from torch import nn

hvd.init()
torch.cuda.set_device(hvd.gpu_index())

def make_model():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(5))).cuda()

def wrapped_sgd(model, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)
"""
two_routes = pytest.mark.parametrize("route", ["staged", "nccl"])


def run(route, program, start=START, **options):
    launcher, env = torch_gpus(route)
    options.setdefault("launcher", launcher)
    return run_ranks(2, start + textwrap.dedent(program), env=env, **options)


def test_how_often_a_step_makes_the_host_wait():
    program = """
        def wait_for_event(event, wait=torch.cuda.Event.synchronize):
            warnings.warn("called a synchronizing method of an event")  # torch's mode misses it
            wait(event)

        torch.cuda.Event.synchronize, torch.cuda.Event.query = wait_for_event, lambda _: False

        def waits(model, optimizer, clip=False):
            batch = torch.ones(2, 8, device="cuda")
            for step in range(6):  # the sixth does not look for values that float16 loses
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always")
                    torch.cuda.set_sync_debug_mode("warn")
                    optimizer.zero_grad()
                    model(batch).sum().backward()
                    if clip:
                        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                    optimizer.step()
                    torch.cuda.set_sync_debug_mode("default")
            return sum("called a synchronizing" in str(each.message) for each in caught)

        counts = {}
        for name in ("none", "bf16", "fp16", "clipped"):
            model, compression = make_model(), getattr(hvd.Compression, name, hvd.Compression.none)
            optimizer = wrapped_sgd(model, compression=compression)
            counts[name] = waits(model, optimizer, clip=name == "clipped")
        dist.init_process_group("hpcdl")
        model = nn.parallel.DistributedDataParallel(make_model())
        counts["ddp"] = waits(model, torch.optim.SGD(model.parameters(), 0.1))
        report(counts)

        if simulation := sys.modules.get("simulated_kernels"):
            assert simulation.number("device synchronisations") == 0
    """
    expected = {"none": 0, "bf16": 0, "fp16": 1, "clipped": 1, "ddp": 0}
    assert run("nccl", program).results == [expected] * 2


def test_a_script_that_never_sets_its_device_opens_no_other_gpu():
    program = """
        model = nn.Linear(8, 8).to(device := torch.device("cuda", hvd.gpu_index()))
        optimizer = wrapped_sgd(model)
        model(hvd.allgather(torch.ones(1, 8, device=device))).sum().backward()
        optimizer.step()
        dist.init_process_group("hpcdl")
        first = dist.all_reduce(model.bias.data, async_op=True).get_future()
        (ended := dist.all_reduce(model.bias.data, async_op=True)).wait()
        futures = first, ended.get_future()
        with torch.cuda.device(device):  # or in torch 2.11, any future's wait() opens GPU 0
            [each.wait() for each in futures]
        hvd.shutdown()
        in_use = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
        assert [*in_use] == [device.index]
    """
    run("nccl", program, START.replace("torch.cuda.set_device(hvd.gpu_index())", ""))


@two_routes
@pytest.mark.parametrize("compression", ["none", "fp16"])
def test_layers_on_side_streams(route, compression):
    program = f"""
        model, expected = make_model(), make_model()
        optimizer = wrapped_sgd(model, compression=hvd.Compression.{compression})
        optimizer.step(), optimizer.step()  # the third step makes no routine checks
        streams = [torch.cuda.Stream() for _ in model]
        batches = [torch.full((2, 8), rank + 1.0, device="cuda") for rank in range(SIZE)]
        values, before = batches[RANK], torch.cuda.current_stream()
        for layer, stream in zip(model, streams):
            stream.wait_stream(before)
            with torch.cuda.stream(before := stream):
                values.record_stream(stream)
                values = layer(values)
        torch.cuda.current_stream().wait_stream(before)
        values.record_stream(torch.cuda.current_stream())
        values.mean().backward()
        expected(torch.cat(batches)).mean().backward()
        tolerance = dict(atol=1e-3, rtol=0) if {compression == "fp16"} else dict()
        for mine, theirs in zip(model.parameters(), expected.parameters()):
            torch.testing.assert_close(mine.grad, theirs.grad, **tolerance)
    """
    run(route, program)


@two_routes
def test_the_allocator_does_not_hand_out_memory_that_hpcdl_still_uses(route):
    program = """
        dist.init_process_group("hpcdl")
        side = torch.cuda.Stream()

        def strided():
            return torch.full((6, 40), RANK + 1.0, device="cuda").T

        def litter():
            [torch.zeros(240 * factor, device="cuda") for factor in (1, 1, 2, 2)]

        for _ in range(10):
            for start in (hvd.allreduce_async, hvd.allreduce_async_, hvd.allgather_async):
                given = strided()
                handle = start(given)
                litter()
                with torch.cuda.stream(side):
                    given.record_stream(side)
                    mean = hvd.synchronize(handle).mean()
                del given
                litter()
                with torch.cuda.stream(side):
                    assert mean == 1.5

            parts = [strided(), strided()]
            work = dist.all_gather(parts, strided(), async_op=True)
            litter()
            work.wait()
            assert parts[1].mean() == 2
            dist.all_reduce(strided(), async_op=True)
            dist.barrier()
            litter()
    """
    run(route, program)


@two_routes
def test_a_thousand_allgathers_leave_torchs_memory_flat(route):
    program = """
        def reserved_after(count):
            for step in range(count):
                hvd.allgather(torch.ones(3000 + (step + RANK) % 100, device="cuda"))
            return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

        assert reserved_after(100) == reserved_after(1000)
    """
    run(route, program)


@pytest.mark.parametrize(
    "call",
    [
        "all_gather_into_tensor(whole(), half()",
        "all_gather([half(), half()], half()",
        "reduce_scatter_tensor(half(), whole()",
        "all_to_all_single(whole(), whole()",
        "all_reduce(whole()",
    ],
    ids=lambda call: call.partition("(")[0],
)
def test_asynchronous_calls_take_no_more_memory_while_the_gpu_lags(call):
    program = f"""
        dist.init_process_group("hpcdl")
        half = lambda: torch.empty(1 << 16, device="cuda")
        whole = lambda: torch.empty(1 << 17, device="cuda")

        def peak_of(count):
            for _ in range(count):
                work = dist.{call}, async_op=True)
                time.sleep(0.01)  # so that it is delivered before the wait
                work.wait()
            return torch.cuda.max_memory_reserved()

        before = peak_of(1)
        torch.cuda._sleep(2_000_000_000)
        assert peak_of(20) <= before + (2 << 20)

        dist.{call}, async_op=True)  # and nobody waits
        dist.{call}, async_op=True).get_future().wait()
        cycle = whole()
        cycle.work = dist.all_reduce(cycle, async_op=True)
        dist.barrier()
        del cycle
        time.sleep(0.1)  # for the thread that completes futures
        gc.collect()
        assert torch.cuda.memory_allocated() == 0
    """
    run("nccl", program)


@two_routes
def test_a_peer_that_dies_in_the_backward_pass_is_named(route):
    program = """
        model = make_model()
        optimizer = wrapped_sgd(model)
        with raises(hvd.StoppedError, "rank 1"):
            for step in range(100):
                if RANK == 1 and step == 2:
                    model[0].weight.register_hook(lambda _: os._exit(0))
                optimizer.zero_grad()
                model(torch.ones(8, device="cuda")).sum().backward()
                optimizer.step()
        torch.cuda.synchronize()
        report("went on")
    """
    assert run(route, program, launcher="by hand").results == ["went on", None]
