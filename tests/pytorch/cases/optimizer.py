"""DistributedOptimizer where one process is no reference: Adasum, join, subsets and misuse."""

import contextlib
import time
import warnings

import torch
from harness import raises
from setting import assert_same_on_all_ranks, batch_of, make_model
from torch import nn
from torch.optim import LBFGS, SGD, Adam
from torch_device import DEVICE

import hpcdl.torch as hvd
from hpcdl.runtime.training import float16


def backward(model, rank, step=0, scale=1):
    (model(batch_of(rank, step)).square().mean() * scale).backward()


def flat(tensors):
    return torch.cat([each.detach().flatten() for each in tensors])


def case_r01_float16_keeps_large_and_small_gradients():
    values = [30_000.0, 1e5, 1e-8]
    weights = [nn.Parameter(torch.zeros(3, dtype=torch.float32)) for _ in values]
    optimizer = hvd.DistributedOptimizer(SGD(weights, 1), compression=hvd.Compression.fp16)
    share = hvd.size() if hvd.rank() == 0 else 0  # so that only one rank sees the extremes
    for _ in range(3):  # on a GPU, the third step checks in another way
        optimizer.zero_grad()
        sum(w.sum() * v * (1 if v == 30_000 else share) for w, v in zip(weights, values)).backward()
        for weight, value in zip(weights, values):
            expected = torch.full_like(weight, value)
            torch.testing.assert_close(weight.grad, expected, rtol=1e-6, atol=0)
        optimizer.step()


def case_r01_plain_float16_compression_reports_what_it_loses():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        float16.unreported.update(["zero", "infinity"])
        hvd.allreduce(torch.tensor([1e5, 1e-8]), compression=hvd.Compression.fp16)
    said = " ".join(str(each.message) for each in caught)
    assert "into zero" in said and "into infinity" in said


def case_r13_uneven_batches_under_join():
    batches = [5, 3, 0]
    model, expected = make_model(), make_model()
    optimizer = hvd.DistributedOptimizer(Adam(model.parameters()), model.named_parameters())
    for step in range(batches[hvd.rank()]):
        optimizer.zero_grad()
        backward(model, hvd.rank(), step)
        optimizer.step()
    newest = hvd.join()
    assert newest == 0
    hvd.broadcast_parameters(model.state_dict(), newest)

    plain = Adam(expected.parameters())
    for step in range(5):
        plain.zero_grad()
        for rank in range(hvd.size()):
            if step < batches[rank]:
                backward(expected, rank, step, 1 / hvd.size())
        plain.step()
    torch.testing.assert_close(flat(model.parameters()), flat(expected.parameters()))


def case_a_subset_waits_for_its_slow_member_while_an_outsider_is_blocked():
    pair = hvd.add_process_set([0, 1], members_only=hvd.size() == 2)
    model, expected = make_model(), make_model()
    hvd.DistributedOptimizer(SGD(model.parameters(), 0.1), process_set=pair)
    if hvd.rank() == 1:
        time.sleep(0.3)
    backward(model, hvd.rank())
    seen = flat(each.grad for each in model.parameters())
    hvd.barrier()
    for rank in (0, 1) if pair.included() else [hvd.rank()]:
        backward(expected, rank, scale=0.5 if pair.included() else 1)
    torch.testing.assert_close(seen, flat(each.grad for each in expected.parameters()))


def after_the_others_have_left(knows_it, width=8, **options):
    """Without `knows_it`, the news may arrive at any point of the first pass."""

    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(5, 8), nn.Linear(8, width))

    def case():
        model, expected = make(), make()
        optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 0.1), **options)
        if hvd.rank() != 0:
            return
        if knows_it:
            with raises(hvd.StoppedError):
                hvd.barrier()
        inputs = batch_of(0, 0).requires_grad_()
        model(inputs).sum().backward()
        assert inputs.grad is not None
        for _ in range(2):
            optimizer.zero_grad()
            expected.zero_grad()
            for step in range(2):
                backward(model, 0, step)
                backward(expected, 0, step)
            for own, plain in zip(model.parameters(), expected.parameters()):
                torch.testing.assert_close(own.grad, plain.grad)
        with raises(hvd.StoppedError, "failed because rank", "has shut down"):
            optimizer.step()
        if optimizer.op != hvd.Adasum:
            with (
                raises(hvd.StoppedError, "step() failed because rank"),
                optimizer.skip_synchronize(),
            ):
                optimizer.step()
        torch.testing.assert_close(model.state_dict(), expected.state_dict())

    return case


