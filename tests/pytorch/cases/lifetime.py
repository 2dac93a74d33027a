"""Optimizers and parameters that come, go and are copied."""

import copy
import gc
import io
import warnings
import weakref

import torch
from harness import raises
from idioms import adam, sgd, train
from setting import Distributed, batch_of, equals_one_process, make_model
from torch import nn
from torch.optim import SGD

import hpcdl.torch as hvd


def clipping(model):
    return lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.01)


@equals_one_process
def case_a_parameter_is_swapped_in(setting):
    model = make_model()
    optimizer = sgd(setting, model)
    for step in range(4):
        optimizer.zero_grad()
        if step:
            model[4].bias = nn.Parameter(model[4].bias.detach() + 1)
            optimizer.param_groups[0]["params"][-1] = model[4].bias
        setting.loss(model, step).backward()
        clipping(model)()
        optimizer.step()
    return model


@equals_one_process
def case_a_parameter_moves_back_to_an_older_optimizer(setting):
    model = make_model()
    older, newer = sgd(setting, model), sgd(setting, model[4])
    train(setting, model, older, after_backward=clipping(model))
    del newer.param_groups[0]["params"][0]
    newer.zero_grad()
    return train(setting, model, older, after_backward=clipping(model))


@equals_one_process
def case_one_rank_makes_extra_optimizers(setting):
    model, spare = make_model(), make_model(1)
    extra = [sgd(setting, each) for each in (spare, model) if hvd.rank() == 0]
    optimizer = sgd(setting, model)
    train(setting, model, optimizer)
    extra += [sgd(setting, model) for _ in range(hvd.rank())]
    return train(setting, model, optimizer)


@equals_one_process
def case_ranks_make_optimizers_in_different_orders(setting):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 2))
    optimizers = {i: sgd(setting, model[i]) for i in range(3)[:: (-1) ** hvd.rank()]}
    for step in range(3):
        model.zero_grad()
        setting.loss(model, step).backward()
        for index in range(3):
            optimizers[index].step()
    return model


def tasks_by_rank(setting, synchronize, seeds=(0, 1)):
    heads = nn.ModuleList(map(make_model, seeds))
    optimizers = [sgd(setting, head, wait_in_backward=not synchronize) for head in heads]
    for optimizer in optimizers if synchronize else []:
        setting.synchronize(optimizer)
    setting.mean_over_ranks(lambda rank: heads[rank % 2](batch_of(rank, 0)).sum()).backward()
    return heads, optimizers


@equals_one_process
def case_ranks_begin_with_different_optimizers_after_synchronize(setting):
    heads, optimizers = tasks_by_rank(setting, synchronize=True)
    for optimizer in optimizers:
        optimizer.step()
    return heads


def case_ranks_that_begin_with_different_optimizers_are_told():
    with raises(hvd.MismatchError, "order of first use", "synchronize()"):
        tasks_by_rank(Distributed(), synchronize=False)


def case_ranks_that_begin_with_different_twins_are_told():
    with raises(hvd.MismatchError, "order of first use", "synchronize()"):
        tasks_by_rank(Distributed(), synchronize=False, seeds=(0, 0))


def case_a_model_is_freed():
    for op in (hvd.Average, hvd.Adasum):
        model = make_model()
        optimizer = sgd(Distributed(), model, op=op)
        train(Distributed(), model, optimizer)
        parts = [optimizer, model[0].weight, model[0].weight.grad, optimizer._reducer]
        references = list(map(weakref.ref, parts))
        del model, optimizer, parts
        gc.collect()
        assert [each() for each in references] == [None] * 4


def copied_by(duplicate):
    def idiom(setting):
        model = make_model()
        optimizer = adam(setting, model, op=hvd.Sum)
        optimizer.zero_grad()
        setting.as_sum(setting.loss(model, 0)).backward()
        optimizer.step()
        twin, twins_optimizer = duplicate((model, optimizer))
        assert type(twins_optimizer) is type(optimizer)
        for step, (each, its_optimizer) in enumerate([(twin, twins_optimizer), (model, optimizer)]):
            its_optimizer.zero_grad()
            setting.as_sum(setting.loss(each, step + 1)).backward()
            its_optimizer.step()
        return nn.Sequential(model, twin)

    return equals_one_process(idiom)


def save_and_load(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


case_deepcopy = copied_by(copy.deepcopy)
case_saving_the_whole_optimizer = copied_by(save_and_load)


@equals_one_process
def case_lazy_modules(setting):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = nn.Sequential(nn.LazyLinear(4), nn.Tanh(), nn.LazyLinear(2))
    optimizer = sgd(setting, model)
    torch.manual_seed(0)
    return train(setting, model, optimizer, after_backward=clipping(model))


@equals_one_process
def case_an_optimizer_outlives_the_job(setting):
    model = make_model()
    optimizer = sgd(setting, model)
    train(setting, model, optimizer)
    hvd.shutdown()
    hvd.init()
    if hvd.rank() == 0:  # as a new worker would
        model, optimizer = copy.deepcopy((model, optimizer))
    return train(setting, model, optimizer)


@equals_one_process
def case_a_backward_pass_that_raised_does_not_outlive_the_job(setting):
    abandoned, model = make_model(), make_model()
    sgd(setting, abandoned)
    abandoned[0].weight.register_hook(lambda _: 1 / 0)
    with raises(ZeroDivisionError):
        abandoned(batch_of(0, 0)).sum().backward()
    if hvd.rank() == 0:
        abandoned.zero_grad()
    hvd.shutdown()
    hvd.init()
    return train(setting, model, sgd(setting, model), after_backward=clipping(model))


def case_a_sparse_embedding_under_join():
    def make():
        torch.manual_seed(0)
        return nn.Embedding(9, 2, sparse=True)

    def loss(table, rank, step):
        return table(torch.tensor([0, 0, 1 + rank + step][: rank + 2])).square().sum()

    table, expected, batches = make(), make(), [1, 3, 2]
    optimizer = hvd.DistributedOptimizer(SGD(table.parameters(), 0.1))
    for step in range(batches[hvd.rank()]):
        optimizer.zero_grad()
        loss(table, hvd.rank(), step).backward()
        assert table.weight.grad.is_sparse
        optimizer.step()
    hvd.broadcast_parameters(table.state_dict(), hvd.join())

    plain = SGD(expected.parameters(), 0.1 / hvd.size())
    for step in range(3):
        plain.zero_grad()
        sum(loss(expected, r, step) for r in range(hvd.size()) if step < batches[r]).backward()
        plain.step()
    torch.testing.assert_close(table.weight, expected.weight)
