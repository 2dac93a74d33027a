"""Programs that share, edit or discard gradients while hpcdl has a stake in them."""

import contextlib
import itertools
import time
import warnings

import torch
from harness import raises
from idioms import sgd, train
from setting import assert_same_on_all_ranks, batch_of, equals_one_process, make_model
from torch import nn
from torch.optim import SGD

import hpcdl.torch as hvd


def backward(model, step=0):
    model(batch_of(hvd.rank(), step)).square().mean().backward()


def sharing_storage(op, by_hand=False):
    def idiom(setting):
        torch.manual_seed(0)
        a, b, c = weights = [nn.Parameter(torch.randn(20)) for _ in range(3)]
        optimizer = setting.wrap(SGD(weights, 0.1), op=op)

        def forward(inputs):
            late = c.view(4, 5) * inputs
            # This reads a's and b's gradient long after they have got it.
            late.register_hook(lambda _: time.sleep(0.02))
            return late + a.view(4, 5) + b.view(4, 5)

        for step in range(2):
            optimizer.zero_grad()
            loss = setting.loss(forward, step)
            loss = setting.as_sum(loss) if op == hvd.Sum else loss
            if by_hand:
                a.grad, b.grad, c.grad = torch.autograd.grad(loss, weights)
            else:
                loss.backward()
            optimizer.step()
        return weights

    return equals_one_process(idiom)


case_gradients_share_storage = sharing_storage(hvd.Average)
case_summed_gradients_share_storage = sharing_storage(hvd.Sum)
case_gradients_set_by_hand_share_storage = sharing_storage(hvd.Sum, by_hand=True)


@equals_one_process
def case_an_expanded_gradient_set_by_hand(setting):
    weight = nn.Parameter(torch.zeros(3))
    optimizer = setting.wrap(SGD([weight], 1))
    (weight.grad,) = torch.autograd.grad(setting.mean_over_ranks(weight.sum().mul), weight)
    optimizer.step()
    return [weight]


def case_the_argument_of_backward_is_left_alone():
    weight, given = nn.Parameter(torch.zeros(4)), torch.full((2, 2), float(hvd.rank()))
    hvd.DistributedOptimizer(SGD([weight], 1), op=hvd.Sum)
    weight.view(2, 2).backward(given)
    assert (given == hvd.rank()).all() and (weight.grad == sum(range(hvd.size()))).all()


@equals_one_process
def case_gradients_live_in_one_flat_buffer(setting):
    model = make_model()
    sizes = [each.numel() for each in model.parameters()]
    flat, optimizer = torch.zeros(sum(sizes)), sgd(setting, model, op=hvd.Sum)
    for each, part in zip(model.parameters(), flat.split(sizes)):
        each.grad = part.view_as(each)
    for step in range(3):
        flat.zero_()
        for part in range(2):
            setting.as_sum(setting.loss(model, 2 * step + part)).backward()
        flat.clamp_(-0.1, 0.1)
        optimizer.step()
    return model


def case_a_pass_discarded_on_one_rank_raises_on_all():
    for discard in (
        lambda model, optimizer: optimizer.zero_grad(),
        lambda model, optimizer: model.zero_grad(),
        lambda model, optimizer: model.zero_grad(set_to_none=False),
    ):
        for op, passes_afterwards in [(hvd.Average, 1), (hvd.Sum, 1), (hvd.Average, 0)]:
            model = make_model()
            optimizer = hvd.DistributedOptimizer(
                SGD(model.parameters(), 0.1), model.named_parameters(), op=op
            )
            with raises(hvd.MismatchError, "discarded", "0.bias"):
                backward(model)
                if hvd.rank() == 0:
                    discard(model, optimizer)
                    for _ in range(passes_afterwards):
                        backward(model)
                optimizer.step()
            torch.testing.assert_close(model.state_dict(), make_model().state_dict())
            optimizer.zero_grad()
            backward(model)
            optimizer.step()
            assert_same_on_all_ranks(model.parameters())


@equals_one_process
def case_all_ranks_cancel_one_gradient(setting):
    model = make_model()
    cancel = lambda: setattr(model[0].weight, "grad", None)  # noqa: E731
    return train(setting, model, sgd(setting, model), after_backward=cancel)


def editing(edit, steps=range(7), only_rank=None):
    """`edit` adds a rank's own term to a gradient."""

    def idiom(setting):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 4000), nn.Linear(4000, 2))
        optimizer = setting.wrap(SGD(model.parameters(), 1e-4), model)
        for step in range(7):
            optimizer.zero_grad()
            setting.loss(model, step).backward()
            for rank in setting.ranks if step in steps else []:
                for each in model.parameters() if only_rank in (None, rank) else []:
                    term = torch.zeros_like(each)
                    term.view(-1)[rank % 2] = 1 / len(setting.ranks)
                    edit(each, term)
            optimizer.step()
        return model

    return equals_one_process(idiom)


