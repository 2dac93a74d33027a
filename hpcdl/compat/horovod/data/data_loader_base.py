"""Base classes for data loaders, and for reading batches ahead on a thread."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Callable


class BaseDataLoader:
    """A subclass gives `__len__` and `_iterate`, and may change batches in `_process_batch`."""

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__")

    def _iterate(self) -> Iterable[Any]:
        """Yields the batches of one epoch."""
        raise NotImplementedError(f"{type(self).__name__} must define _iterate")

    def _process_batch(self, batch: Any) -> Any:
        return batch

    def __iter__(self) -> Iterator[Any]:
        for batch in self._iterate():
            yield self._process_batch(batch)


@dataclass
class _EndOfEpoch:
    error: BaseException | None = None


class _ReadAhead:
    """Reads one epoch after another, as far as the queue allows."""

    def __init__(self, read_epoch: Callable[[], Iterable[Any]], capacity: int) -> None:
        self.items: queue.Queue[Any] = queue.Queue(capacity)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._fill, args=(read_epoch,), daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        while self._thread.is_alive():
            with contextlib.suppress(queue.Empty):
                self.items.get_nowait()
            self._thread.join(0.001)

    def _fill(self, read_epoch: Callable[[], Iterable[Any]]) -> None:
        try:
            while not self._closing.is_set():
                for batch in read_epoch():
                    self.items.put(batch)
                    if self._closing.is_set():
                        return
                self.items.put(_EndOfEpoch())
        except BaseException as error:
            self.items.put(_EndOfEpoch(error))


class AsyncDataLoaderMixin:
    """`class Loader(AsyncDataLoaderMixin, MyLoader)` runs `_iterate` on a thread.

    A loop that stops early leaves the rest of its epoch to the next. A queue size of 0 turns the
    thread off.
    """

    def __init__(
        self,
        async_loader_queue_size: int = 64,
        debug_data_loader: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.async_loader_queue_size = async_loader_queue_size
        self.debug_data_loader = debug_data_loader
        self._read_ahead: _ReadAhead | None = None
        super().__init__(*args, **kwargs)

    def close_async_loader(self) -> None:
        """Ends the thread, and drops what it has read."""
        if self._read_ahead is not None:
            self._read_ahead.close()
            self._read_ahead = None

    def __iter__(self: Any) -> Iterator[Any]:
        if self.async_loader_queue_size <= 0:
            yield from map(self._process_batch, self._iterate())
            return
        if self._read_ahead is None:
            self._read_ahead = _ReadAhead(self._iterate, self.async_loader_queue_size)
        while self._read_ahead is not None:
            item = self._read_ahead.items.get()
            if not isinstance(item, _EndOfEpoch):
                yield self._process_batch(item)
            elif item.error is None:
                return
            else:
                self.close_async_loader()
                raise item.error
