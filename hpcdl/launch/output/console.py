"""Writes the text of many ranks to stdout and stderr so that no two share a line."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass

from hpcdl.launch.output.output_file import OutputFile

STDIN, STDOUT, STDERR = 0, 1, 2

_PIECE = re.compile(rb"[^\r\n]*[\r\n]|[^\r\n]+")
_ERASE_LINE = b"\r\x1b[K"


@dataclass(eq=False)
class Source:
    """One stream of one rank, and the state of the line that it is writing."""

    descriptor: int
    prefix: Callable[[], bytes]
    line_is_open: bool = False
    line_is_redrawn: bool = False  # It has had a carriage return: a progress bar.


@dataclass
class _Cursor:
    owner: Source | None = None  # Whose unfinished line it is on.
    needs_prefix: bool = True


class Console:
    def __init__(self, on_closed_pipe: Callable[[], None]) -> None:
        _open_missing_standard_streams()
        self._on_closed_pipe = on_closed_pipe
        self._terminals = {stream for stream in (STDIN, STDOUT, STDERR) if os.isatty(stream)}
        self._cursors = {STDOUT: _Cursor(), STDERR: _Cursor()}
        self._files = {STDOUT: OutputFile(STDOUT, "stdout"), STDERR: OutputFile(STDERR, "stderr")}
        if os.path.sameopenfile(STDOUT, STDERR):
            self._files[STDERR] = self._files[STDOUT]
            self._cursors[STDERR] = self._cursors[STDOUT]

    @property
    def is_interactive(self) -> bool:
        return bool(self._terminals)

    def write(self, source: Source, text: bytes) -> None:
        """Takes any amount of text. An unfinished line is continued if nobody interrupts it."""
        output = b"".join(self._place(source, piece) for piece in _PIECE.findall(text))
        try:
            self._files[source.descriptor].write(output)
        except ConnectionError:
            self._on_closed_pipe()

    def end_line(self, source: Source) -> None:
        if source.line_is_open:
            self.write(source, b"\n")

    def say(self, line: str) -> None:
        """A line of the launcher's own."""
        self.write(Source(STDERR, bytes), f"{line}\n".encode(errors="replace"))

    def _place(self, source: Source, piece: bytes) -> bytes:
        cursor = self._cursors[source.descriptor]
        only_moves_cursor = piece == b"\r" or (piece == b"\n" and source.line_is_open)
        source.line_is_open = not piece.endswith(b"\n")
        source.line_is_redrawn = source.line_is_open and (
            source.line_is_redrawn or piece.endswith(b"\r")
        )
        lead = b""
        if cursor.owner is not source:
            if only_moves_cursor:
                return b""
            if cursor.owner:
                both_are_bars = cursor.owner.line_is_redrawn and source.line_is_redrawn
                on_terminal = source.descriptor in self._terminals
                lead = _ERASE_LINE if both_are_bars and on_terminal else b"\n"
            lead += source.prefix()
        elif cursor.needs_prefix and not only_moves_cursor:
            lead = source.prefix()
        cursor.owner = source if source.line_is_open else None
        cursor.needs_prefix = piece.endswith(b"\r")
        return lead + piece


def _open_missing_standard_streams() -> None:
    """After `>&-`, the next pipe to be opened would take the place of stdout."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= STDERR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
