"""The two settings in which an idiom runs: on the ranks, and as one process with all the data."""

import torch
from torch import nn
from torch_device import DEVICE

import hpcdl.torch as hvd

ROWS_PER_RANK = 4


def make_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


def batch_of(rank, step, shape=(5,)):
    generator = torch.Generator(DEVICE).manual_seed(1000 * step + rank)
    return torch.randn((ROWS_PER_RANK, *shape), generator=generator)


class OneProcess:
    """Plain PyTorch. It plays every rank in turn, and averages their losses."""

    def __init__(self):
        self.ranks = range(hvd.size())

    def wrap(self, optimizer, model=None, **_):
        return optimizer

    def mean_over_ranks(self, loss_of):
        """`loss_of(rank)` may be None where that rank has nothing to do."""
        losses = [loss for loss in map(loss_of, self.ranks) if loss is not None]
        return sum(losses) / len(self.ranks) if losses else None

    def loss(self, model, step, shape=(5,)):
        return self.mean_over_ranks(lambda rank: model(batch_of(rank, step, shape)).square().mean())

    def synchronize(self, optimizer):
        pass

    def as_sum(self, loss):
        return loss * hvd.size()


class Distributed(OneProcess):
    def __init__(self):
        self.ranks = [hvd.rank()]

    def wrap(self, optimizer, model=None, **options):
        return hvd.DistributedOptimizer(optimizer, model and model.named_parameters(), **options)

    def synchronize(self, optimizer):
        optimizer.synchronize()

    def as_sum(self, loss):
        return loss


def assert_same_on_all_ranks(tensors):
    for tensor in tensors:
        flat = tensor.detach().reshape(1, -1)
        assert torch.equal(hvd.allgather(flat), flat.expand(hvd.size(), -1)), "the ranks differ"


def equals_one_process(idiom=None, *, tolerance=1e-10):
    """Makes a case of a function that trains in a setting and returns a model or tensors."""

    def outcome(setting):
        result = idiom(setting)
        return list(result.state_dict().values()) if isinstance(result, nn.Module) else list(result)

    def case():
        actual, expected = outcome(Distributed()), outcome(OneProcess())
        assert actual, "the idiom returned nothing to compare"
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
        assert_same_on_all_ranks(actual)

    if idiom is None:
        return lambda function: equals_one_process(function, tolerance=tolerance)
    return case
