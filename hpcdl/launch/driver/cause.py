"""Decides which rank made a job fail, and with what exit code."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from hpcdl.launch.agent.rank import Exit
from hpcdl.launch.output.error_log import ErrorLog


@dataclass(frozen=True)
class Outcome:
    """How things stood just before the launcher ended what was left of the job."""

    ended_at: float
    exits: Mapping[int, Exit]
    blames: Mapping[int, int]  # From a victim to the rank that it blames.
    logs: Mapping[int, ErrorLog]  # Has every rank.

    def failures(self) -> list[Exit]:
        """Earliest first. A traceback dates a failure better than a slow teardown does."""
        return sorted((end for end in self.exits.values() if end.code), key=self._failed_at)

    def end_of(self, rank: int) -> float:
        return self.exits[rank].at if rank in self.exits else self.ended_at

    def exception_of(self, rank: int) -> str | None:
        traceback = self.logs[rank].traceback_before(self.end_of(rank))
        return traceback.exception if traceback else None

    def _failed_at(self, end: Exit) -> float:
        traceback = self.logs[end.rank].traceback_before(end.at)
        return min(traceback.began_at, end.at) if traceback else end.at


@dataclass(frozen=True)
class Cause:
    culprit: int
    exit_code: int


def follow_blame(rank: int, blames: Mapping[int, int]) -> int:
    """The rank at the end of the chain; in a circle, the first to be reached twice."""
    seen = set()
    while rank in blames and rank not in seen:
        seen.add(rank)
        rank = blames[rank]
    return rank


def first_cause(outcome: Outcome) -> Cause | None:
    failures = outcome.failures()
    if not failures:
        return None
    culprit = follow_blame(failures[0].rank, outcome.blames)
    # A culprit that left early or hangs has no failing code to give.
    decisive = next((end for end in failures if end.rank == culprit), failures[0])
    return Cause(culprit, decisive.code)
