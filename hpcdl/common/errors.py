"""What hpcdl raises, beside ValueError for a call that is wrong on its own."""

from __future__ import annotations


class InitError(ValueError):
    """`init()` could not bring the ranks together."""


class ShardedStateError(ValueError):
    """A sharded optimizer's whole state was needed, and only a part was at hand."""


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


stopped_prefix = ""
"""Set by the `horovod` package, whose users look for certain words."""
