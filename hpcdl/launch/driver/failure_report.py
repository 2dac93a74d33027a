"""What the launcher prints when a job has failed."""

from __future__ import annotations

import itertools
import signal
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from hpcdl.launch.driver.cause import Cause, Outcome, follow_blame
from hpcdl.launch.output.error_log import without_tracebacks
from hpcdl.launch.output.streams import ErrorStream
from hpcdl.launch.output.style import OutputStyle

_FATES_SHOWN = 8


def show_held_errors(
    streams: Mapping[int, ErrorStream], outcome: Outcome, cause: Cause | None
) -> None:
    """Prints the stderr that was held back, less the tracebacks that only echo the culprit's."""
    folded = _echoes(outcome, cause) if cause else []
    culprit_first = sorted(streams, key=lambda rank: not (cause and rank == cause.culprit))
    for rank in culprit_first:
        held = bytes(streams[rank].held)
        streams[rank].show(without_tracebacks(held) if rank in folded else held)


def summarize(outcome: Outcome, cause: Cause, style: OutputStyle) -> Iterator[str]:
    culprit = cause.culprit
    yield f"{style.program}: rank {culprit} {_what_culprit_did(outcome, cause)}"
    for line in outcome.logs[culprit].last_lines_before(outcome.end_of(culprit)):
        yield style.prefix(culprit, "stderr") + line

    victims = _victims(outcome, cause)
    followers: dict[str, list[int]] = defaultdict(list)
    for end in outcome.failures():
        if end.rank != culprit:
            how = f"then failed because of rank {culprit}" if end.rank in victims else "also failed"
            followers[f"{how}: {outcome.exception_of(end.rank) or end}"].append(end.rank)
    fates = list(followers.items())
    for fate, ranks in fates[:_FATES_SHOWN]:
        yield f"{style.program}: {name_ranks(ranks)} {fate}"
    if rest := [rank for _, ranks in fates[_FATES_SHOWN:] for rank in ranks]:
        yield f"{style.program}: {name_ranks(rest)} failed too"
    if stopped := outcome.logs.keys() - outcome.exits.keys():
        yield f"{style.program}: stopped {name_ranks(stopped)}"


def name_ranks(ranks: Iterable[int]) -> str:
    """For example `rank 3` or `ranks 0, 2-5`."""
    ordered = sorted(ranks)
    spans = []
    for _, run in itertools.groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(spans)}"


def _victims(outcome: Outcome, cause: Cause) -> list[int]:
    return [
        end.rank
        for end in outcome.failures()
        if end.rank != cause.culprit and follow_blame(end.rank, outcome.blames) == cause.culprit
    ]


def _echoes(outcome: Outcome, cause: Cause) -> list[int]:
    victims = _victims(outcome, cause)
    if outcome.exception_of(cause.culprit):
        return victims
    # One shows where they waited. More would bury the stall report.
    return [rank for rank in victims if "StalledError: " in (outcome.exception_of(rank) or "")][1:]


def _what_culprit_did(outcome: Outcome, cause: Cause) -> str:
    end = outcome.exits.get(cause.culprit)
    if end is None:
        return "stopped taking part, but did not exit"
    if end.code == 0:
        return "left early: it exited with code 0 while other ranks still needed it"
    hint = " (often a sign that memory ran out)" if end.signal == signal.SIGKILL else ""
    return f"failed first: it {end}{hint}"