case_edits_in_place = editing(lambda each, term: each.grad.add_(term), steps=[5])
case_edits_on_one_rank = editing(lambda each, term: each.grad.add_(term), [5], only_rank=1)
case_edits_by_assignment = editing(lambda each, term: setattr(each, "grad", each.grad + term), [5])
case_edits_through_data = editing(lambda each, term: each.grad.data.add_(term), [2])
case_edits_of_one_rank_through_data = editing(lambda each, term: each.grad.data.add_(term), [5], 1)
case_data_is_rebound = editing(lambda each, term: setattr(each.grad, "data", each.grad + term), [5])


def add_through_numpy(each, term):
    values = each.grad.numpy() if each.is_cpu else each.grad.data
    values += term.numpy() if each.is_cpu else term


case_edits_through_numpy = editing(add_through_numpy, [5])


@equals_one_process
def case_a_total_of_zeros_is_not_taken_for_a_discarded_one(setting):
    model = make_model()
    optimizer = sgd(setting, model)
    model[4].bias.register_hook(torch.zeros_like)
    setting.loss(model, 0).backward()
    model[4].bias.grad.add_(sum(setting.ranks) / len(setting.ranks))
    optimizer.step()
    return model


@equals_one_process
def case_a_sum_that_the_last_pass_misses_is_clipped_once(setting):
    model = make_model()
    optimizer = sgd(setting, model, op=hvd.Sum, backward_passes_per_step=2)
    model[4].bias.grad = torch.full((2,), float(len(setting.ranks)))
    for step in range(2):
        setting.as_sum(setting.loss(model[:3], step)).backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.01)
    optimizer.step()
    return model


def case_zeros_that_a_pass_misses_take_each_ranks_term_of_a_sum():
    for zeroes_itself in (True, False):
        model = make_model()
        optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 0.1), op=hvd.Sum)
        backward(model)
        optimizer.step()

        def step_with(term, model=model, optimizer=optimizer, own=zeroes_itself):
            (optimizer if own else model).zero_grad(set_to_none=False)
            backward(model[:3])
            model[4].bias.grad.add_(term)
            optimizer.step()

        step_with(hvd.rank())
        assert (model[4].bias.grad == sum(range(hvd.size()))).all()
        with raises(hvd.MismatchError, "each rank's term or the sum"):
            step_with(1)


@equals_one_process
def case_gradients_are_offloaded_and_resized(setting):
    model = make_model()

    def offload():
        for gradient in (each.grad for each in model.parameters()):
            kept, storage = gradient.clone(), gradient.untyped_storage()
            size = storage.nbytes()
            storage.resize_(0)
            storage.resize_(size)
            gradient.copy_(kept)

    optimizer = sgd(setting, model)
    train(setting, model, optimizer, after_backward=offload)
    setting.loss(model, 0).backward()
    optimizer.step()
    model[0].bias.grad.resize_(100).zero_()
    return model


def case_edits_of_a_sum_that_differ_raise_on_all_ranks():
    for passes_afterwards, through_data in itertools.product((0, 1), repeat=2):
        model = make_model()
        optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 0.1), op=hvd.Sum)
        for _ in range(2):
            backward(model)
            optimizer.step()
        backward(model)
        gradient = model[0].bias.grad
        (gradient.data if through_data else gradient).add_(hvd.rank())
        with raises(hvd.MismatchError, "changed differently", "#1"):
            for _ in range(passes_afterwards):
                backward(model)
            optimizer.step()


def case_a_sum_that_is_overwritten_after_its_step_is_each_ranks_own():
    for route in (lambda gradient: gradient, lambda gradient: gradient.data):
        model = make_model()
        optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 0.1), op=hvd.Sum)
        backward(model)
        optimizer.step()
        untouched = model[0].weight.grad.clone()
        route(model[0].bias.grad).fill_(hvd.rank() + 1)
        optimizer.step()
        assert (model[0].bias.grad == sum(range(hvd.size() + 1))).all()
        assert torch.equal(model[0].weight.grad, untouched)


def case_gradients_that_were_summed_by_hand_are_not_summed_again():
    weight = nn.Parameter(torch.zeros(3))
    optimizer = hvd.DistributedOptimizer(SGD([weight], 1), op=hvd.Sum)
    weight.grad = torch.ones(3)  # equal on all ranks, and yet each rank's own
    hvd.allreduce(weight.grad, op=hvd.Sum)  # for a log
    optimizer.step()
    weight.grad = hvd.allreduce_(torch.ones(3), op=hvd.Sum).fill_(hvd.rank() - (hvd.size() - 1) / 2)
    optimizer.step()  # the sum is gone
    for reduce in (
        hvd.allreduce,
        hvd.allreduce_,
        lambda own, op: hvd.synchronize(hvd.allreduce_async_(own, op=op)),
        lambda own, op: hvd.synchronize(hvd.grouped_allreduce_async([own.repeat(2)], op=op))[0][3:],
    ):
        optimizer.zero_grad()
        weight.grad = reduce(torch.arange(3.0) + hvd.rank(), op=hvd.Sum)
        nn.utils.clip_grad_norm_([weight], 1)
        with raises(hvd.MismatchError, "would sum it again"):
            optimizer.step()
    assert weight.tolist() == [-hvd.size()] * 3


