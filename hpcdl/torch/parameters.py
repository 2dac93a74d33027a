"""The hooks on a parameter, and what is known about its gradient."""

from __future__ import annotations

import weakref
from typing import Protocol

from torch import Tensor

from hpcdl.runtime.handles import Pending


class Owner(Protocol):
    def before_accumulation(self, slot: Slot) -> None: ...
    def after_accumulation(self, slot: Slot) -> None: ...


class Slot:
    """There is one for a parameter, however many optimizers have it. The newest owns it."""

    def __init__(self, parameter: Tensor, owner: Owner, name: str) -> None:
        self.parameter = parameter
        self.owner = owner
        self.name = name
        self.has_news = False
        """The gradient has contributions that have not been sent."""
        self.sent: Tensor | None = None
        self.pending: Pending | None = None
        self.needs_full_precision = False
        self.set_aside = False
        """`sent` was taken out of `.grad`, because more was accumulated while it travelled."""
        self._total: weakref.ref[Tensor] | None = None
        self.version_at_step: int | None = None
        """Of the total, if the optimizer has stepped with it."""

        # Frozen parameters get the hooks too, for when they thaw.
        if parameter.is_floating_point() or parameter.is_complex():
            trainable = parameter.requires_grad
            parameter.requires_grad_(True)
            parameter.register_hook(self._before)  # type: ignore[no-untyped-call]
            parameter.register_post_accumulate_grad_hook(self._after)  # type: ignore[no-untyped-call]
            parameter.requires_grad_(trainable)

    @staticmethod
    def claim(parameter: Tensor, owner: Owner, name: str) -> Slot:
        slot = _slots.get(id(parameter))
        if slot is None:
            slot = _slots[id(parameter)] = Slot(parameter, owner, name)
        slot.owner, slot.name = owner, name
        return slot

    def was_reduced(self) -> bool:
        return self._total is not None

    def holds_total(self) -> bool:
        """Whether `.grad` is the tensor that a reduction gave."""
        gradient = self.parameter.grad
        return gradient is not None and self._total is not None and self._total() is gradient

    def mark_total(self, total: Tensor | None) -> None:
        # Weakly, so that zero_grad() frees it.
        self._total = None if total is None else weakref.ref(total)
        self.version_at_step = None

    def _before(self, _: Tensor) -> None:
        self.owner.before_accumulation(self)

    def _after(self, _: Tensor) -> None:
        self.owner.after_accumulation(self)


# A slot lives as long as its parameter, whose hooks refer to it.
_slots: weakref.WeakValueDictionary[int, Slot] = weakref.WeakValueDictionary()
