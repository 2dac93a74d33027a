"""Sums up a timeline in one pass."""

from __future__ import annotations

import heapq
import itertools
from pathlib import Path

from hpcdl.common.wording import counted
from hpcdl.doctor.report.events import EventStream, TimelineError
from hpcdl.doctor.report.intervals import OVERLAPPED, TRANSFERRING, WAITING, IntervalTotals
from hpcdl.doctor.report.operations import Operation, Timeline, with_estimates
from hpcdl.doctor.report.summary import MessageSize, Rank, Summary, Tensor, TimeSpent

_SECONDS = 1e-6
_SLOWEST_TENSORS = 15
_REMEMBERED_BATCHES = 1024
_WITHOUT_DATA = ("BARRIER", "JOIN")


def summarise(path: Path) -> Summary:
    timeline = Timeline(EventStream(path))
    operations = timeline.operations()
    first = next(operations, None)  # by then the header has told who wrote it
    if first is None:
        raise TimelineError(f"{path} holds no finished operation of hpcdl or Horovod")
    everything = itertools.chain([first], operations)
    tally = _Tally(timeline)
    for operation in with_estimates(everything) if timeline.is_horovods else everything:
        tally.add(operation)
    return tally.summary()


class _Tally:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._totals = IntervalTotals()
        self._operations = self._with_arrivals = 0
        self._ranks: dict[int, Rank] = {}
        self._late_until: dict[int, float] = {}
        self._sizes: dict[tuple[str, int], MessageSize] = {}
        self._tensors: dict[str, Tensor] = {}
        self._recent_batches: dict[int | None, None] = {}
        self._transports: set[str] = set()

    def add(self, operation: Operation) -> None:
        self._operations += 1
        self._transports.add(operation.transport)
        start, end, blocked = operation.start, operation.end, operation.blocked_since
        if start is None or operation.kind in _WITHOUT_DATA:
            start = end
        self._totals.note_moment(operation.first_ready)
        self._totals.note_moment(end)
        if 0 in operation.arrivals or not operation.arrivals:
            self._totals.add(start, end, moving=1)
            if blocked is not None:
                self._totals.add(blocked, end, blocked=1)
        self._totals.flush_if_full()
        if len(operation.arrivals) > 1:
            self._add_arrivals(operation)
        if operation.batch_bytes and start < end:
            self._add_message(operation, (end - start) * _SECONDS)

        tensor = self._tensors.get(operation.name) or Tensor(operation.name)
        self._tensors[operation.name] = tensor
        tensor.calls += 1
        tensor.bytes = max(tensor.bytes, operation.bytes)
        share = operation.bytes / operation.batch_bytes if operation.batch_bytes else 1
        tensor.transfer_seconds += (end - start) * share * _SECONDS
        if blocked is not None:
            tensor.waiting_seconds += max(0, start - blocked) * _SECONDS

    def _add_arrivals(self, operation: Operation) -> None:
        self._with_arrivals += 1
        order = sorted(operation.arrivals.items(), key=lambda arrival: arrival[1])
        for number in operation.arrivals.keys() - self._ranks.keys():
            self._ranks[number] = Rank(number)
        self._ranks[order[-1][0]].times_last += 1
        # A rank that is late for each of a step's gradients costs the step only once.
        if operation.blocked_since is None:
            return
        middle = (len(order) - 1) // 2
        median = order[middle][1]
        for number, time in order[middle + 1 :]:
            rank, since = self._ranks[number], max(median, self._late_until.get(number, median))
            if time > since:
                delay = (time - since) * _SECONDS
                rank.delay_seconds += delay
                self._late_until[number] = time
                if delay > rank.longest_delay_seconds:
                    rank.longest_delay_seconds, rank.longest_delay_at = delay, operation.name

    def _add_message(self, operation: Operation, seconds: float) -> None:
        if operation.batch in self._recent_batches:
            return
        self._recent_batches[operation.batch] = None
        if len(self._recent_batches) > _REMEMBERED_BATCHES:
            del self._recent_batches[next(iter(self._recent_batches))]
        key = (operation.kind.lower(), 1 << operation.batch_bytes.bit_length() - 1)
        size = self._sizes.setdefault(key, MessageSize(*key))
        size.messages += 1
        size.bytes += operation.batch_bytes
        size.seconds += seconds

    def summary(self) -> Summary:
        totals, hosts = self._totals, self._timeline.hosts
        length = totals.close()
        for number, host in enumerate(hosts):
            self._ranks.setdefault(number, Rank(number)).host = host
        step = totals.slice_length
        return Summary(
            writer="Horovod" if self._timeline.is_horovods else "hpcdl",
            operations=self._operations,
            operations_with_arrivals=self._with_arrivals,
            seconds=_spent(length, totals.total(WAITING), totals.total(TRANSFERRING)),
            overlapped_seconds=totals.total(OVERLAPPED) * _SECONDS,
            slices=[
                _spent(min(step, length - index * step), each[WAITING], each[TRANSFERRING])
                for index, each in enumerate(totals.slices)
            ],
            ranks=[self._ranks[number] for number in sorted(self._ranks)],
            message_sizes=[self._sizes[key] for key in sorted(self._sizes)],
            slowest_tensors=heapq.nlargest(
                _SLOWEST_TENSORS, self._tensors.values(), key=lambda tensor: tensor.seconds
            ),
            remarks=self._remarks(),
        )

    def _remarks(self) -> list[str]:
        timeline, remarks = self._timeline, []
        if timeline.events.is_cut_off:
            remarks.append("The file is cut off or still being written; this covers what is there.")
        if damaged := timeline.events.damaged:
            remarks.append(f"The file is damaged in {counted(damaged, 'place')}, now left out.")
        if unfinished := timeline.unfinished:
            count = counted(len(unfinished), "operation")
            remarks.append(f"{count} had not finished, such as {unfinished[0]}.")
        if timeline.is_horovods:
            remarks.append(
                "Horovod does not record when the program waits. It is taken to wait from the "
                "last of a run of overlapping operations until they have all ended."
            )
        elif "NCCL" in self._transports:
            remarks.append(
                "Under NCCL an operation ends once it is on the GPU's stream, so the transfer "
                "times and bandwidths are those of launching it. A GPU profiler has the rest."
            )
        return remarks


def _spent(length: float, waiting: float, transferring: float) -> TimeSpent:
    computing = max(0, length - waiting - transferring)
    return TimeSpent(computing * _SECONDS, waiting * _SECONDS, transferring * _SECONDS)
