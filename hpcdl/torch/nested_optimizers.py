"""Saves and loads optimizers that may wrap others, as Lookahead and SAM do."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from hpcdl.torch.state_dicts import replace_each

OmittedState = list[dict[int, Any]]
"""For each optimizer in a nest, its `state` by parameter. None if `state_dict()` has the entry."""
_SHARDED = -1  # the key of a sharded one's own `state_dict()`


def listed_parameters(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_optimizer(value: object) -> bool:
    """A wrapper need not be an `Optimizer`."""
    return (
        hasattr(type(value), "step")
        and hasattr(value, "param_groups")
        and hasattr(value, "__dict__")
    )


def is_sharded(optimizer: Any) -> bool:
    return vars(optimizer).get("_sharding") is not None


def nest_of(optimizer: Any) -> list[Any]:
    """The optimizer and all that it wraps, outermost first."""
    nest = [optimizer]
    for outer in nest:
        for value in vars(outer).values():
            members = value.values() if isinstance(value, dict) else value
            for each in members if isinstance(value, (dict, list, tuple)) else [value]:
                if is_optimizer(each) and all(vars(each) is not vars(known) for known in nest):
                    nest.append(each)
    return nest


def omitted_state(optimizer: Any, state_dict: Any) -> OmittedState:
    """SAM's `state_dict()` lacks the inner optimizer's momenta, and Lookahead's its own weights."""
    nest = nest_of(optimizer)
    if len(nest) == 1:
        return []

    def tensors_in(value: Any) -> set[int]:
        found: set[int] = set()
        replace_each(value, Tensor, lambda tensor: found.add(id(tensor)))
        return found

    def unless_saved(entry: Any) -> Any:
        own = tensors_in(entry)
        return None if own and own <= saved else entry

    saved = tensors_in(state_dict)
    return [
        {_SHARDED: member.state_dict()}
        if is_sharded(member)
        else {at: unless_saved(state.get(each, {})) for at, each in parameters.items()}
        for member, (state, parameters) in zip(nest, _states(nest))
    ]


def load_in_place(optimizer: Any, state_dict: Any, omitted: OmittedState) -> None:
    """`load_state_dict` makes new groups and a new `state`, but wrappers share the old ones."""
    nest = nest_of(optimizer)
    before = [(vars(each), dict(vars(each))) for each in nest]
    optimizer.load_state_dict(state_dict)
    for member, entries in zip(nest, omitted):
        if _SHARDED in entries:
            member.load_state_dict(entries[_SHARDED])
    for attributes, earlier in before:
        for name, old in earlier.items():
            new = attributes.get(name)
            if new is old:
                continue
            if name == "state" and isinstance(old, dict) and isinstance(new, dict):
                attributes[name] = _refilled(old, new)
            elif name.endswith("param_groups") and isinstance(old, list) and isinstance(new, list):
                old[:] = [*map(_refilled, old, new), *new[len(old) :]]
                attributes[name] = old
    for (state, parameters), entries in zip(_states(nest), omitted):
        for at, parameter in parameters.items():
            if isinstance(entry := entries.get(at), dict) and not entry:
                state.pop(parameter, None)
            elif entry is not None:
                state[parameter] = _beside(parameter, entry)


def _states(nest: list[Any]) -> Iterator[tuple[dict[Any, Any], dict[int, Tensor]]]:
    """Parameters have their places in the outermost, since an inner one may hold a rank's shard."""
    places = {id(each): at for at, each in enumerate(listed_parameters(nest[0]))}
    for optimizer in nest:
        state, listed = vars(optimizer).get("state"), listed_parameters(optimizer)
        if any(is_sharded(each) and each.state is state for each in nest):
            listed = []
        parameters = {places[id(each)]: each for each in listed if id(each) in places}
        yield (state if isinstance(state, dict) else {}), parameters


def _refilled(old: dict[Any, Any], new: dict[Any, Any]) -> dict[Any, Any]:
    contents = dict(new)
    old.clear()
    old.update(contents)
    return old


def _beside(parameter: Tensor, entry: Any) -> Any:
    """A file holds tensors on the CPU, where counts of steps also belong."""

    def move(tensor: Tensor) -> Tensor:
        return tensor.to(parameter.device) if tensor.ndim else tensor

    return replace_each(entry, Tensor, move)
