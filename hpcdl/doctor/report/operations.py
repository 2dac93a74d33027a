"""Puts a timeline's events together into operations. Times are in microseconds."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from hpcdl.doctor.report.events import EventStream, TimelineError

TIMELINE_VERSION = 1
_NEGOTIATE = "NEGOTIATE_"
_TRANSPORTS = ("SHM_", "MPI_", "GLOO_", "NCCL_", "CCL_")
_LONGEST_NAME = 200
_LATEST = 1e15  # 30 years


@dataclass
class Operation:
    name: str
    kind: str
    first_ready: float
    arrivals: dict[int, float] = field(default_factory=dict)
    start: float | None = None
    """When its data began to move."""
    end: float = 0
    transport: str = ""
    bytes: int = 0
    batch: int | None = None
    batch_bytes: int = 0
    """Of all the operations that were fused with it."""
    blocked_since: float | None = None
    """From when the program could not go on without it, if that happened."""
    open_phases: int = 0


class Timeline:
    """Its attributes are complete once `operations()` has been read to the end."""

    def __init__(self, events: EventStream) -> None:
        self.events = events
        self.is_horovods = True
        self.hosts: list[str] = []
        self._names: dict[int, str] = {}
        self._pending: dict[int, Operation] = {}

    @property
    def unfinished(self) -> list[str]:
        # Horovod negotiates a barrier or a join, and writes nothing after that.
        return [each.name for each in self._pending.values() if each.open_phases]

    def operations(self) -> Iterator[Operation]:
        """Roughly in the order in which they ended."""
        for event in self.events:
            try:
                finished = self._take(event)
            except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError):
                self.events.note_damage()
                continue
            if finished:
                yield finished

    def _take(self, event: dict[str, Any]) -> Operation | None:
        phase, row = event["ph"], event.get("pid", 0)
        operation = self._pending.get(row)
        if phase == "X" and operation and operation.start is None:
            operation.arrivals[int(event["name"])] = _time(event["ts"])
        elif phase == "B":
            self._begin(operation, row, event["name"], _time(event["ts"]))
        elif phase == "E" and operation and operation.open_phases:
            operation.end = max(operation.end, _time(event["ts"]))
            operation.open_phases -= 1
            is_over = operation.start is not None or (
                self.is_horovods and operation.kind == "BARRIER"
            )
            if is_over and not operation.open_phases:
                return _described(self._pending.pop(row), event.get("args") or {})
        elif phase == "M" and event["name"] == "process_name":
            self._name_row(row, event["args"])
        return None

    def _begin(self, operation: Operation | None, row: int, phase: str, time: float) -> None:
        if phase.startswith(_NEGOTIATE):
            name = self._names.get(row, f"row {row}")
            operation = Operation(name, _printable(phase[len(_NEGOTIATE) :]), time, end=time)
            self._pending[row] = operation
        elif operation is None:  # the timeline was started in the middle of it
            return
        elif operation.start is None:
            operation.start = operation.end = max(time, operation.end)
            operation.kind = _printable(phase)
        elif phase.startswith(_TRANSPORTS):
            operation.transport = phase.partition("_")[0]
        operation.open_phases += 1

    def _name_row(self, row: int, args: dict[str, Any]) -> None:
        if "name" in args:
            self._names[row] = _printable(re.sub(r"\.noname\.\d+$", ".noname", args["name"]))
        if "hpcdl_timeline_version" in args:
            if args["hpcdl_timeline_version"] > TIMELINE_VERSION:
                raise TimelineError(f"{self.events.path} is from a newer hpcdl; use that one")
            self.is_horovods = False
            self.hosts = [_printable(host) for host in args.get("hosts", [])]


def with_estimates(operations: Iterable[Operation]) -> Iterator[Operation]:
    """Horovod records neither what was fused nor when the program waited."""
    return _with_blocking(_with_batches(operations))


def _with_batches(operations: Iterable[Operation]) -> Iterator[Operation]:
    """Horovod runs one batch at a time, so operations that overlap were fused."""
    batch: list[Operation] = []

    def close(number: int) -> list[Operation]:
        total = sum(each.bytes for each in batch)
        for each in batch:
            each.batch, each.batch_bytes = number, total
        return batch

    for number, operation in enumerate(operations):
        if batch and (operation.start is None or operation.start >= batch[0].end):
            yield from close(number)
            batch = []
        batch.append(operation)
    yield from close(-1)


def _with_blocking(operations: Iterable[Operation]) -> Iterator[Operation]:
    """A program that still submits is computing. After the last of a run of operations it waits."""
    held, last_submitted = None, 0.0
    for operation in operations:
        submitted = operation.arrivals.get(0, operation.first_ready)
        if held:
            held.blocked_since = last_submitted if submitted > held.end else None
            yield held
        held, last_submitted = operation, max(last_submitted, submitted)
    if held:
        held.blocked_since = last_submitted
        yield held


def _described(operation: Operation, args: dict[str, Any]) -> Operation:
    if "bytes" in args:
        operation.bytes = _count(args["bytes"])
    elif "shape" in args:
        operation.bytes = _bytes_of(args["dtype"], args["shape"])
    if "batch" in args:
        operation.batch, operation.batch_bytes = int(args["batch"]), _count(args["batch_bytes"])
    if "blocked_since" in args:
        operation.blocked_since = _time(args["blocked_since"])
    return operation


@functools.lru_cache(4096)
def _bytes_of(dtype: str, shape: str) -> int:
    bits = re.search(r"\d+$", dtype)
    elements = math.prod(map(int, re.findall(r"\d+", shape)))
    return _count(elements * (int(bits[0]) // 8 if bits else 1))


def _time(value: float) -> float:
    if not -_LATEST < value < _LATEST:
        raise ValueError(value)
    return value


def _count(value: int) -> int:
    if not 0 <= value < 1 << 63:
        raise ValueError(value)
    return int(value)


def _printable(text: str) -> str:
    if len(text) > _LONGEST_NAME:
        text = f"{text[: _LONGEST_NAME // 2]}…{text[-_LONGEST_NAME // 2 :]}"
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
