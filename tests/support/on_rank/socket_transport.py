"""A transport written in Python, over Unix sockets, into which tests inject faults."""

import collections
import contextlib
import itertools
import queue
import socket
import struct
import threading

from harness import wait_until

_HEADER = struct.Struct("!iQ")
_generations = itertools.count()


class SocketTransport:
    def __init__(self, rank, size, folder):
        self.rank, self.size = rank, size
        self.sent_bytes = 0
        self.before_send = None
        """Called with the peer and `done`. It may raise, or return True to drop the message."""
        self._lock = threading.RLock()
        self._aborted = False
        self._arrived = collections.defaultdict(collections.deque)
        self._wanted = collections.defaultdict(collections.deque)
        self._outbox = queue.SimpleQueue()
        self._links = _connect_all(rank, size, folder / f"socket.{next(_generations)}")
        self._threads = [threading.Thread(target=self._write, daemon=True)] + [
            threading.Thread(target=self._read, args=(peer,), daemon=True) for peer in self._links
        ]
        for thread in self._threads:
            thread.start()

    def send(self, peer, tag, data, done):
        if self.before_send and self.before_send(peer, done):
            return
        with self._lock:
            self.sent_bytes += len(data)
            self._outbox.put((peer, _HEADER.pack(tag, len(data)) + data, done))

    def receive(self, peer, tag, data, done):
        with self._lock:
            self._wanted[peer, tag].append((data, done))
            self._deliver((peer, tag))

    def abort(self):
        with self._lock:
            self._aborted = True
            self._wanted.clear()
        self._outbox.put(None)
        for link in self._links.values():
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def close(self):
        """After `shutdown()`, gives back the threads and descriptors."""
        for thread in self._threads:
            thread.join()
        for link in self._links.values():
            link.close()

    def _deliver(self, channel):
        while self._wanted[channel] and self._arrived[channel] and not self._aborted:
            message = self._arrived[channel].popleft()
            data, done = self._wanted[channel].popleft()
            if len(message) == len(data):
                data[:] = message
                done()
            else:
                done(f"{len(message)} bytes were sent, but {len(data)} expected")

    def _write(self):
        for peer, frame, done in iter(self._outbox.get, None):
            # A lost peer gets no answer from here: noticing it is the side channel's job.
            with contextlib.suppress(OSError):
                self._links[peer].sendall(frame, socket.MSG_NOSIGNAL)
                done()

    def _read(self, peer):
        with self._links[peer].makefile("rb") as stream, contextlib.suppress(OSError):
            while len(header := stream.read(_HEADER.size)) == _HEADER.size:
                tag, length = _HEADER.unpack(header)
                message = stream.read(length)
                if len(message) < length:
                    return
                with self._lock:
                    self._arrived[peer, tag].append(message)
                    self._deliver((peer, tag))


def _connect_all(rank, size, stem):
    links = {}
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{stem}.{rank}")
        server.listen(size)
        for peer in range(rank):
            links[peer] = socket.socket(socket.AF_UNIX)
            wait_until(lambda peer=peer: links[peer].connect_ex(f"{stem}.{peer}") == 0)
            links[peer].sendall(bytes([rank]))
        while len(links) < size - 1:
            link, _ = server.accept()
            links[link.recv(1)[0]] = link
    return links
