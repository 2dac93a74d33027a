"""Every collective, in every form, and its gradient."""

import horovod.torch as hvd
import torch
from recording import case, counting, noise, warned

REDUCIBLE = (torch.int32, torch.int64, torch.float16, torch.float32, torch.float64)
MOVABLE = (*REDUCIBLE, torch.uint8, torch.int8, torch.int16)
OPS = (hvd.Average, hvd.Sum, hvd.Min, hvd.Max, hvd.Product)
SCALED = {"prescale_factor": 0.5, "postscale_factor": 3.0}


def wait_all(handles):
    return [hvd.synchronize(handle) for handle in handles]


@case
def topology():
    names = ("rank", "size", "local_rank", "local_size", "cross_rank", "cross_size")
    constants = [hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product]
    return [getattr(hvd, name)() for name in names], hvd.mpi_ops.is_homogeneous(), constants


@case
def allreduce_ops_and_dtypes():
    return wait_all(
        [hvd.allreduce_async(counting(2, 3, dtype=d), op=op) for d in REDUCIBLE for op in OPS]
    )


@case
def allreduce_scaled():
    return wait_all(
        [
            hvd.allreduce_async(counting(7, dtype=d), op=op, **SCALED)
            for d in REDUCIBLE
            for op in OPS
        ]
    )


@case
def integers_truncate_toward_zero():
    x = torch.tensor([-3, 3, -1, 1, -7, 7]) * (hvd.rank() == 0)
    return hvd.allreduce(x), hvd.allreduce(
        x.int() + 1, op=hvd.Sum, prescale_factor=0.3, postscale_factor=-1.5
    )


@case
def allreduce_forms():
    x, y, z = noise(3), noise(3, seed=1), noise(3, seed=2)
    return {
        "copy": [hvd.allreduce(x), x],
        "in place": [hvd.allreduce_(y) is y, y],
        "async in place": [hvd.synchronize(hvd.allreduce_async_(z)) is z, z],
        "0-d": hvd.allreduce(torch.tensor(hvd.rank() + 0.5)),
        "empty": hvd.allreduce(torch.empty(0, 3)),
        "positional": hvd.allreduce(x, None, "named", hvd.Compression.none, hvd.Sum, 2.0, 3.0),
        "fp16": hvd.allreduce(counting(4) + 1e-5, compression=hvd.Compression.fp16),
        "fp16 of integers": hvd.allreduce(torch.tensor([70001]), compression=hvd.Compression.fp16),
    }


@case
def legacy_average():
    return [warned(hvd.allreduce, noise(2), average=flag) for flag in (True, False)]


@case
def custom_compressor():
    class Negated:
        compress = staticmethod(lambda tensor: (-tensor, 10))
        decompress = staticmethod(lambda tensor, ctx: ctx - tensor)

    return hvd.allreduce(noise(3), compression=Negated, op=hvd.Max)


@case
def grouped_allreduce_forms():
    def group():
        return [noise(3), noise(2, 2, seed=1)]

    kept = group()
    return {
        "copy": hvd.grouped_allreduce(group(), op=hvd.Sum, **SCALED),
        "in place": [hvd.grouped_allreduce_(kept), kept],
        "async": hvd.synchronize(hvd.grouped_allreduce_async(group())),
        "async in place": hvd.synchronize(hvd.grouped_allreduce_async_(group(), op=hvd.Max)),
    }


@case
def allgather_forms():
    rows = hvd.rank()
    group = [noise(rows + 1), noise(2, 2, seed=1)]
    return {
        "dtypes": wait_all([hvd.allgather_async(counting(rows, 2, dtype=d)) for d in MOVABLE]),
        "blocking": hvd.allgather(noise(rows + 1, 2)),
        "grouped": hvd.grouped_allgather(group),
        "grouped async": hvd.synchronize(hvd.grouped_allgather_async(group)),
    }


@case
def broadcast_forms():
    root, x, y, z = hvd.size() - 1, noise(3), noise(3, seed=1), noise(3, seed=2)
    return {
        "dtypes": wait_all([hvd.broadcast_async(counting(3, dtype=d), root) for d in MOVABLE]),
        "copy": [hvd.broadcast(x, root), x],
        "in place": [hvd.broadcast_(y, 0) is y, y],
        "async in place": [hvd.synchronize(hvd.broadcast_async_(z, root_rank=1)) is z, z],
        "0-d": hvd.broadcast(torch.tensor(hvd.rank()), root),
    }


