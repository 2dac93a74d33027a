"""The life cycle and topology calls, as methods."""

from typing import Any

from hpcdl.runtime.api import exports
from hpcdl.runtime.api.exports import ProcessSet, global_process_set

__all__ = ["HorovodBasics", "ProcessSet", "global_process_set"]


class HorovodBasics:
    def __init__(self, *library_path: str) -> None:
        """Horovod has a library for each framework. Here all share one runtime."""

    def __getattr__(self, name: str) -> Any:
        return getattr(exports, name)
