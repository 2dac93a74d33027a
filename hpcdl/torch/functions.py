"""Gives all ranks one rank's model and optimizer."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hpcdl.runtime import state
from hpcdl.runtime.errors import MismatchError
from hpcdl.runtime.objects import broadcast_object
from hpcdl.runtime.operations import BLOCKING
from hpcdl.runtime.process_sets import ProcessSet, global_process_set
from hpcdl.torch.state_dicts import broadcast_state_dict
from hpcdl.torch.tensors import operations


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[Tensor | tuple[str, Tensor]],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrites the tensors of `state_dict()`, `named_parameters()` or a list with the root's."""
    if isinstance(params, Mapping):
        # A module's extra state is only a copy, which writing to would not reach the module.
        named = [(str(key), params[key]) for key in params if not str(key).endswith("_extra_state")]
    elif isinstance(params, Iterable) and not isinstance(params, (Tensor, torch.nn.Module)):
        named = [
            each if isinstance(each, tuple) else (f"#{index}", each)
            for index, each in enumerate(params)
        ]
    else:
        raise ValueError(
            f"params takes model.state_dict() or named_parameters(), not {type(params)}"
        )
    for name, value in named:
        if not isinstance(value, Tensor) or is_lazy(value):
            raise ValueError(f"{name} is no tensor, or a lazy one that has not seen input yet")
    named.sort(key=lambda pair: "" if pair[0].startswith("#") else pair[0])
    named = [(name, part) for name, value in named for part in _writable_parts(name, value)]
    names = [name for name, _ in named]
    root_names = broadcast_object(names, root_rank, "parameter names", process_set)
    # One operation, so that models which differ give a mismatch and not a hang. An extra tensor
    # makes that so for all ranks when only the names differ.
    tensors = [value for _, value in named]
    if names != root_names and len(names) == len(root_names):
        tensors.append(torch.empty(0))
    try:
        operations.broadcast(tensors, root_rank, "parameters", process_set, BLOCKING, True, False)
    except MismatchError as error:
        raise MismatchError(_with_names(str(error), names, root_names)) from None


def _writable_parts(name: str, tensor: Tensor) -> list[Tensor]:
    """Dense views of its memory. A state dict's tensor shares only that with the module's."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if tensor.layout is torch.strided:  # an expanded dimension holds one value
        shape = [n if step else min(n, 1) for n, step in zip(tensor.shape, tensor.stride())]
        tensor = tensor if tensor.shape == tuple(shape) else tensor[tuple(map(slice, shape))]
    try:
        source = operations.writable(tensor)
        operations.describe(source, source)
    except ValueError as error:
        raise ValueError(f"cannot broadcast {name}: {error}") from None
    return [tensor]


def _with_names(message: str, names: list[str], root_names: list[str]) -> str:
    if names != root_names:
        odd = sorted(set(names) ^ set(root_names))
        return f"Mismatched parameters: only one of this rank and the root has {odd}"
    return re.sub(r"tensor (\d+)", lambda found: names[int(found[1])], message, count=1)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Gives all ranks the root's state and options, such as `lr`. It takes no step.

    `model` is accepted for Horovod's sake.
    """
    is_root = state.current_place().rank == root_rank
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    own_device = next((each.device for each in parameters if not each.is_cpu), torch.device("cpu"))
    own = optimizer.state_dict() if is_root else None
    received = broadcast_state_dict(own, root_rank, own_device, "optimizer state", process_set)
    if not is_root:
        groups = optimizer.param_groups
        optimizer.load_state_dict(received)
        # Loading makes new dictionaries, but programs hold on to the old ones.
        for group, loaded in zip(groups, optimizer.param_groups):
            group.update(loaded)
        optimizer.param_groups = groups
