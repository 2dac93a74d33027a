"""The transport between hosts without MPI: a TCP connection for each pair, and one thread.

A small message is sent at once, and kept by the receiver if it comes early. A large one waits until
the receiver is READY, so that it lands in its buffer, and is done only once it has been RECEIVED,
so that its sender may exit.
"""

from __future__ import annotations

import contextlib
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Generator, Mapping
from typing import Callable, Generic, NamedTuple, TypeVar

from hpcdl.runtime.transport import Done

T = TypeVar("T")

_HEADER = struct.Struct("!BiQ")  # kind, tag, bytes
_DATA, _READY, _RECEIVED = range(3)
_LARGEST_SMALL_BYTES = 32 << 10


class _Transfer(NamedTuple):
    data: memoryview
    done: Done


class _ByTag(Generic[T]):
    """A queue for each tag. Empty ones are dropped, since each process set has a tag."""

    def __init__(self) -> None:
        self.queues: dict[int, deque[T]] = {}

    def __contains__(self, tag: int) -> bool:
        return tag in self.queues

    def add(self, tag: int, item: T) -> None:
        self.queues.setdefault(tag, deque()).append(item)

    def first(self, tag: int) -> T:
        return self.queues[tag][0]

    def take(self, tag: int) -> T:
        queue = self.queues[tag] if len(self.queues[tag]) > 1 else self.queues.pop(tag)
        return queue.popleft()


class TcpTransport:
    """Owns the links, which are by rank. `on_abort` is called once no transfer is left."""

    def __init__(
        self, rank: int, size: int, links: Mapping[int, socket.socket], on_abort: Callable[[], None]
    ) -> None:
        self.rank, self.size = rank, size
        self._on_abort = on_abort
        self._peers = {peer: _Peer(peer, link) for peer, link in links.items()}
        self._thread = threading.Thread(target=self._serve, name="hpcdl-tcp", daemon=True)
        self._thread.start()

    def send(self, peer: int, tag: int, data: memoryview, done: Done) -> None:
        self._peers[peer].send(tag, _Transfer(data, done))

    def receive(self, peer: int, tag: int, data: memoryview, done: Done) -> None:
        self._peers[peer].receive(tag, _Transfer(data, done))

    def abort(self) -> None:
        self.fail("transfers were aborted")
        if self._thread is not threading.current_thread():
            self._thread.join()
        self._on_abort()

    def fail(self, reason: str) -> None:
        """Ends all transfers, now and later, with this error."""
        for peer in self._peers.values():
            peer.fail(reason)

    def _serve(self) -> None:
        connected = {peer.link.fileno(): peer for peer in self._peers.values()}
        with select.epoll() as poller:
            for descriptor in connected:
                poller.register(descriptor, select.EPOLLIN | select.EPOLLOUT | select.EPOLLET)
            while connected:
                for descriptor, _ in poller.poll():
                    if not connected[descriptor].advance():
                        poller.unregister(descriptor)
                        connected.pop(descriptor).close()