case_backward_passes_as_the_others_leave = after_the_others_have_left(False)
case_backward_passes_after_the_others_have_left = after_the_others_have_left(True)
case_large_backward_passes_after_the_others_have_left = after_the_others_have_left(True, 1 << 17)
case_adasum_passes_after_the_others_have_left = after_the_others_have_left(True, op=hvd.Adasum)
case_summed_passes_after_the_others_have_left = after_the_others_have_left(True, op=hvd.Sum)
case_unawaited_passes_after_the_others_have_left = after_the_others_have_left(
    True, wait_in_backward=False
)


def lone_passes_on_top_of_a_total(**options):
    def case():
        model = make_model()
        optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 0.1), op=hvd.Sum, **options)
        backward(model, hvd.rank())
        optimizer.synchronize()
        if hvd.rank() != 0:
            return
        for step in (1, 2):
            backward(model, 0, step)
        for _ in range(2):  # these gradients hold only this rank's share of the total
            with raises(hvd.StoppedError):
                optimizer.step()
            hvd.shutdown()

    return case


case_lone_passes_on_top_of_a_sum = lone_passes_on_top_of_a_total()
case_lone_unawaited_passes_on_top_of_a_sum = lone_passes_on_top_of_a_total(wait_in_backward=False)


def case_after_shutdown_only_new_gradients_are_stepped_on():
    for options in ({}, {"wait_in_backward": False}, {"backward_passes_per_step": 2}):
        model, expected = make_model(), make_model()
        optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 0.1), **options)
        optimizer.synchronize()
        if hvd.rank() == 0:
            backward(model, 0)
            hvd.shutdown()
            with raises(hvd.StoppedError, "shutdown() came before", "zero_grad()"):
                optimizer.step()
            model.zero_grad(set_to_none=bool(options))
            for one, stepping in ((model, optimizer), (expected, SGD(expected.parameters(), 0.1))):
                backward(one, 0, step=1)
                stepping.step()
            torch.testing.assert_close(model.state_dict(), expected.state_dict())
        hvd.shutdown()
        hvd.init()


def case_a_line_search_that_loses_a_rank_leaves_the_weights():
    model, calls = make_model(), []
    optimizer = hvd.DistributedOptimizer(LBFGS(model.parameters()))

    def closure():
        calls.append(optimizer.zero_grad())
        if hvd.rank() and len(calls) == 3:
            raise InterruptedError
        loss = model(batch_of(hvd.rank(), 0)).square().mean()
        loss.backward()
        return loss

    with raises(InterruptedError if hvd.rank() else hvd.StoppedError):
        optimizer.step(closure)
    if hvd.rank() == 0:
        torch.testing.assert_close(model.state_dict(), make_model().state_dict(), rtol=0, atol=0)
        assert not optimizer.state


def step_with_a_closure_as_the_others_leave(op):
    def case():
        model = make_model()
        optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 0.1), op=op)
        if hvd.rank() == 0:
            skipping = (
                contextlib.nullcontext() if op == hvd.Adasum else optimizer.skip_synchronize()
            )
            with raises(hvd.StoppedError, "has shut down"), skipping:
                optimizer.step(lambda: backward(model, 0))
            torch.testing.assert_close(model.state_dict(), make_model().state_dict())

    return case


case_a_closure_as_the_others_leave = step_with_a_closure_as_the_others_leave(hvd.Average)
case_an_adasum_closure_as_the_others_leave = step_with_a_closure_as_the_others_leave(hvd.Adasum)


