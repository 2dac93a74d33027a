"""Tells when the outermost `backward()` is about to return."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch.autograd import Variable
from torch.utils.hooks import RemovableHandle


class BackwardEnd:
    """Calls `action` once at the end of each outermost backward pass in which `watch` was called.

    Reentrant checkpointing runs whole backward passes inside one node of the outer pass.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._watched_passes: set[int] = set()
        self._hooks: list[RemovableHandle] = []

    def watch(self, *_: Any) -> None:
        current = torch._C._current_graph_task_id()
        if current not in self._watched_passes:
            self._watched_passes.add(current)
            Variable._execution_engine.queue_callback(self._on_end)

    def _on_end(self) -> None:
        enclosing = torch._C._current_autograd_node()
        if enclosing is not None:
            # A callback can be queued only from inside a pass, so wait for the outer one to go on.
            successors = [node for node, _ in enclosing.next_functions if node is not None]
            self._hooks += [node.register_prehook(self.watch) for node in successors]
            return
        self.forget()
        self._action()

    def forget(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks.clear()
        self._watched_passes.clear()
