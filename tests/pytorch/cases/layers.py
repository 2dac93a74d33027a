"""Collectives inside a model, and copying a model or an optimizer to all ranks."""

import copy

import torch
from harness import raises
from setting import assert_same_on_all_ranks, batch_of, make_model
from torch import nn
from torch.optim import LBFGS, SGD, AdamW
from torch.testing import assert_close

import hpcdl.torch as hvd
from hpcdl.runtime import session


def check_batch_norm(rows, shape, offset=0.0, wrap=lambda layer: layer, **options):
    rows = rows[: hvd.size()]
    mine = slice(sum(rows[: hvd.rank()]), sum(rows[: hvd.rank() + 1]))
    plain = {1: nn.BatchNorm1d, 3: nn.BatchNorm2d}[len(shape)](shape[0], **options)
    layer = copy.deepcopy(hvd.SyncBatchNorm(shape[0], **options))
    torch.manual_seed(0)
    for parameter in plain.parameters():
        nn.init.normal_(parameter)
    layer.load_state_dict(plain.state_dict())
    for _ in range(2):
        whole = (torch.randn(sum(rows), *shape) + offset).requires_grad_()
        part, weights = whole.detach()[mine].requires_grad_(), torch.randn_like(whole)
        expected, actual = plain(whole), wrap(layer)(part)
        (expected * weights).sum().backward()
        (actual * weights[mine]).sum().backward()
        assert_close(actual, expected[mine])
        assert_close(part.grad, whole.grad[mine])
    assert_close(layer.state_dict(), plain.state_dict())
    for own, reference in zip(layer.parameters(), plain.parameters()):
        assert_close(hvd.allreduce(own.grad, op=hvd.Sum), reference.grad)
    assert_close(layer.eval()(part), plain.eval()(whole)[mine])


def case_r06_batch_norm_on_uneven_batches():
    check_batch_norm([1, 3, 8], (4,))
    check_batch_norm([0, 3, 2], (2, 3, 3), offset=100.0, momentum=None)
    check_batch_norm([2, 1, 1], (3,), affine=False, track_running_stats=False)


def case_compiled_batch_norm():
    check_batch_norm([2, 3, 4], (4,), wrap=lambda layer: torch.compile(layer, backend="aot_eager"))


def case_collectives_inside_a_compiled_function():
    def function(inputs):
        total = hvd.allreduce_(inputs.detach() * 2, op=hvd.Sum)
        return hvd.allgather(hvd.allreduce(inputs * 3)).sum() + total.sum()

    inputs = batch_of(hvd.rank(), 0).requires_grad_()
    for _ in range(2):
        actual, expected = torch.compile(function, backend="aot_eager")(inputs), function(inputs)
        assert_close(actual, expected)
        assert_close(torch.autograd.grad(actual, inputs), torch.autograd.grad(expected, inputs))


def case_new_results_are_plain_whatever_the_input():
    class Marked(torch.Tensor):
        pass

    column = torch.ones(1, 4).T
    assert hvd.allreduce(column).stride() == hvd.broadcast(column, 0).stride() == (1, 1)
    for collective in (hvd.allgather, hvd.alltoall):
        assert type(collective(torch.ones(6).as_subclass(Marked))) is torch.Tensor
    with torch.inference_mode():
        handle = hvd.allgather_async(torch.ones(2))
    assert not hvd.synchronize(handle).is_inference()


def case_a_group_in_place_takes_any_tensor_beside_plain_ones():
    own, total = hvd.rank() + 1, hvd.size() * (hvd.size() + 1) // 2
    forms = [
        lambda t: t[1:],
        lambda t: t.T,
        lambda t: t[:, ::2],
        lambda t: t[:0],
        lambda t: t[1, 2],
        lambda t: t[:1].T,
        lambda t: t.bfloat16(),
        lambda t: t.half(),
        lambda t: t.int(),
        lambda t: (t * 1j).conj(),
        lambda t: (t * 1j).conj().imag[1, 1:2],
        nn.Parameter,
    ]
    values = torch.arange(12.0).view(3, 4)
    for form in forms:
        # Odd ranks hold the same values in the plainest way.
        mine = form(values * own)
        mine = mine.resolve_conj().resolve_neg().contiguous() if hvd.rank() % 2 else mine
        group = [values * own, mine]
        hvd.grouped_allreduce_(group, op=hvd.Sum)
        assert_close(group, [values * total, form(values * total)], check_stride=False)
    with raises(ValueError, "dense"):
        hvd.grouped_allreduce_([values, values.cpu().to_sparse()])
    with raises(ValueError, "meta"):
        hvd.grouped_allreduce_([values.to("meta")])


