"""DistributedOptimizer and the helpers that start all ranks alike."""

import horovod.torch as hvd
import torch
from recording import case, noise, raised

STEPS = 2


def alike(model):
    with torch.no_grad():
        for seed, parameter in enumerate(model.parameters()):
            parameter.copy_(noise(*parameter.shape, seed=seed) / 2)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    return model


def network():
    return alike(torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def backward(model, batch):
    (model(noise(5, 3, seed=batch)) - noise(5, 1, seed=batch + 1)).square().mean().backward()


def train(model=None, make_optimizer=sgd, passes=1, **options):
    model = model or network()
    optimizer = hvd.DistributedOptimizer(
        make_optimizer(model), model.named_parameters(), backward_passes_per_step=passes, **options
    )
    for step in range(STEPS):
        optimizer.zero_grad()
        for each in range(passes):
            backward(model, 10 * step + each)
        optimizer.step()
    return list(model.parameters())


@case
def optimizer_average():
    return train(), train(make_optimizer=lambda model: torch.optim.Adam(model.parameters(), 0.01))


@case
def optimizer_sum():
    return train(op=hvd.Sum)


@case
def optimizer_accumulation():
    return train(passes=3), train(passes=2, op=hvd.Sum)


@case
def optimizer_predivide():
    return train(gradient_predivide_factor=4.0)


@case
def optimizer_groups():
    model = network()
    return train(groups=2), train(model, groups=[list(model[0].parameters())])


@case
def optimizer_fp16():
    return [each.half() for each in train(compression=hvd.Compression.fp16)]


@case
def optimizer_adasum():
    def adam(model):
        return torch.optim.Adam(model.parameters(), 0.01)

    return train(op=hvd.Adasum), train(make_optimizer=adam, op=hvd.Adasum)


@case
def optimizer_adasum_accumulation():
    return train(op=hvd.Adasum, passes=2)


@case
def optimizer_incomplete_accumulation():
    model = network()
    optimizer = hvd.DistributedOptimizer(sgd(model), backward_passes_per_step=3)
    backward(model, 0)
    optimizer.step()
    return list(model.parameters())


@case
def optimizer_parameter_unused_on_some_ranks():
    model = network()
    optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
    (model if hvd.rank() else model[0])(noise(2, 3)).sum().backward()
    optimizer.step()
    return [(each, each.grad) for each in model.parameters()]


@case
def optimizer_sparse():
    results = []
    for as_dense in (False, True):
        model = alike(torch.nn.Embedding(6, 2, sparse=True))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer = hvd.DistributedOptimizer(
            optimizer, model.named_parameters(), sparse_as_dense=as_dense
        )
        model(torch.tensor([0, hvd.rank() + 1, 0])).square().sum().backward()
        optimizer.step()
        results.append((model.weight, model.weight.grad))
    return results


@case
def optimizer_skip_synchronize():
    model = network()
    optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters(), op=hvd.Sum)
    backward(model, 0)
    optimizer.synchronize()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    with optimizer.skip_synchronize():
        optimizer.step()
    return norm, list(model.parameters())


@case
def optimizer_class():
    original = sgd(network())
    optimizer = hvd.DistributedOptimizer(original)
    original.param_groups[0]["lr"] = 7
    kind = type(optimizer)
    return (
        kind.__name__,
        kind.__module__,
        isinstance(optimizer, type(original)),
        optimizer.param_groups[0]["lr"],
    )


@case
def optimizer_misuse():
    model = network()
    named, weight = list(model.named_parameters()), model[0].weight
    wrong = {
        "not pairs": {"named_parameters": list(model.parameters())},
        "repeated name": {"named_parameters": [("x", each) for _, each in named]},
        "unnamed": {"named_parameters": named[1:]},
        "no passes": {"backward_passes_per_step": 0},
        "predivide": {"op": hvd.Sum, "gradient_predivide_factor": 2.0},
        "negative groups": {"groups": -1},
        "repeated member": {"groups": [[weight], [weight]]},
    }
    results = {k: raised(hvd.DistributedOptimizer, sgd(model), **v) for k, v in wrong.items()}
    adasum = hvd.DistributedOptimizer(sgd(network()), op=hvd.Adasum)
    return results, raised(lambda: adasum.skip_synchronize().__enter__())


@case
def broadcast_optimizer_state():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01 * (hvd.rank() + 1))
    if hvd.rank() == 1:
        backward(model, 0)
        optimizer.step()
    hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    hvd.broadcast_parameters(list(model.state_dict().items()), root_rank=1)
    return (
        optimizer.param_groups[0]["lr"],
        optimizer.state_dict()["state"],
        dict(model.state_dict()),
    )
