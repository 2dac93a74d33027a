"""Wraps a PyTorch optimizer so that it steps with all ranks' gradients."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from hpcdl.runtime import state
from hpcdl.runtime.operations import BLOCKING, Adasum, Average, Max, Min, Product, Sum
from hpcdl.runtime.process_sets import ProcessSet, explain_unusable, global_process_set
from hpcdl.torch.adasum import UpdateReducer
from hpcdl.torch.compression import Compression
from hpcdl.torch.eager import never_compiled
from hpcdl.torch.parameters import Slot
from hpcdl.torch.reducer import GradientReducer, SumReducer
from hpcdl.torch.tensors import operations

Closure = Callable[[], Any]


class _DistributedOptimizer(Optimizer):
    """Stands before the wrapped optimizer's class, and shares that optimizer's attributes."""

    _reducer: GradientReducer | UpdateReducer
    _parameter_names: dict[int, str]
    _skips_synchronize: bool
    _tracked_step: Callable[..., Any] | None

    @property
    def backward_passes_per_step(self) -> int:
        return self._reducer.passes_per_step

    @property
    def process_set(self) -> ProcessSet:
        return self._reducer.process_set

    @property
    def op(self) -> int:
        return self._reducer.op

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Also restarts the count of passes."""
        self._reducer.passes_per_step, self._reducer.passes = _checked_passes(passes), 0

    @never_compiled
    def synchronize(self) -> None:
        """Reduces whatever has not been. All ranks call it; calling it twice does no harm."""
        self._adopt_parameters()
        for reducer in self._gradient_reducers():
            reducer.synchronize()

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside it, `step()` does not reduce. Use it after `synchronize()`."""
        if self.op == Adasum:
            raise AssertionError("with op=Adasum, step() itself is what communicates")
        before, self._skips_synchronize = self._skips_synchronize, True
        try:
            yield
        finally:
            self._skips_synchronize = before

    @never_compiled
    def step(self, closure: Closure | None = None, *args: Any, **kwargs: Any) -> Any:
        """Reduces what remains, and then takes the wrapped optimizer's step."""
        local_step = self._tracked_step or super().step
        if isinstance(self._reducer, UpdateReducer):
            self._adopt_parameters()
            arguments = args if closure is None else (closure, *args)
            return self._reducer.step(lambda: local_step(*arguments, **kwargs))

        reducers = self._gradient_reducers()
        if not self._skips_synchronize or any(reducer.is_busy() for reducer in reducers):
            self.synchronize()
        if closure is not None:
            args = (self._synchronizing(closure), *args)
        loss = local_step(*args, **kwargs)
        for reducer in reducers:
            reducer.note_step()
        return loss

    step.hooked = True  # type: ignore[attr-defined]  # or torch would run step hooks twice

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Discards the gradients, and the count of accumulated passes."""
        reducers = self._gradient_reducers()
        if any(reducer.is_busy() for reducer in reducers):
            raise AssertionError(
                "optimizer.zero_grad() was called after loss.backward() while gradients were "
                "still being reduced; call optimizer.synchronize() or step() on all ranks first"
            )
        self._reducer.passes = 0
        for slot in self._reducer.slots:
            slot.has_news = False
            slot.mark_total(None)
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._adopt_parameters()

    def _adopt_parameters(self) -> None:
        reducer = self._reducer
        known = {id(slot.parameter) for slot in reducer.slots}
        for group in self.param_groups:
            for parameter in group["params"]:
                if id(parameter) not in known:
                    known.add(id(parameter))
                    name = self._parameter_names.get(id(parameter), f"#{len(reducer.slots)}")
                    reducer.slots.append(Slot.claim(parameter, reducer, f"{reducer.name}.{name}"))

    def _gradient_reducers(self) -> list[GradientReducer]:
        """Its own, and those of newer optimizers that have some of its parameters."""
        reducers = []
        for owner in dict.fromkeys(slot.owner for slot in self._reducer.slots):
            assert isinstance(owner, (GradientReducer, UpdateReducer))
            if owner.op != self.op or owner.process_set is not self.process_set:
                raise ValueError(
                    "a newer DistributedOptimizer has some of these parameters, with another op "
                    "or process set; a gradient can be reduced in one way only"
                )
            if isinstance(owner, GradientReducer):
                reducers.append(owner)
        return reducers

    def _synchronizing(self, closure: Closure) -> Closure:
        def evaluate() -> Any:
            loss = closure()
            if not self._skips_synchronize:
                self.synchronize()
            if not isinstance(self, torch.optim.LBFGS) or not self._reducer.has_peers():
                return loss
            # It decides by the loss how often to call the closure, so all ranks need the same.
            name = f"{self._reducer.name} loss"
            local = (
                loss.detach()
                if isinstance(loss, Tensor)
                else torch.tensor(loss, dtype=torch.double)
            )
            return operations.allreduce(
                [local], name, self.op, 1, 1, self.process_set, BLOCKING, False, True
            )

        return evaluate


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    wait_in_backward: bool = True,
) -> _DistributedOptimizer:
    """Returns an optimizer of the same class that steps with all ranks' gradients.

    Gradients travel during the backward pass, and are final when the last of
    `backward_passes_per_step` returns; with `wait_in_backward=False`, after `synchronize()`.
    `groups` and `num_groups` are checked, but hpcdl fuses by itself.
    """
    state.current_place()
    if getattr(process_set, "process_set_id", None) is None:
        explain_unusable(process_set)
    if isinstance(optimizer, _DistributedOptimizer):
        raise ValueError("this optimizer is a DistributedOptimizer already")
    if op not in (Average, Sum, Adasum, Min, Max, Product):
        raise ValueError(f"op must be one of hpcdl's, such as Average, Sum or Adasum, not {op!r}")
    if gradient_predivide_factor != 1 and (op != Average or gradient_predivide_factor <= 0):
        raise ValueError("gradient_predivide_factor must be positive, and needs op=Average")
    if num_groups:
        warnings.warn("num_groups is deprecated; use groups", DeprecationWarning, stacklevel=2)
    _check_groups(num_groups or None if groups is None else groups)
    names = _names_by_id(optimizer, named_parameters)
    common = (process_set, _checked_passes(backward_passes_per_step), wait_in_backward)

    base: type = type(optimizer)
    wrapped: _DistributedOptimizer = object.__new__(_distributed_class(base))
    # One dictionary, so that a scheduler made for `optimizer` goes on working, also after a load.
    wrapped.__dict__ = optimizer.__dict__
    if op == Adasum:
        wrapped._reducer = UpdateReducer(*common, compression)
    else:
        wrapped._reducer = (SumReducer if op == Sum else GradientReducer)(
            *common, op, compression, gradient_predivide_factor, sparse_as_dense
        )
    wrapped._parameter_names = names
    wrapped._skips_synchronize = False
    wrapped._adopt_parameters()

    # Such a scheduler has put its own step into that dictionary, where it would hide the class's.
    wrapped._tracked_step = vars(wrapped).pop("step", None)
    if wrapped._tracked_step is not None:
        step = functools.partial(type(wrapped).step, wrapped)
        vars(wrapped)["step"] = functools.update_wrapper(step, wrapped._tracked_step)
    return wrapped


@functools.cache
def _distributed_class(base: type) -> type:
    # Lightning recognises a wrapped optimizer by the word "horovod" in its class.
    return type(
        base.__name__, (_DistributedOptimizer, base), {"__module__": "horovod.torch.optimizer"}
    )


def _checked_passes(passes: int) -> int:
    if passes <= 0:
        raise ValueError(f"backward_passes_per_step must be at least 1, not {passes}")
    return passes


def _names_by_id(optimizer: Optimizer, named_parameters: Iterable[Any] | None) -> dict[int, str]:
    if named_parameters is None:
        return {}
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError("named_parameters takes (name, parameter) pairs: model.named_parameters()")
    repeated = [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]
    if repeated:
        raise ValueError(f"named_parameters repeats the names {repeated}")
    names = {id(parameter): str(name) for name, parameter in pairs}
    unnamed = [
        tuple(parameter.shape)
        for group in optimizer.param_groups
        for parameter in group["params"]
        if id(parameter) not in names
    ]
    if unnamed:
        raise ValueError(f"named_parameters lacks the optimizer's parameters of shapes {unnamed}")
    return names


def _check_groups(groups: object) -> None:
    if groups is None or (isinstance(groups, int) and groups > 0):
        return
    if not isinstance(groups, list) or not all(
        isinstance(group, list) and all(isinstance(each, Tensor) for each in group)
        for group in groups
    ):
        raise ValueError("groups must be a positive number or a list of lists of parameters")
    members = [id(each) for group in groups for each in group]
    if len(set(members)) < len(members):
        raise ValueError("groups has a parameter more than once")