def gradient_of(collective, rows):
    """Rank r's loss is (r + 1) times the sum of row number times output."""
    inputs = torch.ones(rows, 2, requires_grad=True)
    output = collective(inputs).mul_(1)
    (output.sum(1) * torch.arange(len(output)) * (hvd.rank() + 1)).sum().backward()
    return inputs.grad[:, 0].round(decimals=9).tolist()


def case_gradients_have_horovods_scale():
    rank, size = hvd.rank(), hvd.size()
    mean, start = (size + 1) / 2, sum(range(rank + 1))
    assert gradient_of(hvd.allreduce, 2) == [0, mean]
    summed = gradient_of(lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2.0, name="n"), 2)
    assert summed == [0, 2 * size * mean]
    assert gradient_of(hvd.allgather, rank + 1) == [mean * (start + i) for i in range(rank + 1)]
    assert gradient_of(lambda x: hvd.broadcast(x, 1), 2) == [0, mean * (rank == 1)]
    dealt = gradient_of(lambda x: hvd.alltoall(x, [1] * size)[0], size + 1)
    assert dealt == [rank * (peer + 1) for peer in range(size)] + [0]
    scattered = gradient_of(lambda x: hvd.reducescatter(x, op=hvd.Sum), 2 * size)
    assert scattered == [size * row * (peer + 1) for peer in range(size) for row in (0, 1)]


def case_a_group_may_mix_tensors_with_and_without_gradients():
    trained, counts = torch.ones(2, requires_grad=True), torch.ones(hvd.rank(), dtype=torch.int64)
    gathered, _ = hvd.grouped_allgather([trained, counts])
    reduced, _ = hvd.grouped_allreduce([trained, torch.tensor(3)])
    (gathered.sum() + reduced.sum()).backward()
    assert trained.grad.tolist() == [2, 2]


def case_r08_each_index_travels_once():
    rows = torch.arange(0 if hvd.rank() == 0 else 30_000) % 3
    sparse = torch.sparse_coo_tensor(rows[None], torch.ones(len(rows), 2), (10, 2))
    before = session.active.engine.counters()["network_bytes"]
    result = hvd.sparse_allreduce_async(sparse, "rows", hvd.Average)()
    assert session.active.engine.counters()["network_bytes"] - before < 3000
    assert result._nnz() == 3 * (hvd.size() - 1)
    assert_close(result.to_dense(), hvd.allreduce(sparse.to_dense()))


def case_a_sparse_average_of_integers_is_exact():
    dense = torch.tensor([1, 2**62 + 1, -1 - hvd.rank(), 3 * hvd.rank() - 1])
    result = hvd.sparse_allreduce_async(dense.to_sparse(), "integers", hvd.Average)()
    expected = {2: [1, 2**62 + 1, -1, 0], 3: [1, 2**62 + 1, -2, 2]}[hvd.size()]
    assert result.to_dense().tolist() == expected


def case_parameters_come_in_every_form():
    for form in (
        nn.Module.state_dict,
        nn.Module.named_parameters,
        nn.Module.parameters,
        lambda model: list(model.named_parameters())[:: (-1) ** hvd.rank()],
    ):
        model = make_model(hvd.rank())
        hvd.broadcast_parameters(form(model), root_rank=1)
        assert_close(model.state_dict(), make_model(1).state_dict(), rtol=0, atol=0)


def case_different_models_are_named():
    with raises(hvd.MismatchError, "shapes of bias", "rank 1 gave (3,)"):
        hvd.broadcast_parameters(nn.Linear(2, 2 + (hvd.rank() == 1)).state_dict(), 0)
    with raises(hvd.MismatchError, "Mismatched", "'old'" if hvd.rank() == 1 else ""):
        hvd.broadcast_parameters({"old" if hvd.rank() == 1 else "new": torch.ones(1)}, 0)
    with raises(ValueError, "state_dict()"):
        hvd.broadcast_parameters(torch.ones(1), 0)


