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


class DriftError(MismatchError):
    """`check_consistency()` found parameters that differ between ranks."""

    def __init__(self, message: str, ranks: dict[str, list[int]] | None = None) -> None:
        super().__init__(message)
        self.ranks = ranks or {}
        """For each such parameter, the ranks on which it differs from the commonest value."""


class StoppedError(CollectiveError):
    """A rank died, left or aborted. Nothing more runs until `shutdown()` and a new `init()`."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        """The rank that stopped first."""


class StalledError(StoppedError):
    """An operation waited past the shutdown limit. `rank` is the one that held it up."""


report_culprit: Callable[[int], None] | None = None
report_stall: Callable[[], None] | None = None
job_stalled = False
"""Whether a stall has ended this job, however a framework has wrapped the error."""
stop_is_known = False
"""Whether the program's main thread has been told that this job has stopped."""
stopped_prefix = ""
"""Set by the `horovod` package, whose users look for certain words."""


def stopped_error(message: str, culprit: int, stalled: bool = False) -> StoppedError:
    """The core makes its StoppedErrors here, so that a launcher hears who is to blame."""
    global stop_is_known, job_stalled
    stop_is_known |= threading.current_thread() is threading.main_thread()
    job_stalled |= stalled
    with contextlib.suppress(OSError):  # the launcher may be what has gone
        if stalled and report_stall is not None:
            report_stall()
        if report_culprit is not None:
            report_culprit(culprit)
    return (StalledError if stalled else StoppedError)(stopped_prefix + message, culprit)
