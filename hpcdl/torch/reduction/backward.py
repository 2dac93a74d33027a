"""What autograd is doing, and when the outermost `backward()` is about to return."""

from __future__ import annotations

import sys
from typing import Any, Callable

import torch
from torch.autograd import Variable
from torch.utils.hooks import RemovableHandle

current_pass = torch._C._current_graph_task_id


def is_accumulating() -> bool:
    """In a parameter's hook, which `autograd.grad()` calls as well."""
    try:
        return bool(torch._C._will_engine_execute_node(torch._C._current_autograd_node()))
    except RuntimeError:  # its answer under autograd.grad()
        return False


def refuse_compiled_autograd() -> None:
    """It calls the hooks before it accumulates, and has no end of the pass to wait at."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    if getattr(module, "in_compiled_autograd_region", False):
        raise RuntimeError(
            "DistributedOptimizer cannot follow a backward pass under compiled autograd. Turn "
            "torch._dynamo.config.compiled_autograd off; torch.compile works without it"
        )


def after_accumulation(action: Callable[[], None]) -> None:
    """In a parameter's hook. The program's own hooks on that parameter run before `action`."""
    this_pass = current_pass()

    def run(*_: object) -> None:
        handle.remove()
        if current_pass() == this_pass:  # not if one of those hooks has raised
            action()

    handle = torch._C._current_autograd_node().register_hook(run)


class BackwardEnd:
    """Calls `action` once at the end of each outermost backward pass in which `watch` was called.

    Reentrant checkpointing runs whole backward passes inside one node of the outer pass.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._watched_passes: set[int] = set()
        self._hooks: list[RemovableHandle] = []

    def watch(self, *_: Any) -> None:
        current = current_pass()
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
