"""The training benchmark: whole steps of a model under plain SGD."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from functools import partial

import torch

from .libraries import Library, Trainer, local_trainer
from .plan import MODELS, NO_COMMUNICATION, RESNET, Model, Plan
from .resnet import resnet50
from .timing import Contender, Team, WrongResultError, check_replicas, race

_RELATIVE_TOLERANCE = 1e-3


def time_training(
    name: str, libraries: Sequence[Library], team: Team, plan: Plan
) -> dict[Contender, list[float]]:
    torch.manual_seed(0)  # Every rank makes the same weights, and knows every rank's batch.
    if name == RESNET:
        model, batch_shape = resnet50(), [64 if plan.device == "cuda" else 2, 3, 224, 224]
    else:
        model, batch_shape = _build(MODELS[name]), [MODELS[name].batch, MODELS[name].width]
    model.to(plan.device)
    batches = torch.randn(team.size, *batch_shape).to(plan.device)
    batch = batches[team.rank]
    trainers = {
        Contender(library.name, form): trainer
        for library in libraries
        for form, trainer in library.training_forms(partial(copy.deepcopy, model)).items()
    }

    alone = local_trainer(model)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        for each in batches:  # One by one, since batch normalization sees only its rank's.
            (model(each).square().mean() / team.size).backward()
        for who, trainer in trainers.items():
            _step(trainer, batch)
            _verify_gradients(who, trainer.model, reference=model)

    everyone = {**trainers, Contender(NO_COMMUNICATION, "SGD"): alone}
    # Whether it is faster to free the gradients or to zero them depends on library and allocator.
    steps = {
        Contender(who.library, f"{who.form}, set_to_none={free}"): partial(
            _step, trainer, batch, free
        )
        for who, trainer in everyone.items()
        for free in (True, False)
    }
    seconds = race(steps, team, plan.trials, plan.trial_seconds)
    for who, trainer in trainers.items():
        _verify_replicas(who, trainer.model, team)
    return seconds


def _build(shape: Model) -> torch.nn.Module:
    layers = [torch.nn.Linear(shape.width, shape.width) for _ in range(shape.layers)]
    for layer in layers:
        # Keeps the signal's size. By default it fades towards denormals, which are slow.
        torch.nn.init.normal_(layer.weight, std=shape.width**-0.5)
    return torch.nn.Sequential(*layers)


def _step(trainer: Trainer, batch: torch.Tensor, set_to_none: bool = True) -> None:
    trainer.model.zero_grad(set_to_none)
    trainer.model(batch).square().mean().backward()
    trainer.optimizer.step()


def _verify_gradients(who: Contender, model: torch.nn.Module, reference: torch.nn.Module) -> None:
    for own, expected in zip(model.parameters(), reference.parameters()):
        assert expected.grad is not None
        error = math.inf if own.grad is None else (own.grad - expected.grad).abs().max()
        if not error <= _RELATIVE_TOLERANCE * expected.grad.abs().max():
            raise WrongResultError(
                f"{who.library} ({who.form}) has other gradients than one process on all the data"
            )


def _verify_replicas(who: Contender, model: torch.nn.Module, team: Team) -> None:
    sums = [float(weights.detach().sum(dtype=torch.float64)) for weights in model.parameters()]
    check_replicas(who, sums, team)