@case
def alltoall_forms():
    size = hvd.size()
    splits = [(hvd.rank() + peer) % 3 for peer in range(size)]
    return {
        "dtypes": wait_all([hvd.alltoall_async(counting(size, dtype=d)) for d in MOVABLE]),
        "even": hvd.alltoall(noise(2 * size, 2)),
        "list": hvd.alltoall(noise(sum(splits), 2), splits),
        "tensor": hvd.alltoall(noise(sum(splits)), torch.tensor(splits, dtype=torch.int32)),
        "spare rows": hvd.alltoall(noise(sum(splits) + 2), splits),
    }


@case
def reducescatter_forms():
    rows, group = 2 * hvd.size() + 1, [noise(5), noise(4, 2, seed=1)]
    return {
        "dtypes": wait_all([hvd.reducescatter_async(counting(rows, dtype=d)) for d in REDUCIBLE]),
        "scaled": hvd.reducescatter(noise(rows, 2), op=hvd.Sum, **SCALED),
        "fewer rows than ranks": hvd.reducescatter(noise(1, 2)),
        "fp16": hvd.reducescatter(counting(rows), compression=hvd.Compression.fp16),
        "grouped": hvd.grouped_reducescatter(group, op=hvd.Sum),
        "grouped async": hvd.synchronize(hvd.grouped_reducescatter_async(group)),
    }


@case
def handles_and_order():
    names = ["a", "b", "c"] if hvd.rank() % 2 else ["c", "b", "a"]
    handles = {name: hvd.allreduce_async(noise(2, seed=ord(name)), name=name) for name in names}
    hvd.barrier()
    while not hvd.poll(handles["a"]):
        pass
    results = [hvd.synchronize(handles[name]) for name in "abc"]
    return results, isinstance(handles["a"], int), hvd.synchronize(handles["a"])


@case
def sparse_allreduce():
    x = torch.sparse_coo_tensor([[0, hvd.rank() + 1, 0]], noise(3, 2), (6, 2))
    return [hvd.sparse_allreduce_async(x, f"sparse{op}", op)() for op in (hvd.Average, hvd.Sum)]


@case
def objects():
    rank = hvd.rank()
    return [
        hvd.broadcast_object({"rank": rank}, root_rank=1),
        hvd.broadcast_object([1, (2,)] if rank == 0 else None, name="only the root"),
        hvd.broadcast_object(lambda: rank, 1)(),
        hvd.allgather_object({"text": "x" * rank}),
    ]


def gradients(collective, *shapes):
    inputs = [noise(*shape, seed=n).requires_grad_() for n, shape in enumerate(shapes)]
    outputs = collective(*inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    sum((each * noise(*each.shape, seed=9)).sum() for each in outputs).backward()
    return [each.grad for each in inputs]


@case
def gradient_of_allreduce():
    return [gradients(lambda x, op=op: hvd.allreduce(x, op=op, **SCALED), [3]) for op in OPS]


@case
def gradient_of_allgather():
    return gradients(hvd.allgather, [hvd.rank() + 1, 2])


@case
def gradient_of_broadcast():
    return gradients(lambda x: hvd.broadcast(x, 1), [3])


@case
def gradient_of_alltoall():
    splits = [(hvd.rank() + peer) % 2 + 1 for peer in range(hvd.size())]
    uneven = gradients(lambda x: hvd.alltoall(x, splits)[0], [sum(splits), 2])
    return uneven, gradients(hvd.alltoall, [hvd.size()])


@case
def gradient_of_reducescatter():
    return [
        gradients(lambda x, op=op: hvd.reducescatter(x, op=op, **SCALED), [5, 2]) for op in OPS[:2]
    ]


@case
def gradient_of_grouped_allreduce():
    return gradients(lambda *xs: hvd.grouped_allreduce(list(xs), **SCALED), [3], [2, 2])


@case
def gradient_of_grouped_allgather():
    return gradients(lambda *xs: hvd.grouped_allgather(list(xs)), [hvd.rank() + 1], [2, 2])


@case
def gradient_of_grouped_reducescatter():
    return gradients(lambda *xs: hvd.grouped_reducescatter(list(xs), op=hvd.Sum), [5], [4, 2])


@case
def adasum():
    size, rank = hvd.size(), hvd.rank()
    inputs = [noise(33), noise(4, 5, dtype=torch.float64), torch.eye(size)[rank], torch.ones(9)]
    inputs.append(noise(8) * (rank % 2))
    return [hvd.allreduce(x, op=hvd.Adasum) for x in inputs]


@case
def adasum_is_per_tensor_when_fused():
    group = [noise(16), noise(7, seed=1) * 100, noise(1, seed=2)]
    return hvd.grouped_allreduce(group, op=hvd.Adasum), hvd.allreduce(
        group[0], op=hvd.Adasum, **SCALED
    )
