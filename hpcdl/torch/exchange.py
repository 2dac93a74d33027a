"""When an optimizer's ranks talk to each other: at the end of a backward pass, and in a step.

Ranks need not run equally many backward passes. So they talk in exchanges, each of which starts
by pooling a few flags. A rank that wants to step takes part in exchanges until all want to.
"""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator, Iterator

import torch

from hpcdl.runtime import state
from hpcdl.runtime.errors import StoppedError
from hpcdl.runtime.handles import Pending
from hpcdl.runtime.operations import BATCHED, Max
from hpcdl.runtime.process_sets import ProcessSet, global_process_set
from hpcdl.torch.backward import BackwardEnd
from hpcdl.torch.tensors import operations

Exchange = Generator[Pending, None, bool]
"""Yields each operation that it needs finished, and returns whether another must follow."""

_created: Counter[tuple[int, ...]] = Counter()


class Exchanger(ABC):
    def __init__(self, process_set: ProcessSet, passes_per_step: int, wait: bool) -> None:
        self.process_set = process_set
        self.passes_per_step = passes_per_step
        self.passes = 0
        self._waits_in_backward = wait
        members = () if process_set is global_process_set else tuple(process_set.ranks)
        self.name = f"optimizer{_created[members]}"
        _created[members] += 1
        self._open: Iterator[Pending] | None = None
        self._awaited: Pending | None = None

    @abstractmethod
    def exchange(self, stepping: bool) -> Exchange: ...

    def has_peers(self) -> bool:
        """False on a non-member, in a world of one, and after shutdown."""
        return self.process_set._lane is not None and len(self.process_set.ranks) > 1

    def is_mid_exchange(self) -> bool:
        return self._open is not None

    def note_gradient(self) -> bool:
        """Returns whether this backward pass is the one that ends an accumulation."""
        _in_this_pass[self] = None
        _backward_end.watch()
        return self.passes + 1 >= self.passes_per_step

    def synchronize(self) -> None:
        self.passes = 0
        _in_this_pass.pop(self, None)
        self._run(may_give_way=False)
        if self.has_peers():
            self._begin(stepping=True)
            self._run(may_give_way=False)

    def pool(self, flags: bytearray, stepping: bool) -> Generator[Pending, None, bool]:
        """Replaces each flag by the largest of all ranks. Returns whether to wait for a rank."""
        flags.append(not stepping)
        tensor = torch.frombuffer(flags, dtype=torch.uint8)
        yield operations.allreduce(
            [tensor], f"{self.name} flags", Max, 1, 1, self.process_set, BATCHED, True, True
        )
        return stepping and bool(flags[-1])

    def forget_exchange(self) -> None:
        self._open = self._awaited = None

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
        lane = self.process_set._lane
        if lane is None:
            return False
        if not state.current_job().engine.wait_or_give_way(lane, pending.handle):
            warnings.warn(
                "backward() returns before its gradients are reduced, because another rank is in "
                "a collective that this one has yet to call. They are final after "
                "optimizer.synchronize() or step().",
                RuntimeWarning,
                stacklevel=1,
            )
            return False
        try:
            pending.handle.wait()
        except StoppedError:
            # Left for step(): one rank may run a backward pass of its own after the others' end.
            return False
        except Exception:
            pass  # raised again by _advance(), which cleans up
        return True


def _end_backward_pass() -> None:
    # All ranks take the optimizers in one order, and submit for all before they wait for any.
    touched = sorted(_in_this_pass, key=lambda each: (each.process_set.ranks, each.name))
    _in_this_pass.clear()
    due = []
    for exchanger in touched:
        exchanger.passes += 1
        if exchanger._waits_in_backward and exchanger.passes >= exchanger.passes_per_step:
            exchanger._run(may_give_way=True)
            if not exchanger.is_mid_exchange():
                exchanger._begin(stepping=False)
                due.append(exchanger)
    for exchanger in due:
        exchanger._run(may_give_way=True)


_in_this_pass: dict[Exchanger, None] = {}
_backward_end = BackwardEnd(_end_backward_pass)
