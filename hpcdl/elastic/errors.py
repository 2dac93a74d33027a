"""What elastic training raises."""

from __future__ import annotations


class HostsUpdatedInterrupt(RuntimeError):
    """Ranks are to be added or removed. All ranks raise it in one call, for `run` to catch."""

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class InterruptAfterCommit(HostsUpdatedInterrupt):
    """hpcdl's own. A rank that is new is synced whatever `skip_sync` says."""


class StateLostError(RuntimeError):
    """All ranks that held the committed state are gone, and it is not on disk."""
