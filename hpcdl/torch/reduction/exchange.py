"""When an optimizer's ranks talk to each other: at the end of a backward pass, and in a step.

Ranks need not run equally many backward passes. So they talk in exchanges, each of which starts
by pooling a few flags. A rank that wants to step takes part in exchanges until all want to.
"""

from __future__ import annotations

import contextlib
import warnings
from abc import ABC, abstractmethod
from array import array
from collections.abc import Generator, Iterator, MutableSequence
from typing import Callable

import torch
from torch import Tensor

from hpcdl.common.errors import MismatchError, StoppedError
from hpcdl.runtime import session
from hpcdl.runtime.ops.handles import Pending
from hpcdl.runtime.ops.operations import BATCHED, Max, Sum
from hpcdl.runtime.process_sets import ProcessSet
from hpcdl.torch.reduction.backward import BackwardEnd
from hpcdl.torch.reduction.identity import (
    ADVICE,
    INTRODUCTION_LENGTH,
    Identity,
    is_mistaken,
    sample_of,
)
from hpcdl.torch.reduction.parameters import Slot, all_slots
from hpcdl.torch.tensors import operations

Exchange = Generator[Pending, None, bool]
"""Yields each operation that it needs finished, and returns whether another must follow."""


class Exchanger(ABC):
    """Lives as long as its parameters. To end with the optimizer would be to end whenever each
    rank's garbage collector happens to run.
    """

    op: int
    _identity: Identity

    def __init__(self, process_set: ProcessSet, passes_per_step: int, wait: bool) -> None:
        self.process_set = process_set
        self.passes_per_step = passes_per_step
        self.passes = 0
        self.is_accumulating = False
        """A backward pass has run since the latest step or `zero_grad()`, with peers or without."""
        self.slots: list[Slot] = []
        self.labels: dict[Slot, str] = {}
        self.present = 0
        """How many ranks had not joined at the latest exchange."""
        self.look_for_parameters: Callable[[], None] = lambda: None
        self._waits_in_backward = wait
        self._open: Iterator[Pending] | None = None
        self._awaited: Pending | None = None

    @property
    def name(self) -> str:
        return self._identity.name

    @abstractmethod
    def before_accumulation(self, slot: Slot, parameter: Tensor) -> None: ...

    @abstractmethod
    def after_accumulation(self, slot: Slot) -> None: ...

    @abstractmethod
    def release_latest(self) -> None: ...

    @abstractmethod
    def exchange(self, stepping: bool) -> Exchange: ...

    def has_peers(self) -> bool:
        """False on a non-member, in a world of one, and after shutdown."""
        return self.process_set._queue is not None and len(self.process_set.ranks) > 1

    def is_mid_exchange(self) -> bool:
        return self._open is not None

    def may_send_early(self) -> bool:
        """Whether this backward pass ends an accumulation, and no exchange is in the way."""
        return self.passes + 1 >= self.passes_per_step and self._open is None

    def take_over(self, labels: dict[Slot, str]) -> None:
        """Begins as the owner of these slots."""
        older = next(iter(labels)).owner if labels else None
        if (
            isinstance(older, Exchanger)
            and older.slots == list(labels)
            and older.process_set is self.process_set
        ):
            # The other ranks need not know that one optimizer has taken another's place.
            self._identity, labels = older._identity, older.labels
        else:
            self._identity = Identity(self.process_set, next(iter(labels.values()), ""))
        self.adopt(labels)

    def adopt(self, labels: dict[Slot, str]) -> None:
        """Lets go of the slots that are no longer listed, and owns the new and the ownerless."""
        for slot in self.slots:
            if slot not in labels and slot.owner is self:
                slot.owner = None
        for slot in labels:
            if slot not in self.labels or slot.owner is None:
                slot.owner = self
        self.slots, self.labels = list(labels), labels
        self._name_slots()

    def note_use(self) -> None:
        if not self._identity.is_named():
            rivals = (e for e in all_exchangers() if e._identity.is_rival_of(self._identity))
            weights = self._sample_of_weights()
            self._identity.take_name(weights, weights in map(Exchanger._sample_of_weights, rivals))
            self._name_slots()

    def _sample_of_weights(self) -> int:
        return sample_of(slot.parameter() for slot in self.slots)

    def note_gradient(self) -> None:
        if self not in _in_this_pass:
            self.note_use()
            _in_this_pass[self] = None
        _backward_end.watch()

    def synchronize(self) -> None:
        self.release_latest()
        self.passes = 0
        _in_this_pass.pop(self, None)
        self._run(may_give_way=False)
        if self.has_peers():
            self.note_use()
            self._begin(stepping=True)
            self._run(may_give_way=False)

    def finish_interrupted_pass(self) -> None:
        """For a backward pass that raised or gave way: the other ranks have a part of it."""
        was_interrupted = self in _in_this_pass
        _in_this_pass.pop(self, None)
        with self.deferring_stop():
            if was_interrupted and self._open is None and self.has_peers():
                self.release_latest()
                self._begin(stepping=False)
            self._run(may_give_way=True)

    @contextlib.contextmanager
    def deferring_stop(self) -> Iterator[None]:
        """Leaves the error to `step()`: a rank may run passes of its own after the others' end."""
        try:
            yield
        except StoppedError:
            self.forget_exchange()

    def notice_stop(self) -> None:
        """For a rank that does not wait, and so would go on counting on the others."""
        with self.deferring_stop():
            self.raise_if_stopped()

    def raise_if_stopped(self) -> None:
        """Before a step that would not otherwise find out that its gradients are unreduced."""
        if self.has_peers():
            session.current().engine.raise_if_stopped("step()")

    def pool_tensor(self, tensor: Tensor, what: str, op: int = Max) -> Pending:
        pending: Pending = operations.allreduce_in_place(
            tensor, f"{self.name} {what}", op, 1.0, 1.0, self.process_set, BATCHED
        )
        return pending

    def pool(
        self, flags: bytearray, numbers: MutableSequence[int], stepping: bool
    ) -> Generator[Pending, None, bool]:
        """Replaces each flag and number by the largest of all ranks.

        Returns whether to wait for a rank.
        """
        introduction, self._identity.introduction = self._identity.introduction, []
        count = array("i", [1])
        identities = array("q", [*(introduction or [0] * INTRODUCTION_LENGTH), *numbers])
        flags.append(not stepping)
        pooling = [
            self.pool_tensor(torch.frombuffer(identities, dtype=torch.int64), "identity"),
            self.pool_tensor(torch.frombuffer(count, dtype=torch.int32), "ranks", Sum),
            self.pool_tensor(torch.frombuffer(flags, dtype=torch.uint8), "flags"),
        ]
        yield from pooling[:2]
        if is_mistaken(identities.tolist()):
            raise MismatchError(f"{self.name} is another optimizer on other ranks. {ADVICE}")
        yield pooling[2]
        self.present, numbers[:] = count[0], identities[INTRODUCTION_LENGTH:]
        return stepping and bool(flags[-1])

    def _name_slots(self) -> None:
        for slot, label in self.labels.items():
            if slot.owner is self:
                slot.name = f"{self.name}.{label}"

    def forget_exchange(self) -> None:
        self._open = self._awaited = None

    def forget_step(self) -> None:
        """After the engine has stopped. The slots forget their part themselves."""
        self._open = self._awaited = None
        self.passes, self.is_accumulating = 0, False

    def _begin(self, stepping: bool) -> None:
        def exchanges() -> Iterator[Pending]:
            while (yield from self.exchange(stepping)):
                pass

        self._open = exchanges()
        self._advance()

    def _advance(self) -> None:
        assert self._open is not None
        try:
            if self._awaited is not None:
                self._awaited.wait()
            self._awaited = next(self._open, None)
        except BaseException:
            self.forget_exchange()
            raise
        if self._awaited is None:
            self._open = None

    def _run(self, may_give_way: bool) -> None:
        while self._awaited is not None:
            if may_give_way and not self._wait_or_give_way(self._awaited):
                return
            self._advance()

    def _wait_or_give_way(self, pending: Pending) -> bool:
        queue = self.process_set._queue
        if queue is None:
            return False
        if not session.current().engine.wait_or_give_way(queue, pending.handle):
            warnings.warn(
                "backward() returns before its gradients are reduced, because another rank is in "
                "a collective that this one has yet to call. They are final after "
                "optimizer.synchronize() or step().",
                RuntimeWarning,
                stacklevel=1,
            )
            return False
        return True


