"""How gradients travel: buckets, votes, and ranks that give way."""

import contextlib
import itertools
import os
import warnings
from collections import Counter
from unittest import mock

import torch
from harness import raises, wait_until
from idioms import sgd, train
from setting import Distributed, assert_same_on_all_ranks, batch_of, equals_one_process, make_model
from torch import nn
from torch.optim import SGD

import hpcdl.torch as hvd
from hpcdl.runtime import session
from hpcdl.runtime.ops import arrays, operations
from hpcdl.torch.reduction.buckets import plan_buckets


def buckets_of(size):
    return mock.patch.dict(os.environ, HPCDL_FUSION_BYTES=str(size))


@contextlib.contextmanager
def counting_operations():
    """By what follows the optimizer's name."""
    counts, submit = Counter(), operations.submit

    def note(kind, process_set, urgency, name, *rest, **more):
        counts[name.partition(") ")[2].rstrip(" 0123456789")] += 1
        return submit(kind, process_set, urgency, name, *rest, **more)

    no_shortcut = mock.patch.object(arrays.operations, "describe_plain", lambda _: None)
    with mock.patch.object(operations, "submit", note), no_shortcut:
        yield counts


@buckets_of(300)
def case_a_clipped_step_sends_each_bucket_once_and_compares_no_table():
    model = make_model()
    optimizer = sgd(Distributed(), model)
    clip = lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # noqa: E731
    train(Distributed(), model, optimizer, [0], clip)
    with counting_operations() as counts:
        train(Distributed(), model, optimizer, [1], clip)
    assert counts == {"bucket": 2, "last bucket": 1, "vote": 2}, counts


@buckets_of(1)
def case_a_bucket_travels_during_backward_and_leaves_grad_alone():
    model, own = make_model(), make_model()
    optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 0))
    train(Distributed(), model, optimizer, [0])
    own(batch_of(hvd.rank(), 0)).sum().backward()
    passes = lambda: session.active.engine.counters()["passes"]  # noqa: E731

    def look(_):
        wait_until(lambda: passes() > before)
        torch.testing.assert_close(model[4].weight.grad, own[4].weight.grad, rtol=0, atol=0)

    optimizer.zero_grad()
    hvd.barrier()
    before, hidden = passes(), model[0](batch_of(hvd.rank(), 0))
    hidden.register_hook(look)
    model[1:](hidden).sum().backward()
    assert_same_on_all_ranks(each.grad for each in model.parameters())


def case_buckets_fit_the_route_and_are_small_at_both_ends():
    def mebibytes(hosts, device):
        arrivals = {
            n: torch.empty(1 << 16, dtype=torch.float32, device=device) for n in range(1600)
        }
        with mock.patch.object(session.active, "hosts", hosts):
            buckets = plan_buckets(arrivals, hvd.global_process_set, 0)
        assert [n for each in buckets for n in sorted(each.slots)] == [*arrivals][
            : sum(len(each.slots) for each in buckets)
        ]
        return [len(each.slots) / 4 for each in buckets]

    one_host = ["a"] * hvd.size()
    assert mebibytes(one_host, "cpu") == []
    for sizes, last, largest in (
        (mebibytes(["b", *one_host], "cpu"), 1, 8),
        (mebibytes(one_host, "meta"), 2, 25),
    ):
        assert (400 - sum(sizes), max(sizes)) == (last, largest), sizes
        assert sizes[0] <= last == sizes[-1], sizes


@buckets_of(1)
def case_buckets_follow_the_gradients_that_keep_coming():
    model = make_model()
    optimizer = sgd(Distributed(), model)
    model[4].requires_grad_(False)
    train(Distributed(), model, optimizer, [0])
    model[4].requires_grad_(True)
    train(Distributed(), model, optimizer, [1, 2])
    with counting_operations() as counts:
        train(Distributed(), model, optimizer, [3])
    assert counts["bucket"] == 5, counts


@equals_one_process
def case_ranks_list_their_parameters_in_different_orders(setting):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(5, 5, bias=False) for _ in range(3)))
    first, *others = model.parameters()
    listed = [first, *others[:: (-1) ** hvd.rank()]]
    return train(setting, model, setting.wrap(SGD(listed, 0.1), model))


def case_ranks_with_other_parameters_are_told():
    model = make_model()
    listed = [*model.parameters()][: 5 + (hvd.rank() == 1)]
    optimizer = hvd.DistributedOptimizer(SGD(listed, 0.1), model.named_parameters())
    with raises(hvd.MismatchError, "has other parameters on other ranks"):
        optimizer.step()


def dropping_a_batch(fails_in, zero, **options):
    """Step 2 fails on some ranks. They agree on that, and all drop the batch."""

    def run_out_of_memory(_):
        raise MemoryError

    def idiom(setting):
        model = make_model()
        optimizer = sgd(setting, model, **options)
        for step in range(5):
            with warnings.catch_warnings(), contextlib.suppress(MemoryError):
                warnings.simplefilter("ignore")
                place = fails_in.get(hvd.rank()) if step == 2 else None
                if place == "forward":
                    raise MemoryError
                hook = model[0].weight.register_hook(run_out_of_memory if place else lambda _: None)
                try:
                    setting.loss(model, step).backward()
                finally:
                    hook.remove()
            hvd.allreduce(torch.ones(()))
            if step != 2:
                if not options:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
                optimizer.step()
            zero(model, optimizer)
        return model

    return equals_one_process(idiom)


def case_all_drop_a_batch_that_failed_on_some():
    zeros = [lambda _, optimizer: optimizer.zero_grad(), lambda model, _: model.zero_grad(False)]
    failures = [{1: "forward"}, {0: "backward"}, {0: "backward", 1: "forward"}]
    for size, zero, fails_in in itertools.product((0, 1), zeros, failures):
        with buckets_of(size):
            dropping_a_batch(fails_in, zero)()
            dropping_a_batch(fails_in, zero, wait_in_backward=False)()


@buckets_of(1)
def case_a_bucket_that_a_joined_rank_has_left_behind_counts_for_nothing():
    model, expected = make_model(), make_model()
    optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 0), wait_in_backward=False)
    for rank in range(1, hvd.size()):
        (expected(batch_of(rank, 0)).sum() / hvd.size()).backward()
    for _ in range(2):
        train(Distributed(), model, optimizer, [0, 1])
        optimizer.zero_grad()
        model(batch_of(hvd.rank(), 0)).sum().backward()
        if hvd.rank() > 0:
            optimizer.step()
            torch.testing.assert_close(model[4].weight.grad, expected[4].weight.grad)
        hvd.join()


@equals_one_process
def case_an_optimizer_that_one_rank_leaves_out_does_not_hold_up_the_others(setting):
    torch.manual_seed(0)
    model = nn.ModuleDict({"head": nn.Linear(2, 1), "trunk": make_model()})
    head, trunk = (setting.wrap(SGD(part.parameters(), 0.1), model) for part in model.values())

    def loss_of(rank):
        features = model["trunk"](batch_of(rank, 0))
        return (model["head"](features) if rank else features).square().mean()

    for _ in range(2):
        model.zero_grad()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            setting.mean_over_ranks(loss_of).backward()
        nn.utils.clip_grad_norm_(model["trunk"].parameters(), 0.01)
        trunk.step()
        head.step()
    return model
