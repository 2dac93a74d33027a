"""The transport between hosts without MPI: sends and receives of PyTorch's own Gloo."""

from __future__ import annotations

import contextlib
import ctypes
import queue
import threading
from datetime import timedelta
from typing import Any, Callable

import torch
from torch._C._distributed_c10d import ProcessGroupGloo, Store

from hpcdl import _core
from hpcdl.runtime import settings
from hpcdl.runtime.bulletin import Bulletin
from hpcdl.runtime.errors import InitError
from hpcdl.runtime.transport import Done

# Heartbeats decide who has failed. Gloo's timeout would take a busy rank for one.
_NEVER = timedelta(days=3650)
_AT_ONCE = timedelta(milliseconds=1)
_UNUSED_TAG = 2**31 - 1


class _BulletinStore(Store):
    def __init__(self, bulletin: Bulletin) -> None:
        super().__init__()
        self._bulletin = bulletin

    def set(self, key: str, value: Any) -> None:
        self._bulletin.post(f"gloo/{key}", bytes(value).hex())

    def get(self, key: str) -> bytes:
        return bytes.fromhex(self._bulletin.read(f"gloo/{key}"))

    def wait(self, keys: list[str], timeout: object = None) -> None:
        for key in keys:
            self.get(key)


class GlooTransport:
    """Collective. `on_abort` is called once no transfer is left."""

    def __init__(self, bulletin: Bulletin, address: str, on_abort: Callable[[], None]) -> None:
        self.rank, self.size = bulletin.rank, bulletin.size
        self._on_abort = on_abort
        self._store = _BulletinStore(bulletin)  # torch keeps only the C++ half alive
        self._group: Any = _connect(self._store, bulletin, address)
        self._lock = threading.RLock()
        self._why_aborted: str | None = None
        # Gloo has no callback and cannot be polled, so a thread waits for each transfer.
        self._transfers: queue.SimpleQueue[tuple[Any, Done] | None] = queue.SimpleQueue()
        self._waiters: list[threading.Thread] = []
        self._idle_waiters = threading.Semaphore(0)

    def send(self, peer: int, tag: int, data: memoryview, done: Done) -> None:
        self._post("send", peer, tag, data, done)

    def receive(self, peer: int, tag: int, data: memoryview, done: Done) -> None:
        self._post("recv", peer, tag, data, done)

    def abort(self) -> None:
        self.fail("transfers were aborted")
        self._on_abort()

    def fail(self, reason: str) -> None:
        """Ends all transfers, now and later, with this error."""
        with self._lock:
            if self._why_aborted:
                return
            self._why_aborted = reason
            # Gloo's abort() releases nobody. A receive that times out closes its connections.
            for peer in set(range(self.size)) - {self.rank}:
                with contextlib.suppress(RuntimeError):
                    self._group.recv([_tensor(bytearray(1))], peer, _UNUSED_TAG).wait(_AT_ONCE)
            for _ in self._waiters:
                self._transfers.put(None)
            for waiter in self._waiters:
                if waiter is not threading.current_thread():
                    waiter.join()
            self._group = None

    def _post(self, method: str, peer: int, tag: int, data: memoryview, done: Done) -> None:
        # By its address, since torch warns of a buffer that is read-only.
        tensor = _tensor((ctypes.c_char * len(data)).from_address(_core.address_of(data)))
        with self._lock:
            if self._why_aborted:
                raise ConnectionError(self._why_aborted)
            self._transfers.put((getattr(self._group, method)([tensor], peer, tag), done))
            if not self._idle_waiters.acquire(blocking=False):
                waiter = threading.Thread(target=self._wait, name="hpcdl-gloo", daemon=True)
                waiter.start()
                self._waiters.append(waiter)

    def _wait(self) -> None:
        for work, done in iter(self._transfers.get, None):
            error = None
            try:
                work.wait(_NEVER)
            except RuntimeError as failure:
                error = self._why_aborted or str(failure)
            del work
            self._idle_waiters.release()
            done(error)


def _tensor(memory: Any) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)


def _connect(store: Store, bulletin: Bulletin, address: str) -> Any:
    """On a thread that can be abandoned, as Gloo waits long for a rank that dies meanwhile."""
    gloo: Any = ProcessGroupGloo
    outcome: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def build() -> None:
        try:
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname=address)]
            options._timeout = timedelta(seconds=settings.HEARTBEAT_TIMEOUT_SECONDS.get())
            options._threads = 1
            outcome.put(gloo(store, bulletin.rank, bulletin.size, options))
        except Exception as error:
            outcome.put(f"Gloo cannot connect from {address}: {error}")
        bulletin.deliver("gloo", None)

    threading.Thread(target=build, name="hpcdl-gloo-connect", daemon=True).start()
    bulletin.read("gloo")
    group = outcome.get()
    if isinstance(group, str):
        bulletin.check()
        raise InitError(group)
    return group