def case_extra_state_is_broadcast_or_found_equal():
    class Calibrated(nn.Linear):
        def get_extra_state(self):
            return {"count": self.count, "range": torch.full((2,), self.count)}

        def set_extra_state(self, extra):
            self.count = extra["count"]

    model = nn.Sequential(Calibrated(2, 2))
    model[0].count = hvd.rank() + 1
    with raises(hvd.MismatchError, "0._extra_state", "the model itself"):
        hvd.broadcast_parameters(model.state_dict(), 1)
    model[0].bias.data.fill_(hvd.rank())
    hvd.broadcast_parameters(model, 1)
    assert model[0].count == 2 and model[0].bias.tolist() == [1, 1]
    hvd.broadcast_parameters(model.state_dict(), 0)


def case_r10_optimizer_state():
    for make in (AdamW, LBFGS, lambda each, lr: SGD(each, lr, momentum=0.9)):
        model = make_model()
        model[0].requires_grad_(isinstance(make([nn.Parameter(torch.ones(1))], 1), LBFGS))
        optimizer = make(model.parameters(), 0.1 * (hvd.rank() + 1))
        group = optimizer.param_groups[0]

        def closure(model=model):
            model.zero_grad()
            loss = model(batch_of(0, 0)).square().mean()
            loss.backward()
            return loss

        if hvd.rank() == 0:
            optimizer.step(closure)
        hvd.broadcast_parameters(model.state_dict(), 0)
        hvd.broadcast_optimizer_state(optimizer, 0)
        assert group is optimizer.param_groups[0] and group["lr"] == 0.1
        optimizer.step(closure)
        assert_same_on_all_ranks(model.parameters())


def case_r10_a_fresh_optimizer_takes_no_step():
    model = make_model()
    optimizer = hvd.DistributedOptimizer(AdamW(model.parameters(), lr=hvd.rank() + 1))
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    assert not optimizer.state and optimizer.param_groups[0]["lr"] == 1
    assert_close(model.state_dict(), make_model().state_dict(), rtol=0, atol=0)


def case_optimizer_state_with_odd_strides():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = AdamW([weight])
    if hvd.rank() == 0:
        optimizer.state[weight] = {"step": torch.tensor(1.0), "exp_avg": torch.ones(1, 5)[:, 2]}
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    assert optimizer.state[weight]["exp_avg"].tolist() == [1]


def case_objects():
    square = hvd.broadcast_object({"f": lambda x: x * x} if hvd.rank() == 1 else None, 1)["f"]
    assert square(3) == 9
    assert hvd.allgather_object("x" * hvd.rank()) == ["x" * rank for rank in range(hvd.size())]
    with raises(TypeError if hvd.rank() == 0 else hvd.MismatchError, "pickle"):
        hvd.broadcast_object(each for each in "a generator")


def case_batch_norm_under_a_gradient_penalty():
    for affine in (True, False):
        whole = torch.cat([batch_of(rank, 0) for rank in range(hvd.size())])
        mine, results = slice(4 * hvd.rank(), 4 * hvd.rank() + 4), []
        for kind, rows in ((nn.BatchNorm1d, slice(None)), (hvd.SyncBatchNorm, mine)):
            inputs = whole[rows].clone().requires_grad_()
            output = (kind(5, affine=affine)(inputs) * whole[rows].cos()).sum()
            (slope,) = torch.autograd.grad(output, inputs, create_graph=True)
            slope.square().sum().backward()
            results.append(inputs.grad)
        assert_close(results[1], results[0][mine])


def case_expanded_and_sparse_buffers():
    def make(value, entries=2):
        module, dense = nn.Module(), torch.zeros(3, 3)
        dense[value % 2, :entries] = value + 1
        module.register_buffer("expanded", (torch.arange(3.0) + value).expand(2, 3))
        module.register_buffer("graph", dense.to_sparse())
        module.register_buffer("rows", dense.cpu().to_sparse_csr())
        return module

    module = make(hvd.rank())
    hvd.broadcast_parameters(module.state_dict(), 1)
    assert_close(module.state_dict(), make(1).state_dict())
    with raises(hvd.MismatchError, "shapes of graph"):
        hvd.broadcast_parameters(make(0, entries=1 + hvd.rank()).state_dict(), 0)
    with raises(ValueError, "hollow", "meta"):
        hvd.broadcast_parameters({"a": torch.ones(1), "hollow": torch.ones(1, device="meta")}, 0)


def case_an_op_in_the_place_of_average_is_refused():
    for op in (hvd.Sum, hvd.Average, hvd.Max):
        with raises(ValueError, "op="):
            hvd.allreduce(torch.ones(1), op)
