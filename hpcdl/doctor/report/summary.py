"""The figures of a report. `--json` prints them, so the names of their fields are permanent."""

from __future__ import annotations

from dataclasses import dataclass

FORMAT = 1


@dataclass
class TimeSpent:
    """By rank 0, in seconds."""

    computing: float
    waiting: float
    transferring: float

    @property
    def total(self) -> float:
        return self.computing + self.waiting + self.transferring


@dataclass
class Rank:
    rank: int
    host: str = ""
    times_last: int = 0
    delay_seconds: float = 0
    """How long it came after the median rank, at the operations that the program waited for."""
    longest_delay_seconds: float = 0
    longest_delay_at: str = ""


@dataclass
class MessageSize:
    """The fused messages of one kind that have from `least_bytes` to twice that."""

    kind: str
    least_bytes: int
    messages: int = 0
    bytes: int = 0
    seconds: float = 0

    @property
    def bytes_per_second(self) -> float:
        return self.bytes / self.seconds


@dataclass
class Tensor:
    name: str
    calls: int = 0
    bytes: int = 0
    """Of its largest call."""
    waiting_seconds: float = 0
    transfer_seconds: float = 0
    """Of a fused message, its share by size."""

    @property
    def seconds(self) -> float:
        return self.waiting_seconds + self.transfer_seconds


@dataclass
class Summary:
    writer: str
    """hpcdl or Horovod."""
    operations: int
    operations_with_arrivals: int
    seconds: TimeSpent
    overlapped_seconds: float
    """Transfers that ran while the program computed."""
    slices: list[TimeSpent]
    ranks: list[Rank]
    message_sizes: list[MessageSize]
    slowest_tensors: list[Tensor]
    remarks: list[str]

    @property
    def has_arrivals(self) -> bool:
        """Horovod writes them only at a tensor's first use, which says little about the rest."""
        most = 2 * self.operations_with_arrivals > self.operations
        return most or (self.writer == "hpcdl" and self.operations_with_arrivals > 0)
