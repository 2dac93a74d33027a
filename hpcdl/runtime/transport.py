"""The seam for a transport that is written in Python."""

from __future__ import annotations

from typing import Protocol


class Done(Protocol):
    def __call__(self, error: object = None) -> None: ...


class Transport(Protocol):
    """Moves bytes between nodes. Give one to `init(transport=...)`.

    Messages with one sender, receiver and tag arrive in order. Both sides give the same size.
    `send` and `receive` return at once, on whichever thread calls them. Any thread later calls
    `done()` when the buffer is free again, or `done(error)`, which stops the job.
    """

    rank: int
    size: int

    def send(self, peer: int, tag: int, data: memoryview, done: Done) -> None: ...

    def receive(self, peer: int, tag: int, data: memoryview, done: Done) -> None: ...

    def abort(self) -> None:
        """Touches no buffer once it has returned. Called at shutdown too, and more than once."""
