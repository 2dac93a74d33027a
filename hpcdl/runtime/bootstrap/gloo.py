"""The transport between hosts without MPI: sends and receives of PyTorch's own Gloo."""

from __future__ import annotations

import contextlib
import ctypes
import hmac
import queue
import threading
from collections import deque
from datetime import timedelta
from typing import Any, Callable

import torch
from torch._C._distributed_c10d import ProcessGroupGloo
from torch._C._distributed_c10d import Store as TorchStore

from hpcdl import _core
from hpcdl.common import settings
from hpcdl.common.errors import InitError
from hpcdl.control.store import Store
from hpcdl.runtime.bootstrap import gloo_ports
from hpcdl.runtime.bootstrap.gloo_keys import KeyExchange
from hpcdl.runtime.transport import Done

# Heartbeats decide who has failed. Gloo's timeout would take a busy rank for one.
_NEVER = timedelta(days=3650)
_AT_ONCE = timedelta(milliseconds=1)
_UNUSED_TAG, _PROOF_TAG = 2**31 - 1, 2**31 - 2
_IDLE_SECONDS = 2
_ATTEMPTS = 3
_CANCEL_CHECK_SECONDS = 0.05

_failed_devices: list[Any] = []
"""Once one is freed, torch 2.1 aborts when a stranger who is still connected to it hangs up."""

_Queue = tuple[str, int, int]
"""The transfers of one direction, peer and tag, which finish in order."""


class _GlooStore(TorchStore):
    def __init__(self, keys: KeyExchange) -> None:
        super().__init__()
        self._keys = keys

    def set(self, key: str, value: Any) -> None:
        self._keys.set(key, bytes(value))

    def get(self, key: str) -> bytes:
        return self._keys.get(key)

    def wait(self, keys: list[str], timeout: object = None) -> None:
        """`set` has waited for all."""


class GlooTransport:
    """Collective. `on_abort` is called once no transfer is left."""

    def __init__(
        self, store: Store, address: str, secret: bytes, on_abort: Callable[[], None]
    ) -> None:
        self.rank, self.size = store.rank, store.size
        self._on_abort = on_abort
        # torch keeps only the C++ half of the store alive.
        self._group, self._gloo_store = _connect(store, address, secret)
        self._lock = threading.RLock()
        self._why_aborted: str | None = None
        # Gloo has no callback and cannot be polled, so a thread waits at the head of each queue.
        self._queues_lock = threading.Lock()
        self._queues: dict[_Queue, deque[tuple[Any, Done]]] = {}
        self._unattended: queue.SimpleQueue[_Queue | None] = queue.SimpleQueue()
        self._waiters: set[threading.Thread] = set()
        self._idle_waiters = 0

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
            with self._queues_lock:
                waiters = list(self._waiters)
            for _ in waiters:
                self._unattended.put(None)
            for waiter in waiters:
                if waiter is not threading.current_thread():
                    waiter.join()
            self._group = None

    def _post(self, method: str, peer: int, tag: int, data: memoryview, done: Done) -> None:
        # By its address, since torch warns of a buffer that is read-only.
        tensor = _tensor((ctypes.c_char * len(data)).from_address(_core.address_of(data)))
        with self._lock:
            if self._why_aborted:
                raise ConnectionError(self._why_aborted)
            work = getattr(self._group, method)([tensor], peer, tag)
            with self._queues_lock:
                transfers = self._queues.setdefault((method, peer, tag), deque())
                transfers.append((work, done))
                if len(transfers) == 1:
                    self._attend((method, peer, tag))

    def _attend(self, key: _Queue) -> None:
        self._unattended.put(key)
        if self._idle_waiters:
            self._idle_waiters -= 1
        else:
            waiter = threading.Thread(target=self._wait, name="hpcdl-gloo", daemon=True)
            waiter.start()
            self._waiters.add(waiter)

    def _wait(self) -> None:
        while True:
            try:
                key = self._unattended.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._queues_lock:
                    if self._idle_waiters:  # or else this one has just been counted on
                        self._idle_waiters -= 1
                        self._waiters.remove(threading.current_thread())
                        return
                continue
            if key is None:
                return
            while self._finish_first(key):
                pass

    def _finish_first(self, key: _Queue) -> bool:
        """Returns whether the queue has more."""
        transfers, error = self._queues[key], None
        try:
            transfers[0][0].wait(_NEVER)
        except RuntimeError as failure:
            error = self._why_aborted or str(failure)
        with self._queues_lock:
            done = transfers.popleft()[1]
            if not (has_more := bool(transfers)):
                del self._queues[key]
                self._idle_waiters += 1
        done(error)
        return has_more


