"""Keeps torch.compile from tracing code that hands addresses to the core."""

from __future__ import annotations

from types import FunctionType
from typing import Any, Callable, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)


def never_compiled(function: F) -> F:
    # Unlike torch.compiler.disable, this leaves the slow import of Dynamo until the first call.
    return cast(F, torch._disable_dynamo(function))  # type: ignore[attr-defined]


def methods_never_compiled(cls: C) -> C:
    """For a class that torch's C++ calls into, where Dynamo may pick up any method's frame.

    Private helpers are left as they are: they run inside the other methods.
    """
    for name, member in list(vars(cls).items()):
        is_helper = name.startswith("__") or (name[0] == "_" and not hasattr(cls.__base__, name))
        if isinstance(member, FunctionType) and not is_helper:
            setattr(cls, name, _skipped(member))
    return cls


def _skipped(function: Any) -> Any:
    """Marks the code where torch can. A wrapper costs over a microsecond in each call."""
    frames = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):
        return torch.compiler.disable(function)  # type: ignore[no-untyped-call]
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # nor is it traced as a part of its caller
    return function
