"""Each way to train gives what one process gets from all the data."""

import contextlib
import copy

import torch
import torch.distributed as dist
from harness import FOLDER, RANK, SIZE
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch_device import DEVICE

_OLD = "needs torch 2.6" if torch.__version__ < "2.6" else None
_MINE = slice(RANK, None, SIZE)
if not _OLD:
    import torch.distributed._functional_collectives as functional
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, parallel


def _model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 7)).double()


def _train(model, rows=slice(None), optimizer=None, passes=1, tokens=False):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    generator = torch.Generator(DEVICE).manual_seed(1)
    for _ in range(3):
        optimizer.zero_grad()
        for left in reversed(range(passes)):
            batch = torch.rand(2 * SIZE, 5, generator=generator, dtype=torch.float64)
            quiet = left and hasattr(model, "no_sync")
            with model.no_sync() if quiet else contextlib.nullcontext():
                model(((batch * 9).long() if tokens else batch)[rows]).square().mean().backward()
        optimizer.step()
    return model


def _same(model, reference):
    values = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    torch.testing.assert_close(values, list(reference.parameters()), rtol=0, atol=1e-12)


def ddp():
    for options in ({}, {"gradient_as_bucket_view": True}, {"static_graph": True}):
        model = DistributedDataParallel(_model(RANK), bucket_cap_mb=1e-4, **options)
        _same(_train(model, _MINE), _train(_model()))


def ddp_with_accumulation_and_a_hook():
    model = DistributedDataParallel(_model(RANK))
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    _same(_train(model, _MINE, passes=2), _train(_model(), passes=2))


def ddp_with_an_unused_parameter_and_a_buffer():
    reference = _model()
    reference.unused = nn.Parameter(torch.ones(2))
    model = copy.deepcopy(reference)
    model.register_buffer("owner", torch.tensor(RANK))
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    _same(_train(wrapped, _MINE), _train(reference))
    assert model.owner == 0


def ddp_compiled():
    model = _model(RANK)
    model.register_buffer("owner", torch.tensor(RANK))  # broadcast inside each forward()
    compiled = torch.compile(DistributedDataParallel(model), backend="aot_eager")
    _same(_train(compiled, _MINE), _train(_model()))


def collectives_inside_a_compiled_function():
    def function(tensor):
        doubled = tensor * 2
        dist.all_reduce(doubled, async_op=True).wait()
        dist.broadcast(doubled, 1, async_op=True).get_future().wait()
        dist.barrier()
        return doubled + 1

    assert torch.compile(function, backend="aot_eager")(torch.ones(1)) == 2 * SIZE + 1


def ddp_with_sparse_gradients():
    reference = nn.Embedding.from_pretrained(_model()[0].weight.data, freeze=False, sparse=True)
    model = DistributedDataParallel(copy.deepcopy(reference))
    _same(_train(model, _MINE, tokens=True), _train(reference, tokens=True))


def ddp_with_uneven_inputs():
    model = DistributedDataParallel(_model())
    with model.join():
        for _ in range(RANK + 1):
            _train(model, _MINE)
    dist.all_gather_object(weights := [None] * SIZE, model.module[0].weight.tolist())
    assert weights == [weights[0]] * SIZE


def zero_redundancy_optimizer():
    model, reference = DistributedDataParallel(_model(RANK)), _model()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    _train(reference, optimizer=torch.optim.Adam(reference.parameters(), 0.01))
    _same(_train(model, _MINE, optimizer), reference)
    optimizer.consolidate_state_dict()
    assert RANK != 0 or len(optimizer.state_dict()["state"]) == 4


def _sharded(mesh, seed=0):
    model = _model(seed)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def checkpoints_are_saved_in_the_background_on_the_group_that_trains():
    if _OLD or DEVICE != "cpu":
        return _OLD or "staging needs a real GPU"
    saves = [
        checkpoint.async_save({"step": torch.tensor(step)}, checkpoint_id=FOLDER / f"step{step}")
        for step in range(2)
    ]
    saved = False
    while not saved:
        # These are the calls that a save makes, too.
        dist.all_gather_object(states := [None] * SIZE, (RANK, all(s.done() for s in saves)))
        assert [rank for rank, _ in states] == list(range(SIZE))
        saved = all(done for _, done in states)
    for step, save in enumerate(saves):
        save.result()
        checkpoint.load(state := {"step": torch.tensor(-1)}, checkpoint_id=FOLDER / f"step{step}")
        assert state["step"] == step


def fsdp2_and_its_checkpoint():
    if _OLD:
        return _OLD
    mesh, reference = init_device_mesh(DEVICE, (SIZE,)), _train(_model())
    model = _train(_sharded(mesh), _MINE)
    _same(model, reference)
    checkpoint.save(model.state_dict(), checkpoint_id=FOLDER / "checkpoint")
    resumed = _sharded(mesh, seed=1)
    checkpoint.load(resumed.state_dict(), checkpoint_id=FOLDER / "checkpoint")
    _same(resumed, reference)


def hybrid_sharding():
    if _OLD:
        return _OLD
    shape = (SIZE // 2, 2) if SIZE % 2 == 0 else (SIZE, 1)
    mesh = init_device_mesh(DEVICE, shape, mesh_dim_names=("replicate", "shard"))
    _same(_train(_sharded(mesh), _MINE), _train(_model()))


def tensor_parallelism():
    if _OLD:
        return _OLD
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(_model(), init_device_mesh(DEVICE, (SIZE,)), plan)
    _same(_train(model), _train(_model()))


def redistributing_a_dtensor():
    if _OLD:
        return _OLD
    mesh, whole = init_device_mesh(DEVICE, (SIZE,)), torch.arange(35.0).view(5, 7)
    tensor = distribute_tensor(whole, mesh, [Shard(0)])
    assert tensor.sum().full_tensor() == whole.sum()
    for placement in (Shard(1), Replicate(), Shard(0)):
        tensor = tensor.redistribute(mesh, [placement])
        assert torch.equal(tensor.full_tensor(), whole)


def functional_collectives():
    if _OLD:
        return _OLD
    world, mine, total = dist.group.WORLD, torch.full((SIZE,), RANK + 1.0), sum(range(SIZE + 1))
    everybody = list(range(1, SIZE + 1))
    assert functional.all_reduce(mine, "sum", world).tolist() == [total] * SIZE
    assert functional.broadcast(mine, 1, world).tolist() == [2] * SIZE
    assert functional.all_gather_tensor(mine[:1], 0, world).tolist() == everybody
    assert functional.reduce_scatter_tensor(mine, "sum", 0, world).tolist() == [total]
    assert functional.all_to_all_single(mine, None, None, world).tolist() == everybody
    dist.all_reduce(unwaited := functional.all_reduce(mine, "sum", world))
    assert unwaited.tolist() == [total * SIZE] * SIZE
    doubled = torch.compile(
        lambda x: functional.all_reduce(x, "sum", world) * 2, backend="aot_eager"
    )
    assert doubled(mine).tolist() == [2 * total] * SIZE
