"""Which optimizers can be sharded, and which of those can step a part of a parameter."""

from __future__ import annotations

import copy
import heapq
from collections import OrderedDict, defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hpcdl.torch.nested_optimizers import nest_of

_ELEMENTWISE = "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD"
_TRIAL_PARAMETERS, _TRIAL_STEPS = 4, 3


def is_elementwise(kind: type) -> bool:
    """Not a subclass, which may do anything."""
    return any(kind is getattr(torch.optim, name) for name in _ELEMENTWISE.split())


def refuse_unless_shardable(optimizer: Any) -> None:
    if reason := _obstacle_in(optimizer):
        raise ValueError(f"shard=True cannot take {type(optimizer).__name__}, because {reason}")


def _obstacle_in(optimizer: Any) -> str | None:
    if is_elementwise(type(optimizer)):
        return None
    if isinstance(optimizer, torch.optim.LBFGS):
        return "it treats all parameters as one vector"
    if len(nest_of(optimizer)) > 1:
        return "it wraps another optimizer; shard that one, and put this around it"
    if not isinstance(optimizer, Optimizer) or not hasattr(type(optimizer).step, "hooked"):
        return "it is no torch.optim.Optimizer"
    if hasattr(optimizer, "eval"):
        return "its eval() changes the weights by its state, of which a rank has only a part"
    return _obstacle_in_trial(optimizer)


def _obstacle_in_trial(optimizer: Optimizer) -> str | None:
    """Steps copies of the smallest parameters twice over, with other gradients for half of them."""
    pairs = [(p, group) for group in optimizer.param_groups for p in group["params"]]
    usable = [(p, group) for p, group in pairs if p.requires_grad and not is_lazy(p) and p.numel()]
    chosen = heapq.nsmallest(_TRIAL_PARAMETERS, usable, key=lambda pair: pair[0].numel())
    try:
        first, second = (_trial(optimizer, chosen, factor) for factor in (1, -100))
    except _NeedsOtherLoss:
        return "it evaluates the loss at other weights than those that the step began with"
    except Exception:  # it needs its very own parameters, or another kind of gradient
        return None
    pairs_of_results = zip(first[::2], second[::2])
    if not all(torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in pairs_of_results):
        return (
            "its update of one parameter depends on the gradients of others. If it clips by their "
            "norm, turn that off and call clip_grad_norm_"
        )
    return None


class _NeedsOtherLoss(Exception):
    pass


def _trial(
    optimizer: Optimizer, chosen: list[tuple[Tensor, dict[str, Any]]], factor: int
) -> list[Tensor]:
    parameters = [torch.nn.Parameter(each.detach().clone()) for each, _ in chosen]
    groups: dict[int, dict[str, Any]] = {}
    for parameter, (_, group) in zip(parameters, chosen):
        options = groups.setdefault(id(group), copy.deepcopy({**group, "params": []}))
        options["params"].append(parameter)
        options["lr"] = options.get("lr") or 1e-3  # a warm-up starts from 0
    own = {key: value for key, value in vars(optimizer).items() if key != "step"}
    own |= {key: OrderedDict() for key in own if key.endswith("_hooks")}
    twin = object.__new__(type(optimizer))
    vars(twin).update(copy.deepcopy(own | {"state": defaultdict(dict), "param_groups": []}))
    twin.param_groups = list(groups.values())

    def closure() -> Any:
        if not all(map(torch.equal, parameters, starts)):
            raise _NeedsOtherLoss
        return torch.ones(())

    with torch.random.fork_rng({each.device.index for each in parameters if each.is_cuda}):
        for step in range(_TRIAL_STEPS):
            for number, each in enumerate(parameters):
                values = torch.arange(each.numel()).add(step + 1).cos().view(each.shape)
                each.grad = (values * (factor if number % 2 else 1) ** step).to(each)
            starts = [each.detach().clone() for each in parameters]
            twin.step(closure)
    return [each.detach() for each in parameters]
