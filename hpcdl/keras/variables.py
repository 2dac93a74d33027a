"""Which of a model's variables all ranks must hold alike."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from hpcdl.keras import library
from hpcdl.keras.backends import backend
from hpcdl.keras.optimizer import distribution_of
from hpcdl.runtime.ops.objects import allgather_object
from hpcdl.runtime.training.gradients import is_variable


def shared_variables(model: Any, weights: list[Any], local: Iterable[Any] = ()) -> list[Any]:
    """These weights and the optimizers' variables, without those that belong to one rank."""
    key, variables = backend.Reducer().key, list(weights)
    keys = set(map(key, local))
    for optimizer in optimizers_of(model):
        variables += library.variables_of(optimizer)
        if distribution := distribution_of(optimizer):
            keys |= distribution.reducer.local_keys()
        keys |= set(map(key, library.slots(optimizer, [w for w in weights if key(w) in keys])))
    return [each for each in variables if is_variable(each) and key(each) not in keys]


def optimizers_of(model: Any) -> list[Any]:
    """The compiled one, and distributed ones that the model keeps as attributes, as a GAN does."""
    compiled = getattr(model, "optimizer", None)
    found = {id(compiled): compiled} if hasattr(compiled, "variables") else {}
    for _, value in sorted(vars(model).items()):
        if distribution_of(value) is not None:
            found[id(value)] = value
    return list(found.values())


def build_optimizers_alike(model: Any) -> None:
    """Where one rank has loaded an optimizer's state, the others create its variables too."""
    optimizers, weights = optimizers_of(model), library.weights_so_far(model)
    own = [library.built_on(o, weights) if library.is_built(o) else None for o in optimizers]
    for optimizer, indices, everyone in zip(optimizers, own, zip(*allgather_object(own))):
        most = max((each for each in everyone if each is not None), key=len, default=None)
        if most is not None and indices != most:
            library.build(optimizer, [weights[at] for at in most])