def case_clipping_while_a_rank_with_fewer_passes_steps_is_refused():
    for fewer in (0, 1):
        model = make_model()
        optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 0.1))
        for step in range(fewer + (hvd.rank() > 0)):
            backward(model, step)
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        with raises(hvd.MismatchError, "fewer backward passes", "synchronize()"):
            optimizer.step()
        torch.testing.assert_close(model.state_dict(), make_model().state_dict())


@equals_one_process
def case_edits_of_a_sum_may_differ_by_rounding(setting):
    """As a norm does between nodes that give their ranks different numbers of threads."""
    model = make_model()
    optimizer = sgd(setting, model, op=hvd.Sum)
    setting.as_sum(setting.loss(model, 0)).backward()
    model[0].weight.grad.mul_(0.5 + 1e-14 * setting.ranks[0])
    optimizer.step()
    return model


def summing_twice(between, **options):
    def idiom(setting):
        model = make_model()
        optimizer = sgd(setting, model, op=hvd.Sum, **options)
        for step in range(0, 6, 2):
            optimizer.zero_grad()
            setting.as_sum(setting.loss(model, step)).backward()
            between(setting, model)
            if step != 2:
                setting.as_sum(setting.loss(model, step + 1)).backward()
            if options:
                setting.synchronize(optimizer)
            nn.utils.clip_grad_value_(model.parameters(), 0.1)
            optimizer.step()
        return model

    return equals_one_process(idiom)


def ask_for_gradients(setting, model, check=True):
    torch.autograd.grad(setting.loss(model, 99), list(model.parameters()))
    assert not check or all(each.grad is not None for each in model.parameters())


def clamp(_, model):
    for each in model.parameters():
        each.grad = each.grad.clamp(-0.05, 0.05)


case_sum_and_autograd_grad = summing_twice(ask_for_gradients)
case_sum_and_autograd_grad_in_flight = summing_twice(ask_for_gradients, wait_in_backward=False)
case_sum_clamped_between_passes = summing_twice(clamp)


@equals_one_process
def case_a_hook_of_the_program_runs_before_the_gradient_travels(setting):
    def slowly_halve(parameter):
        half = parameter.grad / 2
        time.sleep(0.02)
        parameter.grad.copy_(half)

    model = make_model()
    optimizer = sgd(setting, model, op=hvd.Sum)
    for each in model[2].parameters():
        each.register_post_accumulate_grad_hook(slowly_halve)
    setting.as_sum(setting.loss(model, 0)).backward()
    optimizer.step()
    return model


def failing(zero, layer_that_fails, agree_first=False):
    def run_out_of_memory(_):
        raise MemoryError

    def idiom(setting):
        model = make_model()
        optimizer = sgd(setting, model)
        for step in range(2):
            layer = layer_that_fails(hvd.rank())
            hidden = model[: layer or 1](batch_of(hvd.rank(), 99))
            if layer:
                hidden.register_hook(run_out_of_memory)
            with contextlib.suppress(MemoryError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                model[layer or 1 :](hidden).sum().backward()
            if agree_first:
                hvd.allreduce(torch.ones(()))
            zero(model, optimizer)
            setting.loss(model, step).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            model.zero_grad()
        return model

    return equals_one_process(idiom)


case_backward_fails = failing(
    lambda _, optimizer: optimizer.zero_grad(), lambda rank: 3 if rank else 1
)
case_backward_fails_and_the_model_zeroes = failing(lambda model, _: model.zero_grad(), lambda _: 1)
case_backward_fails_on_one_rank_and_all_skip = failing(
    lambda _, optimizer: optimizer.zero_grad(), lambda rank: int(rank == 0), agree_first=True
)


def case_an_edit_before_the_gradients_are_final_is_refused_on_all_ranks():
    # An old torch cannot tell an edit that changes nothing from one to a neighbouring slice.
    factor = 1 if hasattr(torch._C, "_storage_address") else 2
    for edit in (lambda gradient: gradient.mul_(factor), lambda gradient: gradient.data.mul_(0.5)):
        model = nn.Linear(5, 4000)
        optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 0.1), wait_in_backward=False)
        backward(model)
        model.weight.grad.data_ptr()  # as a look through NumPy does
        optimizer.step()
        backward(model)
        if hvd.rank() == 1:
            edit(model.weight.grad)
        with raises(AssertionError, "changed while it was being reduced"):
            optimizer.step()


def case_several_passes_and_clipping_under_join():
    for op, scale in ((hvd.Average, 1 / hvd.size()), (hvd.Sum, 1)):
        model, expected = make_model(), make_model()
        optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 0.1), op=op)
        if hvd.rank() > 0:
            for step in range(2):
                backward(model, step)
                for rank in range(1, hvd.size()):
                    (expected(batch_of(rank, step)).square().mean() * scale).backward()
            for each in (model, expected):
                nn.utils.clip_grad_value_(each.parameters(), 0.05)
            optimizer.synchronize()
        hvd.join()
        torch.testing.assert_close(model[0].weight.grad, expected[0].weight.grad)
