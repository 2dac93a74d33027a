"""Keeps torch.compile from tracing code that hands addresses to the core."""

from __future__ import annotations

from typing import Any, Callable, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])


def never_compiled(function: F) -> F:
    # Unlike torch.compiler.disable, this leaves the slow import of Dynamo until the first call.
    return cast(F, torch._disable_dynamo(function))  # type: ignore[attr-defined]
