"""Weights that differ between ranks are reported, once."""

import contextlib
import io
import os
from unittest import mock

import torch
from setting import batch_of
from torch import nn
from torch.optim import SGD

import hpcdl.torch as hvd


def reports(disturb, steps=100, joins_every=None, **options):
    """What rank 0 says in the steps after `disturb`, as (step, text)."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 4000), nn.Linear(4000, 2))
    optimizer = hvd.DistributedOptimizer(
        SGD(model.parameters(), 1e-5), model.named_parameters(), **options
    )
    said = []
    for step in range(-3, steps):
        if hvd.rank() == hvd.size() - 1:
            disturb(step, model, optimizer)
        with contextlib.redirect_stderr(io.StringIO()) as output:
            optimizer.zero_grad()
            model[0](batch_of(hvd.rank(), 9)).square().mean().backward()
            optimizer.step()
        if joins_every and step % joins_every == 0:
            hvd.join()
        said += [(step, output.getvalue())] if output.getvalue() else []
    assert hvd.rank() == 0 or not said
    return hvd.broadcast_object(said)


def flip(weight, at):
    weight.data.view(-1).view(torch.int64)[at] ^= 1


def case_a_flipped_bit_is_reported_once_for_each_parameter():
    def disturb(step, model, _):
        if step == 0:
            flip(model[1].weight, -1)
        if step == 100:
            flip(model[1].bias, 0)

    (first_step, first), (second_step, second) = reports(disturb, 200)
    assert 0 <= first_step < 100 <= second_step
    assert f"1 of 4 parameters differ between ranks: 1.weight on ranks [{hvd.size() - 1}]" in first
    assert "2 of 4" in second and "1.bias" in second


def case_a_weight_that_was_mended_is_checked_again():
    def disturb(step, model, _):
        if step in (0, 100, 330):
            flip(model[1].bias, 0)

    assert [step // 100 for step, _ in reports(disturb, 400)] == [0, 3]


def case_join_neither_hides_nor_repeats_a_report():
    def disturb(step, model, _):
        if step == 0:
            flip(model[1].weight, -1)

    assert len(reports(disturb, joins_every=20)) == 1


def case_weights_may_differ_between_steps():
    weight = nn.Parameter(torch.zeros(3))
    optimizer = hvd.DistributedOptimizer(SGD([weight], 1))
    with contextlib.redirect_stderr(io.StringIO()) as output:
        for _ in range(4):
            clean = weight.detach().clone()
            weight.data += hvd.rank()
            weight.sum().backward()
            optimizer.synchronize()
            weight.data.copy_(clean)
            optimizer.step()
    assert not output.getvalue()


def case_a_scheduler_on_one_rank_is_reported():
    def disturb(step, _, optimizer):
        optimizer.param_groups[0]["lr"] /= 1 + (step == 0)

    ((_, text),) = reports(disturb)
    assert "drifted apart" in text and "0.weight" in text and "0.bias" in text


def forget_the_broadcast(step, model, _):
    if step == -3:
        model[0].reset_parameters()


def case_a_forgotten_broadcast_is_reported_under_adasum_too():
    for op in (hvd.Average, hvd.Adasum):
        ((_, text),) = reports(forget_the_broadcast, 20, op=op)
        assert "2 of 4 parameters" in text


def case_equal_weights_and_the_setting_keep_it_quiet():
    assert reports(lambda *_: None, 20, op=hvd.Adasum) == []
    with mock.patch.dict(os.environ, HPCDL_DRIFT_CHECK="0"):
        assert reports(forget_the_broadcast, 20) == []
    with mock.patch.dict(os.environ, HPCDL_DRIFT_CHECK=str(hvd.rank() % 2)):
        assert reports(lambda *_: None, 20) == []