class _Peer:
    """The transfers to and from one rank. No method waits for it."""

    def __init__(self, rank: int, link: socket.socket) -> None:
        link.setblocking(False)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.link, self._rank = link, rank
        self._lock = threading.RLock()
        self._error: str | None = None
        self._sends: _ByTag[_Transfer] = _ByTag()
        self._receives: _ByTag[_Transfer] = _ByTag()
        self._early: _ByTag[bytearray] = _ByTag()
        self._ready: _ByTag[None] = _ByTag()
        # In the order of the connection:
        self._outbox: deque[tuple[memoryview, Done | None]] = deque()
        self._unconfirmed: deque[Done] = deque()
        self._reader = self._read_messages()
        self._unread = next(self._reader)

    def send(self, tag: int, transfer: _Transfer) -> None:
        with self._lock:
            if self._error:
                raise ConnectionError(self._error)
            self._sends.add(tag, transfer)
            self._start_sends(tag)

    def receive(self, tag: int, transfer: _Transfer) -> None:
        with self._lock:
            if self._error and tag not in self._early:  # a message outlives its sender
                raise ConnectionError(self._error)
            self._receives.add(tag, transfer)
            self._deliver(tag)
            if len(transfer.data) > _LARGEST_SMALL_BYTES:
                self._write(_HEADER.pack(_READY, tag, len(transfer.data)))

    def advance(self) -> bool:
        """Moves all that the socket takes or has. Returns whether it is still of use."""
        with self._lock:
            try:
                self._flush()
                while not self._error:
                    count = self.link.recv_into(self._unread)
                    if not count:
                        raise ConnectionError("it closed the connection")
                    self._unread = self._unread[count:] or next(self._reader)
            except BlockingIOError:
                pass
            except OSError as error:
                self.fail(f"lost rank {self._rank}: {error}")
            return not self._error

    def fail(self, reason: str) -> None:
        with self._lock:
            if self._error:
                return
            self._error = reason
            with contextlib.suppress(OSError):
                self.link.shutdown(socket.SHUT_RDWR)  # also wakes the thread
            queues = (*self._sends.queues.values(), *self._receives.queues.values())
            pending = [transfer.done for queue in queues for transfer in queue]
            pending += [*self._unconfirmed, *(done for _, done in self._outbox if done)]
            self._sends, self._receives = _ByTag(), _ByTag()
            self._unconfirmed, self._outbox = deque(), deque()
            for done in pending:
                done(reason)

    def close(self) -> None:
        with self._lock:
            self._reader.close()
            self.link.close()

    def _start_sends(self, tag: int) -> None:
        while tag in self._sends and (
            tag in self._ready or len(self._sends.first(tag).data) <= _LARGEST_SMALL_BYTES
        ):
            data, done = self._sends.take(tag)
            header = _HEADER.pack(_DATA, tag, len(data))
            if len(data) <= _LARGEST_SMALL_BYTES:
                self._write(header + data, done)
            else:
                self._ready.take(tag)
                self._unconfirmed.append(done)
                self._write(header)
                self._write(data)

    def _write(self, data: bytes | memoryview, done: Done | None = None) -> None:
        self._outbox.append((memoryview(data), done))
        if len(self._outbox) == 1:
            self._flush()

    def _flush(self) -> None:
        # An error is for the reader to report, after it has read what the peer sent before.
        with contextlib.suppress(OSError):
            while self._outbox:
                data, done = self._outbox[0]
                if rest := data[self.link.send(data, socket.MSG_NOSIGNAL) :]:
                    self._outbox[0] = rest, done
                else:
                    self._outbox.popleft()
                    if done:
                        done()

    def _read_messages(self) -> Generator[memoryview, None, None]:
        """Yields each buffer that is to be filled from the socket."""
        header = bytearray(_HEADER.size)
        while True:
            yield memoryview(header)
            kind, tag, length = _HEADER.unpack(header)
            if kind == _READY:
                self._ready.add(tag, None)
                self._start_sends(tag)
            elif kind == _RECEIVED:
                self._unconfirmed.popleft()()
            elif length <= _LARGEST_SMALL_BYTES:
                message = bytearray(length)
                yield memoryview(message)
                self._early.add(tag, message)
                self._deliver(tag)
            else:
                yield self._buffer_for(tag, length)
                # Confirmed first, since this rank may exit as soon as it is done.
                self._write(_HEADER.pack(_RECEIVED, tag, length))
                self._receives.take(tag).done()

    def _deliver(self, tag: int) -> None:
        if tag in self._early and tag in self._receives:
            message = self._early.take(tag)
            self._buffer_for(tag, len(message))[:] = message
            self._receives.take(tag).done()

    def _buffer_for(self, tag: int, length: int) -> memoryview:
        buffer = self._receives.first(tag).data
        if len(buffer) != length:
            raise ConnectionError(f"{length} bytes were sent, but {len(buffer)} expected")
        return buffer
