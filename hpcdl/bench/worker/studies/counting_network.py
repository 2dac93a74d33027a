"""A network between the threads of one process, which counts what each rank sends."""

from __future__ import annotations

import threading
from collections import defaultdict, deque

from hpcdl.runtime.transport import Done

_Channel = tuple[int, int]  # The sender and the tag


class Endpoint:
    """One rank's transport. It adds itself to `network`, the list of all ranks' endpoints."""

    def __init__(self, network: list[Endpoint], size: int) -> None:
        self.rank, self.size = len(network), size
        self.messages = self.sent_bytes = 0
        self._network = network
        self._lock = threading.Lock()
        self._arrived: dict[_Channel, deque[bytes]] = defaultdict(deque)
        self._awaited: dict[_Channel, deque[tuple[memoryview, Done]]] = defaultdict(deque)
        network.append(self)

    def send(self, peer: int, tag: int, data: memoryview, done: Done) -> None:
        with self._lock:
            self.messages += 1
            self.sent_bytes += len(data)
        receiver = self._network[peer]
        with receiver._lock:
            receiver._arrived[self.rank, tag].append(bytes(data))
            receiver._deliver((self.rank, tag))
        done()

    def receive(self, peer: int, tag: int, data: memoryview, done: Done) -> None:
        with self._lock:
            self._awaited[peer, tag].append((data, done))
            self._deliver((peer, tag))

    def abort(self) -> None:
        with self._lock:
            self._awaited.clear()

    def messages_of_all(self) -> int:
        return sum(each.messages for each in self._network)

    def _deliver(self, channel: _Channel) -> None:
        if self._arrived[channel] and self._awaited[channel]:
            target, done = self._awaited[channel].popleft()
            target[:] = self._arrived[channel].popleft()
            done()
