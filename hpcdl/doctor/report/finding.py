"""The main finding of a report, in a sentence."""

from __future__ import annotations

import statistics
from dataclasses import dataclass

from hpcdl.common.units import format_rate, format_seconds, format_size
from hpcdl.common.wording import first_few
from hpcdl.doctor.report.summary import Rank, Summary

# Shares of the whole time.
_COSTLY_DELAY = 0.1
_COSTLY_SHARE = 0.25
# Ranks are late together if their delays are this near to the worst.
_AS_LATE = 0.7
_SMALL_MESSAGE_BYTES = 64 << 10
CACHE_ADVICE = (
    "Horovod records the ranks' arrivals only at a tensor's first use. Run with "
    "HOROVOD_CACHE_CAPACITY=0 to see which rank is late."
)


@dataclass(frozen=True)
class MainFinding:
    id: str
    sentence: str
    advice: str = ""
    ranks: tuple[int, ...] = ()


def main_finding(summary: Summary) -> MainFinding:
    spent, total = summary.seconds, summary.seconds.total or 1
    late = _late_ranks(summary)
    if late and 2 * late[0].delay_seconds > spent.transferring:
        return _straggler(summary, late)
    if spent.waiting + spent.transferring >= _COSTLY_SHARE * total:
        if spent.transferring >= spent.waiting:
            return _transfers(summary, spent.transferring / total)
        return _waiting(summary, spent.waiting / total)
    ranks = ", and no rank holds the others up" if summary.has_arrivals else ""
    return MainFinding(
        "healthy",
        f"Rank 0 computes for {spent.computing / total:.0%} of the time{ranks}.",
        "Communication is not what limits this job. Computing includes loading data."
        if summary.has_arrivals or len(summary.ranks) < 2
        else CACHE_ADVICE,
    )


def _late_ranks(summary: Summary) -> list[Rank]:
    """Those that stand out, the worst first."""
    if not summary.has_arrivals:
        return []
    ranks = sorted(summary.ranks, key=lambda rank: -rank.delay_seconds)
    worst = ranks[0].delay_seconds
    late = [rank for rank in ranks if rank.delay_seconds >= _AS_LATE * worst]
    others = [rank.delay_seconds for rank in ranks[len(late) :]]
    if len(late) > len(others) or worst < _COSTLY_DELAY * summary.seconds.total:
        return []
    return late if worst > 3 * statistics.median(others) else []


def _straggler(summary: Summary, late: list[Rank]) -> MainFinding:
    worst, numbers = late[0], tuple(sorted(rank.rank for rank in late))
    hosts = {rank.host for rank in late}
    who = f"Ranks {first_few(numbers)}" if len(late) > 1 else f"Rank {worst.rank}"
    who += f" on {worst.host}" if worst.host and len(hosts) == 1 else ""
    total, longest = summary.seconds.total, worst.longest_delay_seconds
    if 2 * longest > worst.delay_seconds:
        return MainFinding(
            "late-once",
            f"{who} once kept the others waiting for {format_seconds(longest)}, "
            f"{longest / total:.0%} of the time, at {worst.longest_delay_at}.",
            "Look at what comes before that operation there: loading, a checkpoint, an evaluation. "
            "If it is the job's start, a longer timeline will show the rest.",
            numbers,
        )
    verb = "is slow: it keeps" if len(late) == 1 else "are slow: they keep"
    return MainFinding(
        "slow-rank",
        f"{who} {verb} the others waiting for {worst.delay_seconds / total:.0%} of the time.",
        "Compare its data, logging and CPU mask with the others'. "
        "`hpcdl doctor` in the same allocation tells whether the node itself is slow.",
        numbers,
    )


def _transfers(summary: Summary, share: float) -> MainFinding:
    sizes = summary.message_sizes
    seconds = sum(size.seconds for size in sizes)
    small = sum(size.seconds for size in sizes if size.least_bytes < _SMALL_MESSAGE_BYTES)
    if 2 * small > seconds:
        return MainFinding(
            "small-messages",
            f"Transfers take {share:.0%} of the time, mostly for messages under "
            f"{format_size(_SMALL_MESSAGE_BYTES)}.",
            "Send small tensors together, with grouped_allreduce or asynchronous calls.",
        )
    advice = (
        "Compute more for each exchange, with larger batches or backward_passes_per_step, or send "
        "less, with Compression.fp16. If the network should be faster, run `hpcdl doctor`."
    )
    rate = f", at {format_rate(sum(size.bytes for size in sizes) / seconds)}" if seconds else ""
    return MainFinding("transfer-bound", f"Transfers take {share:.0%} of the time{rate}.", advice)


def _waiting(summary: Summary, share: float) -> MainFinding:
    waits = f"Rank 0 waits for {share:.0%} of the time"
    if not summary.has_arrivals:
        advice = CACHE_ADVICE if summary.writer == "Horovod" else ""
        return MainFinding("waiting", f"{waits}, and the timeline does not say for whom.", advice)
    if 2 * sum(rank.delay_seconds for rank in summary.ranks) > summary.seconds.waiting:
        return MainFinding(
            "uneven",
            f"{waits}, for different ranks in turn.",
            "The ranks' steps vary in length. Even out the batches, and let the data loaders "
            "work further ahead.",
        )
    return MainFinding(
        "waiting",
        f"{waits}, though no rank comes much later than most.",
        "Rank 0 may have less work than the others. If not, group small blocking calls, and check "
        "that ranks do not share cores.",
    )
