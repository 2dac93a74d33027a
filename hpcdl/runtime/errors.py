"""What hpcdl raises, beside ValueError for a call that is wrong on its own."""

from __future__ import annotations

import contextlib
import threading
from typing import Callable


class InitError(ValueError):
    """`init()` could not bring the ranks together."""


class CollectiveError(RuntimeError):
    """An operation failed."""


class MismatchError(CollectiveError):
    """The ranks disagreed about an operation. All of them raise, and can go on."""


class StoppedError(CollectiveError):
    """A rank died, left or aborted. Nothing more runs until `shutdown()` and a new `init()`."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        """The rank that stopped first."""


report_culprit: Callable[[int], None] | None = None
stop_is_known = False
"""Whether the program's main thread has been told that this job has stopped."""
stopped_prefix = ""
"""Set by the `horovod` package, whose users look for certain words."""


def stopped_error(message: str, culprit: int) -> StoppedError:
    """The core makes its StoppedErrors here, so that a launcher hears who is to blame."""
    global stop_is_known
    stop_is_known |= threading.current_thread() is threading.main_thread()
    if report_culprit is not None:
        with contextlib.suppress(OSError):  # the launcher may be what has gone
            report_culprit(culprit)
    return StoppedError(stopped_prefix + message, culprit)
