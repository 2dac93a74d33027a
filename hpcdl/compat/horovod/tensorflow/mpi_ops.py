from __future__ import annotations

from typing import Any

from hpcdl import tensorflow as _front_end
from hpcdl.tensorflow import *  # noqa: F403


def _allreduce(
    tensor: Any, name: str | None = None, op: int = _front_end.Sum, **options: Any
) -> Any:
    return _front_end.allreduce(tensor, name=name, op=op, **options)
