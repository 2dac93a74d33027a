"""hpcdl writes no timeline yet. A script that asks for one is told so, and keeps running."""

from __future__ import annotations

import functools
import os
import warnings

from hpcdl.runtime import state

VARIABLE = "HOROVOD_TIMELINE"


def start_timeline(file_path: str, mark_cycles: bool = False) -> None:
    state.current_place()
    if not os.environ.get(VARIABLE):
        raise ValueError(f"start_timeline() needs {VARIABLE} to be set, usually to DYNAMIC")
    _warn_once()


def stop_timeline() -> None:
    state.current_place()


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        f"{VARIABLE} is set, but hpcdl does not write timelines yet; the job runs without one",
        RuntimeWarning,
        stacklevel=3,
    )


if os.environ.get(VARIABLE):
    _warn_once()
