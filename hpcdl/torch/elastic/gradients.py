"""Gradients across a change of world: dropping a failed step's, and keeping a commit's."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpcdl.runtime.ops.operations import Adasum, Average, Max, Sum
from hpcdl.torch.collectives import allreduce
from hpcdl.torch.nested_optimizers import listed_parameters
from hpcdl.torch.optimizer import _DistributedOptimizer, distributed_in
from hpcdl.torch.reduction import parameters, voting
from hpcdl.torch.reduction.parameters import NO_TOTAL, REDUCED, Slot

Gradients = list["Tensor | None"]
"""For each distributed parameter, the gradient over all ranks that no step has used yet."""

_ABSENT, _DENSE = 0, 255  # between them lies a sparse gradient's number of sparse dimensions


def forget_unfinished_step() -> None:
    """For all distributed optimizers, in the state or not. The old engine must have stopped."""
    voting.forget_backward_pass()
    for voter in voting.all_voters():
        voter.start_afresh()
        voter.note_zero_grad()
    for slot in parameters.all_slots():
        slot.discard()
        slot.fate = NO_TOTAL
        if slot.owner is not None and (parameter := slot.parameter()) is not None:
            parameter.grad = None


def is_accumulating(optimizer: Any) -> bool:
    return any(
        reducer.is_accumulating and any(slot.gradient() is not None for slot in reducer.slots)
        for reducer in (each._reducer for each in distributed_in(optimizer))
    )


def pooled(optimizer: Any) -> Gradients:
    """All ranks call it. Accumulation then goes on to the result that it would have had anyway."""
    return [total for each in distributed_in(optimizer) for total in _pooled(each)]


def copied(optimizer: Any) -> Gradients:
    """Without communication, and so exact only where the ranks' gradients are alike."""
    return [total for each in distributed_in(optimizer) for total in _copied(each)]


def install(optimizer: Any, gradients: Gradients | None) -> None:
    """Replaces the gradients by this rank's share of those given, if any."""
    for parameter in listed_parameters(optimizer):
        parameter.grad = None  # a wrapper's zero_grad() may take no arguments
    totals = iter(gradients or ())
    for each in distributed_in(optimizer):
        each.zero_grad()
        if gradients is None:
            continue
        for parameter, total in zip(listed_parameters(each), totals):
            if total is not None:
                parameter.grad = total.to(parameter.device) / _shares(each)
                Slot.of(parameter).arrival = 1
        # Any further pass may be the last. To reduce after each is right, and only slower.
        reducer = each._reducer
        reducer.is_accumulating, reducer.passes = True, reducer.passes_per_step - 1


def _pooled(optimizer: _DistributedOptimizer) -> Gradients:
    if optimizer.op == Adasum and optimizer._reducer.has_peers():
        return _averaged(optimizer)  # in copies, since Adasum depends on how the ranks differ
    passes = optimizer._reducer.passes
    optimizer.synchronize()
    optimizer._reducer.passes = passes
    return _copied(optimizer)


def _copied(optimizer: _DistributedOptimizer) -> Gradients:
    def total(parameter: Tensor) -> Tensor | None:
        if parameter.grad is None:
            return None
        is_total = Slot.of(parameter).state is REDUCED
        return parameter.grad.detach() * (1 if is_total else _shares(optimizer))

    return list(map(total, listed_parameters(optimizer)))


def _shares(optimizer: _DistributedOptimizer) -> int:
    return len(optimizer.process_set.ranks) if optimizer.op == Sum else 1


def _averaged(optimizer: _DistributedOptimizer) -> Gradients:
    reduce = partial(allreduce, name="hpcdl.elastic.accumulated", process_set=optimizer.process_set)

    def form_of(gradient: Tensor | None) -> int:
        if gradient is None:
            return _ABSENT
        return gradient.sparse_dim() if gradient.is_sparse else _DENSE

    listed = listed_parameters(optimizer)
    forms = torch.tensor([form_of(each.grad) for each in listed], dtype=torch.uint8, device="cpu")
    averages: Gradients = []
    for parameter, form in zip(listed, reduce(forms, op=Max).tolist()):
        if form == _ABSENT:
            averages.append(None)
            continue
        own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
        average = reduce(own.detach(), op=Average)
        averages.append(average if form == _DENSE else average.to_sparse(form))
    return averages