def _tensor(memory: Any) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)


def _connect(store: Store, address: str, secret: bytes) -> tuple[Any, TorchStore]:
    """Gloo takes any caller for the rank that it names. If a stranger was first, all try again."""
    for attempt in range(_ATTEMPTS):
        keys = KeyExchange(store)
        gloo_store = _GlooStore(keys)
        outcome = _try_to_connect(gloo_store, store, address, b"%bgloo %d" % (secret, attempt))
        if not (problem := keys.conclude(outcome if isinstance(outcome, str) else None)):
            return outcome, gloo_store
    raise InitError(
        f"Gloo could not connect in {_ATTEMPTS} tries: {problem}. Either the network drops its "
        "traffic, or another program is calling this job's ports"
    )


def _try_to_connect(gloo_store: TorchStore, store: Store, address: str, key: bytes) -> Any:
    """The group, or what went wrong.

    On a thread that can be abandoned, as Gloo waits long for a rank that dies meanwhile.
    """
    gloo: Any = ProcessGroupGloo
    outcome: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def build() -> Any:
        options = gloo._Options()
        before = gloo_ports.own_sockets()
        options._devices = [device := gloo.create_device(hostname=address)]
        _failed_devices.append(device)
        opened = gloo_ports.own_sockets() - before
        options._timeout = timedelta(seconds=settings.HEARTBEAT_TIMEOUT_SECONDS.get())
        options._threads = 1
        group = gloo(gloo_store, store.rank, store.size, options)
        problem = _check_peers(group, store, key)
        for descriptor, _ in opened:
            gloo_ports.ignore_callers(descriptor, address)
        if not problem:
            _failed_devices.remove(device)
        return problem or group

    def report() -> None:
        try:
            outcome.put(build())
        except Exception as error:
            outcome.put(f"rank {store.rank} failed at {address} ({error})")

    threading.Thread(target=report, name="hpcdl-gloo-connect", daemon=True).start()
    while True:
        store.check()
        with contextlib.suppress(queue.Empty):
            return outcome.get(timeout=_CANCEL_CHECK_SECONDS)


def _check_peers(group: Any, store: Store, key: bytes) -> str | None:
    """Says what is wrong, unless the other end of each connection knows the key."""

    def proof(sender: int, receiver: int) -> bytearray:
        return bytearray(hmac.digest(key, b"%d to %d" % (sender, receiver), "sha256"))

    rank, timeout = store.rank, timedelta(seconds=settings.HEARTBEAT_TIMEOUT_SECONDS.get())
    heard = {peer: bytearray(32) for peer in range(store.size) if peer != rank}
    works, unproven = [], set()
    for peer, theirs in heard.items():
        try:
            works.append((peer, group.recv([_tensor(theirs)], peer, _PROOF_TAG)))
            works.append((peer, group.send([_tensor(proof(rank, peer))], peer, _PROOF_TAG)))
        except RuntimeError:
            unproven.add(peer)
    for peer, work in works:
        try:
            work.wait(timeout)  # one that times out closes all connections, so the rest end at once
        except RuntimeError:
            unproven.add(peer)
    unproven |= {p for p in heard if not hmac.compare_digest(heard[p], proof(p, rank))}
    if unproven:
        return f"rank {rank} got no proof of the job's secret from rank {min(unproven)}"
    return None
