"""What a rank that dies of an exception adds to its traceback, which has no rank's number."""

from __future__ import annotations

import contextlib
import sys

from hpcdl import _core
from hpcdl.common.tracebacks import program_line_of
from hpcdl.runtime import session


def say(speaker: str, event: str, error: BaseException) -> None:
    """A rank that only follows another's failure does not speak as a cause."""
    with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr may be gone
        if not session.state.stop_is_known:
            sys.stderr.write(f"hpcdl: {speaker} {event}{program_line_of(error)}\n")
        sys.stderr.flush()
    _core.say_recent_operations()