def _end_backward_pass() -> None:
    # All ranks take the optimizers in one order, and submit for all before they wait for any.
    touched = sorted(_in_this_pass, key=lambda each: (each.process_set.ranks, each.name))
    _in_this_pass.clear()
    due = []
    for exchanger in touched:
        exchanger.release_latest()
        exchanger.look_for_parameters()
        exchanger.passes += 1
        if exchanger._waits_in_backward and exchanger.passes >= exchanger.passes_per_step:
            with exchanger.deferring_stop():
                exchanger._run(may_give_way=True)
                if not exchanger.is_mid_exchange():
                    exchanger._begin(stepping=False)
                    due.append(exchanger)
        else:
            exchanger.notice_stop()
    for exchanger in due:
        with exchanger.deferring_stop():
            exchanger._run(may_give_way=True)


def all_exchangers() -> set[Exchanger]:
    return {slot.owner for slot in all_slots() if isinstance(slot.owner, Exchanger)}


def _forget_exchanges() -> None:
    for exchanger in all_exchangers():
        exchanger.forget_exchange()


def forget_backward_pass() -> None:
    _in_this_pass.clear()
    _backward_end.forget()


# These follow autograd's pass, which knows nothing of sessions.
_in_this_pass: dict[Exchanger, None] = {}
_backward_end = BackwardEnd(_end_backward_pass)
session.before_init.append(_forget_exchanges)
