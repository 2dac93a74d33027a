"""The hooks on a parameter, and what is known about its gradient."""

from __future__ import annotations

import weakref
from typing import Callable, Protocol

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from hpcdl.runtime.ops.handles import Pending


class Owner(Protocol):
    is_accumulating: bool

    def before_accumulation(self, slot: Slot, parameter: Tensor) -> None: ...
    def after_accumulation(self, slot: Slot) -> None: ...


class Slot:
    """There is one for a parameter, however many optimizers have it. The newest owns it."""

    def __init__(self, parameter: Tensor) -> None:
        # Weakly: the garbage collector cannot see a cycle that leads through a tensor's hooks.
        self.parameter = weakref.ref(parameter)
        self.owner: Owner | None = None
        self.name = ""
        self.has_news = False
        """The gradient has contributions that have not been sent."""
        self.is_fresh = False
        """Autograd made the gradient's tensor in the latest accumulation."""
        self.version = 0
        """Of what was sent or of the total, to notice edits in place."""

        self.sent: Tensor | None = None
        self.pending: Pending | None = None
        self.needs_full_precision = False
        self.largest: Tensor | None = None
        """On the GPU, the magnitude that has yet to decide that."""
        self.set_aside = False
        """`sent` was taken out of `.grad`, because more was accumulated while it travelled."""
        self.abandoned = False
        """The program set `.grad` to None while `sent` travelled."""

        self.total: weakref.ref[Tensor] | None = None
        """What a reduction gave, until more is accumulated. Weakly, so zero_grad() frees it."""
        self.keeps = False
        """`.grad` includes a total that no step has used yet."""
        self.dropped = False
        """Such a total was discarded, and the other ranks have not been told."""
        self.fingerprint: int | None = None
        """Of a summed total, just before more was accumulated."""
        self.withheld: Tensor | None = None
        """The other ranks' shares of that total, in case these ranks never send them."""

        self._node_hook: RemovableHandle | None = None
        # A lazy parameter refuses all calls, but keeps its hooks when it gets its shape.
        with torch._C.DisableTorchFunctionSubclass():
            self._hook(parameter)

    @staticmethod
    def of(parameter: Tensor) -> Slot:
        slot = _slots.get(id(parameter))
        if slot is None or slot.parameter() is not parameter:
            slot = _slots[id(parameter)] = Slot(parameter)
            slot.has_news = parameter.grad is not None
        return slot

    def gradient(self) -> Tensor | None:
        parameter = self.parameter()
        return None if parameter is None else parameter.grad

    def mark_total(self, total: Tensor) -> None:
        self.total, self.version = weakref.ref(total), total._version

    def was_edited(self, gradient: Tensor) -> bool:
        """Whether the total was replaced, or changed in place other than through `.data`."""
        assert self.total is not None
        return self.total() is not gradient or gradient._version != self.version

    def note_discard(self) -> None:
        self.dropped |= self.keeps
        self.keeps = self.has_news = False
        self.total = self.fingerprint = self.withheld = None
        self.abandoned = self.sent is not None

    def end_flight(self) -> None:
        self.sent = self.pending = self.largest = None
        self.set_aside = self.abandoned = self.needs_full_precision = False

    def abort_flight(self) -> None:
        """Gives `.grad` back what was left out of it for a reduction that has failed."""
        parameter, parts = self.parameter(), [self.withheld]
        if self.pending is not None:
            self.pending.handle.poll()  # frees the name
            self.has_news |= not self.abandoned
            parts.append(self.sent if self.set_aside and not self.abandoned else None)
            self.end_flight()
        self.withheld = None
        for part in parts:
            if part is not None and parameter is not None:
                parameter.grad = part if parameter.grad is None else part + parameter.grad

    def forget_gradient(self) -> None:
        """As if no backward pass had ever run. Whatever was travelling must have stopped."""
        self.end_flight()
        self.note_discard()
        self.dropped = False
        if self._node_hook is not None:
            self._node_hook.remove()
        if self.owner is not None and (parameter := self.parameter()) is not None:
            parameter.grad = None

    def if_accumulating(self, action: Callable[[Slot], None]) -> None:
        """`autograd.grad` calls a tensor's hooks too, but not those of the accumulating node."""

        def run(_: object) -> None:
            handle.remove()
            action(self)

        if self._node_hook is not None:
            self._node_hook.remove()
        self._node_hook = handle = torch._C._current_autograd_node().register_prehook(run)

    def _hook(self, parameter: Tensor) -> None:
        # Frozen parameters get the hooks too, for when they thaw.
        if parameter.is_floating_point() or parameter.is_complex():
            trainable = parameter.requires_grad
            parameter.requires_grad_(True)
            parameter.register_hook(self._before)  # type: ignore[no-untyped-call]
            parameter.register_post_accumulate_grad_hook(self._after)  # type: ignore[no-untyped-call]
            parameter.requires_grad_(trainable)

    def _before(self, _: Tensor) -> None:
        parameter = self.parameter()
        if self.owner is not None and parameter is not None:
            self.owner.before_accumulation(self, parameter)

    def _after(self, _: Tensor) -> None:
        if self.owner is not None:
            self.owner.is_accumulating = True
            self.owner.after_accumulation(self)


def all_slots() -> list[Slot]:
    return list(_slots.values())


# A slot lives as long as its parameter, whose hooks refer to it.
_slots: weakref.WeakValueDictionary[int, Slot] = weakref.WeakValueDictionary()