def case_a_scaled_step_after_the_others_have_left_and_come_back():
    if not hasattr(torch.amp, "GradScaler"):  # torch 2.1 has neither it nor a fused SGD for the CPU
        return
    model, expected = make_model().float(), make_model().float()
    optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 0.1, fused=True))
    scaler, inputs = torch.amp.GradScaler(DEVICE), batch_of(0, 0).float()

    def step():
        model.zero_grad()
        scaler.scale(model(inputs).sum()).backward()
        scaler.step(optimizer)

    if hvd.rank() == 0:
        with raises(hvd.StoppedError):
            step()
    hvd.shutdown()
    hvd.init()
    step()
    expected(inputs).sum().backward()
    SGD(expected.parameters(), 0.1).step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def case_gradients_in_flight_as_the_others_leave_and_come_back():
    model, expected = make_model(), make_model()
    optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 0.1), wait_in_backward=False)
    optimizer.synchronize()
    if hvd.rank() == 0:
        backward(model, 0, step=1)
    hvd.barrier()
    hvd.shutdown()
    hvd.init()
    optimizer.zero_grad()
    backward(model, 0)
    optimizer.step()
    backward(expected, 0)
    SGD(expected.parameters(), 0.1).step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def adasum(vectors):
    if DEVICE == "cuda" and hvd.nccl_built():  # a node is averaged
        return sum(vectors) / len(vectors)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2])
        vectors = [
            (1 - (a * b).sum() / (2 * (a * a).sum())) * a
            + (1 - (a * b).sum() / (2 * (b * b).sum())) * b
            for a, b in pairs
        ] + vectors[len(vectors) // 2 * 2 :]
    return vectors[0]


def case_r07_adasum_combines_each_ranks_own_update():
    model = make_model()
    optimizer = hvd.DistributedOptimizer(Adam(model.parameters(), 0.05), op=hvd.Adasum)
    replicas = [make_model() for _ in range(hvd.size())]
    plain = [Adam(each.parameters(), 0.05) for each in replicas]
    for step in range(3):
        optimizer.zero_grad()
        backward(model, hvd.rank(), step)
        optimizer.step()
        starts = [each.detach().clone() for each in replicas[0].parameters()]
        for rank, replica in enumerate(replicas):
            replica.zero_grad()
            backward(replica, rank, step)
            plain[rank].step()
        for start, *copies in zip(starts, *(each.parameters() for each in replicas)):
            combined = start + adasum([each.detach() - start for each in copies])
            for each in copies:
                each.data.copy_(combined)
    torch.testing.assert_close(flat(model.parameters()), flat(replicas[0].parameters()))
    assert_same_on_all_ranks(model.parameters())


def case_r11_adasum_tells_all_ranks_of_an_overflow():
    model = make_model()
    hvd.DistributedOptimizer(SGD(model.parameters(), 0.1), op=hvd.Adasum)
    backward(model, hvd.rank(), scale=float("inf") if hvd.rank() == 1 else 1)
    assert not flat(each.grad for each in model.parameters()).isfinite().all()


def case_r14_different_models_raise_on_all_ranks():
    model = nn.Linear(5, 2 + (hvd.rank() == 1))
    hvd.DistributedOptimizer(SGD(model.parameters(), 0.1), model.named_parameters())
    with raises(hvd.MismatchError, "shapes of 'bias'", "rank 1 gave (3"):
        backward(model, hvd.rank())
    assert hvd.allreduce(torch.ones(()), op=hvd.Sum) == hvd.size()


def case_zeroing_in_flight():
    model = make_model()
    optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), 0.1), wait_in_backward=False)
    backward(model, hvd.rank())
    optimizer.zero_grad()
    backward(model, hvd.rank())
    model.zero_grad()
    optimizer.step()
    assert torch.equal(flat(model.parameters()), flat(make_model().parameters()))


def case_it_looks_like_the_wrapped_optimizer():
    plain = SGD(make_model().parameters(), 0.1)
    optimizer = hvd.DistributedOptimizer(plain)
    assert isinstance(optimizer, SGD) and optimizer is not plain
    assert type(optimizer).__name__ == "SGD" and "horovod" in str(type(optimizer))
    assert optimizer.param_groups is plain.param_groups


def case_misuse_is_refused():
    model = make_model()
    named = list(model.named_parameters())
    for phrase, options in [
        ("pairs", {"named_parameters": model.parameters()}),
        ("repeats", {"named_parameters": named + named[:1]}),
        ("lacks", {"named_parameters": named[1:]}),
        ("at least 1", {"backward_passes_per_step": 0}),
        ("needs op=Average", {"gradient_predivide_factor": 2.0, "op": hvd.Sum}),
        ("groups must be", {"groups": 0}),
        ("more than once", {"groups": [[named[0][1]], [named[0][1]]]}),
        ("op must be", {"op": "sum"}),
        ("not registered", {"process_set": hvd.ProcessSet([0])}),
    ]:
        with raises(ValueError, phrase):
            hvd.DistributedOptimizer(SGD(model.parameters(), 0.1), **options)
