"""Shows the ranks' output as it arrives."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from typing import Callable

from hpcdl.launch.output.console import Console
from hpcdl.launch.output.streams import Stream

_TICK_SECONDS = 0.1


class Printer:
    """Works within `with`, on its own thread, so that a stalled reader cannot stall supervision."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._streams: dict[tuple[int, int], Stream] = {}
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="hpcdl-printer", daemon=True)

    def __enter__(self) -> Printer:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._tasks.put(None)
        self._thread.join()
        for stream in self._streams.values():
            stream.close()

    def add(self, worker: int, descriptor: int, stream: Stream) -> None:
        self._tasks.put(lambda: self._streams.update({(worker, descriptor): stream}))

    def show(self, worker: int, descriptor: int, data: bytes, then: Callable[[], None]) -> None:
        """Empty data ends the stream."""

        def task() -> None:
            if data:
                self._streams[worker, descriptor].feed(data)
                then()
            else:
                self._streams.pop((worker, descriptor)).close()

        self._tasks.put(task)

    def say(self, line: str) -> None:
        self._tasks.put(lambda: self._console.say(line))

    def _run(self) -> None:
        next_tick = 0.0
        while True:
            with contextlib.suppress(queue.Empty):
                task = self._tasks.get(timeout=_TICK_SECONDS)
                if task is None:
                    return
                task()
            if time.monotonic() >= next_tick:
                next_tick = time.monotonic() + _TICK_SECONDS
                for stream in self._streams.values():
                    stream.tick()
