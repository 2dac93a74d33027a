"""Remembers the end of a rank's stderr, and finds Python tracebacks in it."""

from __future__ import annotations

import re
import time
from collections import deque
from dataclasses import dataclass, field

# Older output is unlikely to be about the failure.
_RECENT_SECONDS = 30.0
_SHOWN_LINES = 6
_SHOWN_LINE_BYTES = 500

_TORCH_PREFIX = re.compile(rb"^\[rank\d+\]: ?")
_HEADER = b"Traceback (most recent call last):"
_CHAIN_LINKS = (b"During handling of the above exception", b"The above exception was the direct")

# What the runtime says as a rank ends.
_CRASH = re.compile(rb"hpcdl: rank \d+ on \S+ (crashed with .*?)\.(?: Python stack.*)?$")
_CRASH_FRAME = re.compile(rb"hpcdl: rank \d+: (  .*)")
_RAISED = re.compile(rb"hpcdl: rank \d+ on \S+ raised ")
_RECENT_OPERATIONS = re.compile(rb"hpcdl: rank \d+ recent operations ")
_START_LINE = b"hpcdl: backend "


@dataclass
class Traceback:
    began_at: float
    last_lines: deque[str] = field(default_factory=lambda: deque(maxlen=_SHOWN_LINES))
    exception: str | None = None  # The line that ends it.


class ErrorLog:
    def __init__(self) -> None:
        self._lines: deque[tuple[float, str]] = deque(maxlen=_SHOWN_LINES)
        self._traceback: Traceback | None = None
        self._crash: Traceback | None = None
        self._has_raised = False

    def add(self, text: bytes) -> None:
        """Takes whole lines."""
        for line in text.splitlines():
            self.add_line(line)

    def add_line(self, line: bytes) -> bool:
        """Returns whether the line is part of a traceback."""
        now = time.monotonic()
        line = _TORCH_PREFIX.sub(b"", line).rstrip()
        if not line:
            return self._traceback is not None
        if _RECENT_OPERATIONS.match(line):
            return True
        if line.startswith(_START_LINE) or self._add_crash_report(line, now):
            return False
        shown = line[:_SHOWN_LINE_BYTES].decode(errors="replace")
        self._lines.append((now, shown))
        if line.endswith(_HEADER):
            self._traceback = Traceback(now)
        elif self._traceback and self._traceback.exception is None:
            self._traceback.last_lines.append(shown)
            if not line.startswith(b" "):
                self._traceback.exception = shown
        else:
            return line.startswith(_CHAIN_LINKS)
        return True

    def _add_crash_report(self, line: bytes, now: float) -> bool:
        if _RAISED.match(line):
            self._has_raised = True
        elif crash := _CRASH.search(line):
            self._crash = Traceback(now, exception=crash[1].decode(errors="replace"))
            if not self._has_raised:  # A crash on the way out is a secondary failure.
                self._traceback = self._crash
        elif self._crash and (frame := _CRASH_FRAME.match(line)):
            self._crash.last_lines.append(frame[1][:_SHOWN_LINE_BYTES].decode(errors="replace"))
        else:
            return False
        return True

    def traceback_before(self, moment: float) -> Traceback | None:
        """The last traceback, if it is recent enough to explain a failure at that moment."""
        found = self._traceback
        return found if found and found.began_at > moment - _RECENT_SECONDS else None

    def last_lines_before(self, moment: float) -> list[str]:
        if traceback := self.traceback_before(moment):
            ending = [str(traceback.exception)] if traceback is self._crash else []
            return [*traceback.last_lines, *ending]
        return [line for at, line in self._lines if at > moment - _RECENT_SECONDS]


def without_tracebacks(text: bytes) -> bytes:
    log = ErrorLog()
    return b"".join(line for line in text.splitlines(keepends=True) if not log.add_line(line))
