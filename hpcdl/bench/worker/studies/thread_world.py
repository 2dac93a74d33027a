"""Runs the real engine with each rank as a thread, and as a node of its own."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from hpcdl import _core
from hpcdl.common import settings
from hpcdl.runtime.ops import operations

from .counting_network import Endpoint

Result = TypeVar("Result")

_ALLREDUCE, _FLOAT32 = _core.KINDS.index("allreduce"), _core.DTYPES.index("float32")
_IDLE_SECONDS = 0.04  # Several times what the engine waits to call itself stuck


class ThreadRank:
    """Must be made on its own thread, which the engine takes for the program's."""

    def __init__(self, endpoint: Endpoint, meeting: threading.Barrier) -> None:
        self.rank, self.size = endpoint.rank, endpoint.size
        self.meet = meeting.wait  # Unseen by the engine
        self._endpoint = endpoint
        self.engine = _core.Engine(
            self.rank,
            range(self.size),
            [f"node{node}" for node in range(self.size)],
            _core.SharedFile(),
            _core.Transport(endpoint),
            {},
            settings.CHUNK_BYTES.default,
            settings.CACHE_CAPACITY.default,
        )

    def join_world(self) -> None:
        self._queue = self.engine.add_set(range(self.size))

    def allreduce(self, name: str, urgency: int, *arrays: np.ndarray[Any, Any]) -> _core.Handle:
        """One operation, which sums float32 arrays in place."""
        tensors: list[operations.Description] = [
            (each.ctypes.data, each.ctypes.data, _FLOAT32, each.shape, 0, 0) for each in arrays
        ]
        return self.engine.submit(
            self._queue, _ALLREDUCE, urgency, name, tensors, arrays,
            operations.Sum, 1.0, 1.0, 0, 0, None, None,
        )  # fmt: skip

    def wait_as_backward_does(self, handle: _core.Handle) -> None:
        self.engine.wait_or_give_way([handle])
        handle.wait()

    def wait_until_idle(self) -> None:
        """Rounds are slow among hundreds of threads, so a pause must last until they are over."""
        before = -1
        while before != (before := self._endpoint.messages_of_all()):
            time.sleep(_IDLE_SECONDS)

    def counts(self) -> dict[str, int]:
        return {
            "rounds": self.engine.counters()["rounds"],
            "messages": self._endpoint.messages,
            "bytes": self._endpoint.sent_bytes,
        }


def run_world(size: int, program: Callable[[ThreadRank], Result]) -> list[Result]:
    network: list[Endpoint] = []
    endpoints, meeting = [Endpoint(network, size) for _ in range(size)], threading.Barrier(size)
    ranks: list[ThreadRank] = []
    failures: list[BaseException] = []

    def run(endpoint: Endpoint) -> Result:
        try:
            ranks.append(rank := ThreadRank(endpoint, meeting))
            rank.meet()
            rank.join_world()
            result = program(rank)
            rank.meet()
        except BaseException as error:
            failures.append(error)
            if failures[0] is error:  # No side channel tells the others.
                meeting.abort()
                for each in list(ranks):
                    each.engine.stop("has failed", True)
            raise
        rank.engine.stop("has shut down", False)
        return result

    with ThreadPoolExecutor(size) as threads:
        futures = [threads.submit(run, endpoint) for endpoint in endpoints]
    if failures:
        raise failures[0]
    return [future.result() for future in futures]
