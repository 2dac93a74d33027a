"""Operations in flight, and the numbers by which programs refer to them."""

from __future__ import annotations

import itertools
from typing import Any, Callable

from hpcdl import _core


class Pending:
    """An operation in flight. Its result is given, or else made by `finish`, once."""

    __slots__ = ("_finish", "_result", "handle")

    def __init__(
        self, handle: _core.Handle, finish: Callable[[_core.Handle], Any] | None, result: Any = None
    ) -> None:
        self.handle = handle
        self._finish = finish
        self._result = result

    def wait(self) -> Any:
        self.handle.wait()  # each time, since another GPU stream may be current
        if self._finish is not None:
            self._result, self._finish = self._finish(self.handle), None
        return self._result


_numbers = itertools.count(1)
_in_flight: dict[int, Pending] = {}
forgetters: list[Callable[[], None]] = [_in_flight.clear]
"""Each lets go of an ended job's operations. Front ends that keep some add their own."""


def hand_out(pending: Pending) -> int:
    number = next(_numbers)
    _in_flight[number] = pending
    return number


def forget_all() -> None:
    for forget in forgetters:
        forget()


def poll(handle: int) -> bool:
    """Whether the operation has ended, well or badly. `synchronize` then returns at once."""
    pending = _in_flight.get(handle)
    if pending is None:
        raise ValueError(f"{handle!r} is not a handle, or has been synchronized already")
    if not pending.handle.poll():
        return False
    if pending.handle.succeeded():
        pending.wait()  # an in-place result is due now
    return True


def synchronize(handle: int) -> Any:
    """Waits for the operation and returns its result. A handle that was used before gives None."""
    pending = _in_flight.pop(handle, None)
    return None if pending is None else pending.wait()
