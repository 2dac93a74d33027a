"""Carries the ranks' output to the console in whole lines."""

from __future__ import annotations

import os
import selectors
import threading
import time
from collections.abc import Callable
from typing import IO

from hpcdl.launch.output.console import STDERR, Console, Source
from hpcdl.launch.output.error_log import ErrorLog
from hpcdl.launch.output.style import OutputStyle

_READ_BYTES = 1 << 16
_LONGEST_BUFFERED_BYTES = 16 << 20
_TICK_SECONDS = 0.1
_UNFINISHED_LINE_SECONDS = 0.2
# Longer than a failing job lasts, so only a rank that carries on has its hold expire.
_LONGEST_HOLD_SECONDS = 15.0


class Stream:
    """One output stream of one rank."""

    def __init__(
        self, console: Console, descriptor: int, style: OutputStyle, rank: int, size: int
    ) -> None:
        name = "stderr" if descriptor == STDERR else "stdout"
        self._console = console
        self._source = Source(descriptor, lambda: style.prefix(rank, name).encode())
        self._copy = style.open_copy(rank, size, name)
        self._unfinished = bytearray()
        self._unfinished_since = 0.0

    def feed(self, data: bytes) -> None:
        if self._copy:
            self._copy.write(data)
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if end:
            self._unfinished += data[:end]
            self._flush()
        if not self._unfinished:
            self._unfinished_since = time.monotonic()
        self._unfinished += data[end:]
        if len(self._unfinished) > _LONGEST_BUFFERED_BYTES:
            self._flush()

    def tick(self) -> None:
        """Shows prompts and progress bars, which do not end their line."""
        is_awaited = self._console.is_interactive or self._source.line_is_redrawn
        if is_awaited and time.monotonic() - self._unfinished_since > _UNFINISHED_LINE_SECONDS:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._console.end_line(self._source)
        if self._copy:
            self._copy.flush()
            os.close(self._copy.descriptor)
            self._copy = None

    def _flush(self) -> None:
        if self._unfinished:
            self._emit(bytes(self._unfinished))
            self._unfinished.clear()

    def _emit(self, text: bytes) -> None:
        self._console.write(self._source, text)


class ErrorStream(Stream):
    """A rank's stderr: logged, and held back while it may be an after-effect of another's error."""

    def __init__(
        self,
        console: Console,
        style: OutputStyle,
        rank: int,
        size: int,
        blames_a_peer: Callable[[], bool],
    ) -> None:
        super().__init__(console, STDERR, style, rank, size)
        self.log = ErrorLog()
        self.held = bytearray()
        self._blames_a_peer = blames_a_peer
        self._blaming_since: float | None = None

    def tick(self) -> None:
        super().tick()
        if self.held and not self._should_hold():
            self._release()

    def show(self, text: bytes) -> None:
        """Prints what is wanted of the held text, once the job is over."""
        self._console.write(self._source, text)
        self._console.end_line(self._source)

    def _emit(self, text: bytes) -> None:
        self.log.add(text)
        self.held += text
        if not self._should_hold():
            self._release()

    def _release(self) -> None:
        super()._emit(bytes(self.held))
        self.held.clear()

    def _should_hold(self) -> bool:
        if not self._blames_a_peer():
            self._blaming_since = None
            return False
        if self._blaming_since is None:
            self._blaming_since = time.monotonic()
        return (
            time.monotonic() - self._blaming_since < _LONGEST_HOLD_SECONDS
            and len(self.held) < _LONGEST_BUFFERED_BYTES
        )


class Relay:
    """Has its own thread, so that a stalled reader of the output cannot stall supervision."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._streams: list[Stream] = []
        self._ranks_are_gone = False
        self._thread = threading.Thread(target=self._run, name="hpcdl-relay", daemon=True)
        self._thread.start()

    def add(self, pipe: IO[bytes], stream: Stream) -> None:
        self._streams.append(stream)
        self._selector.register(pipe, selectors.EVENT_READ, stream)

    def drain(self) -> None:
        """Returns once everything that the ended ranks wrote has been passed on."""
        self._ranks_are_gone = True
        self._thread.join()
        self._selector.close()
        for stream in self._streams:
            stream.close()

    def _run(self) -> None:
        next_tick = 0.0
        while True:
            # A pipe can outlive the job, so an empty one counts as finished too.
            is_draining = self._ranks_are_gone
            ready = self._selector.select(0 if is_draining else _TICK_SECONDS)
            if is_draining and not ready:
                return
            for key, _ in ready:
                if data := os.read(key.fd, _READ_BYTES):
                    key.data.feed(data)
                else:
                    self._selector.unregister(key.fileobj)
                    key.data.close()
            if time.monotonic() >= next_tick:
                next_tick = time.monotonic() + _TICK_SECONDS
                for stream in self._streams:
                    stream.tick()
