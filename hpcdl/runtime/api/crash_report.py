"""What a rank that dies of an exception adds to its traceback, which has no rank's number."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from pathlib import Path

from hpcdl import _core
from hpcdl.runtime import session

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_OWN_FOLDERS = (Path(__file__).parents[2], Path(os.__file__).parent)


def say(speaker: str, event: str, error: BaseException) -> None:
    """A rank that only follows another's failure does not speak as a cause."""
    with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr may be gone
        if not session.state.stop_is_known:
            sys.stderr.write(f"hpcdl: {speaker} {event}{_place_of(error)}\n")
        sys.stderr.flush()
    _core.say_recent_operations()


def _place_of(error: BaseException) -> str:
    """The innermost line that is the program's own."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = Path(frame.f_code.co_filename)
        if _LIBRARY_FOLDERS.isdisjoint(file.parts) and not any(
            map(file.is_relative_to, _OWN_FOLDERS)
        ):
            return f" (at {file}:{line})"
    return ""
