"""The training benchmark: whole steps of a model under plain SGD."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from ..plan import BARRIER, NO_COMMUNICATION, Plan
from ..timing import Call, Variant, World, WrongResultError, check_replicas, time_interleaved
from .libraries import Library, Trainer, local_trainer
from .models import model_and_batches

_RELATIVE_TOLERANCE = 1e-3


def time_training(
    name: str, libraries: Sequence[Library], world: World, plan: Plan
) -> dict[Variant, list[float]]:
    model, batches = model_and_batches(name, plan)
    trainers = checked_trainers(model, batches, libraries, world)
    alone = local_trainer(model)
    everyone = {**trainers, Variant(NO_COMMUNICATION, "SGD"): alone}
    if "horovod" not in plan.libraries:  # Its barrier takes a whole cycle.
        everyone[Variant(BARRIER, "SGD")] = replace(alone, after_backward=world.barrier)
    seconds = time_interleaved(step_calls(everyone, batches[world.rank]), world, plan)
    verify_replicas(trainers, world)
    return seconds


def checked_trainers(
    model: torch.nn.Module, batches: torch.Tensor, libraries: Sequence[Library], world: World
) -> dict[Variant, Trainer]:
    """Each has a copy of `model`, and has shown that it averages the gradients."""
    model.zero_grad()
    trainers = {
        Variant(library.name, form): trainer
        for library in libraries
        for form, trainer in library.training_forms(partial(copy.deepcopy, model)).items()
    }
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        for each in batches:  # One by one, since batch normalization sees only its rank's.
            model(each).square().mean().backward()
        for parameter in model.parameters():  # A scaled loss would round differently in TF32.
            assert parameter.grad is not None
            parameter.grad.div_(world.size)
        for who, trainer in trainers.items():
            for _ in range(2):  # Buckets are planned in the first step, and used from the second.
                for own, start in zip(trainer.model.parameters(), model.parameters()):
                    own.detach().copy_(start.detach())
                step(trainer, batches[world.rank])
                _verify_gradients(who, trainer.model, reference=model)
    return trainers


def step_calls(trainers: Mapping[Variant, Trainer], batch: torch.Tensor) -> dict[Variant, Call]:
    # Whether it is faster to free the gradients or to zero them depends on library and allocator.
    return {
        Variant(who.library, f"{who.form}, set_to_none={free}"): partial(step, trainer, batch, free)
        for who, trainer in trainers.items()
        for free in (True, False)
    }


def step(trainer: Trainer, batch: torch.Tensor, set_to_none: bool = True) -> None:
    trainer.model.zero_grad(set_to_none)
    trainer.model(batch).square().mean().backward()
    trainer.after_backward()
    trainer.optimizer.step()


def verify_replicas(trainers: Mapping[Variant, Trainer], world: World) -> None:
    for who, trainer in trainers.items():
        weights = trainer.model.parameters()
        check_replicas(
            who, [float(each.detach().sum(dtype=torch.float64)) for each in weights], world
        )


def _verify_gradients(who: Variant, model: torch.nn.Module, reference: torch.nn.Module) -> None:
    for own, expected in zip(model.parameters(), reference.parameters()):
        assert expected.grad is not None
        error = math.inf if own.grad is None else (own.grad - expected.grad).abs().max()
        if not error <= _RELATIVE_TOLERANCE * expected.grad.abs().max():
            raise WrongResultError(
                f"{who.library} ({who.form}) has other gradients than one process on all the data"
            )
