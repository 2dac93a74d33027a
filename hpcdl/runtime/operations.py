"""Turns any framework's tensors into operations of the core.

A blocking operation returns its result. Any other returns a `Pending` of it.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Callable, Generic, TypeVar

from hpcdl import _core
from hpcdl.runtime import state
from hpcdl.runtime.handles import Pending
from hpcdl.runtime.process_sets import ProcessSet, explain_unusable

T = TypeVar("T")
Description = tuple[int, int, int, tuple[int, ...], object, int]
"""Input and output address, dtype code, shape, a `gpu.Framework` or 0, and the GPU's index."""
Callback = Callable[[], object]

Average, Sum, Adasum, Min, Max, Product = range(6)
_OPS = dict(enumerate(["Average", "Sum", "Adasum", "Min", "Max", "Product"]))

BLOCKING, PROMPT, BATCHED = _core.BLOCKING, _core.PROMPT, _core.BATCHED
DTYPE_CODES = {name: code for code, name in enumerate(_core.DTYPES)}
_ALLREDUCE, _ALLGATHER, _BROADCAST, _ALLTOALL, _REDUCESCATTER, _BARRIER, _JOIN, _SEND, _RECV = map(
    _core.KINDS.index,
    "allreduce allgather broadcast alltoall reducescatter barrier join send recv".split(),  # noqa: SIM905
)


def submit(
    kind: int,
    process_set: ProcessSet,
    urgency: int,
    name: str | None,
    tensors: list[Description],
    keep_alive: object,
    finish: Callable[[_core.Handle], Any],
    on_done: Callback | None,
    op: int = Sum,
    prescale: float = 1.0,
    postscale: float = 1.0,
    peer: int = 0,
    tag: int = 0,
    splits: list[int] | None = None,
) -> Any:
    job, lane = state.job, getattr(process_set, "_lane", None)
    if job is None or lane is None:
        explain_unusable(process_set)
    if op not in _OPS:
        raise ValueError(f"op must be one of hpcdl's {', '.join(_OPS.values())}, not {op!r}")
    if name is not None and not isinstance(name, str):
        raise ValueError(f"name must be a string, not {name!r}")
    handle = job.engine.submit(
        lane, kind, urgency, name or None, tensors, keep_alive,
        op, float(prescale), float(postscale), peer, tag, splits, on_done,
    )  # fmt: skip
    return finish(handle) if urgency == BLOCKING else Pending(handle, finish)


def barrier(process_set: ProcessSet, urgency: int, on_done: Callback | None = None) -> Any:
    return submit(_BARRIER, process_set, urgency, None, [], None, lambda _: None, on_done)


def join(process_set: ProcessSet) -> int:
    last: int = submit(_JOIN, process_set, BLOCKING, None, [], None, _core.Handle.last_joined, None)
    return last


def _whole_number(what: str, value: Any, bits: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ValueError(f"{what} must be an integer, not {value!r}") from None
    if number.bit_length() >= bits:
        raise ValueError(f"{what} is out of range: {number}")
    return number


class Operations(ABC, Generic[T]):
    """A front end supplies the abstract methods. `single` unwraps a result list of one."""

    @abstractmethod
    def readable(self, tensor: Any) -> T:
        """The tensor itself if the core can read it as it lies, else a copy."""

    @abstractmethod
    def writable(self, tensor: Any) -> T:
        """As `readable`, but refuses what cannot take a result."""

    @abstractmethod
    def describe(self, source: T, target: T) -> Description:
        """`source`, and where its result goes."""

    @abstractmethod
    def empty(self, like: T, shape: tuple[int, ...]) -> T: ...

    @abstractmethod
    def from_buffer(self, buffer: _core.Buffer, like: T, shape: tuple[int, ...]) -> T:
        """For a GPU tensor, `buffer` is what its framework has allocated."""

    @abstractmethod
    def from_splits(self, splits: list[int], like: Any) -> T: ...

    @abstractmethod
    def copy(self, target: T, source: T) -> None: ...

    @abstractmethod
    def shape(self, tensor: T) -> tuple[int, ...]: ...

    def beside(self, result: T, given: Any) -> T:
        """Moves a new result to the device of `given`, if `readable` took that off it."""
        return result

    def _same_shape(
        self, tensors: Sequence[T], in_place: bool, single: bool
    ) -> tuple[list[Description], object, Callable[[_core.Handle], Any]]:
        if in_place and single:  # the hot path
            tensor = tensors[0]
            if self.writable(tensor) is tensor:
                return [self.describe(tensor, tensor)], tensor, lambda _: tensor
        tensors = list(tensors)
        if in_place:
            sources = targets = [self.writable(tensor) for tensor in tensors]
        else:
            sources = [self.readable(tensor) for tensor in tensors]
            targets = [self.empty(source, self.shape(source)) for source in sources]

        def finish(_: _core.Handle) -> Any:
            if not in_place:
                return self._new_results(targets, tensors, single)
            for result, target in zip(tensors, targets):
                if result is not target:
                    self.copy(result, target)
            return tensors[0] if single else tuple(tensors)

        return list(map(self.describe, sources, targets)), (sources, targets), finish

    def _new_results(self, results: Sequence[T], given: Sequence[T], single: bool) -> Any:
        if single:
            return self.beside(results[0], given[0])
        return tuple(map(self.beside, results, given))

    def _gathered(self, handle: _core.Handle, index: int, source: T) -> T:
        buffer, rows = handle.take_result(index)
        return self.from_buffer(buffer, source, (rows, *self.shape(source)[1:]))

    def allreduce(
        self,
        tensors: Sequence[T],
        name: str | None,
        op: int,
        prescale: float,
        postscale: float,
        process_set: ProcessSet,
        urgency: int,
        in_place: bool,
        single: bool,
        on_done: Callback | None = None,
    ) -> Any:
        described, alive, finish = self._same_shape(tensors, in_place, single)
        return submit(
            _ALLREDUCE, process_set, urgency, name, described, alive, finish, on_done,
            op, prescale, postscale,
        )  # fmt: skip

    def broadcast(
        self,
        tensors: Sequence[T],
        root_rank: int,
        name: str | None,
        process_set: ProcessSet,
        urgency: int,
        in_place: bool,
        single: bool,
        on_done: Callback | None = None,
    ) -> Any:
        root = _whole_number("root_rank", root_rank, 32)
        described, alive, finish = self._same_shape(tensors, in_place, single)
        return submit(
            _BROADCAST, process_set, urgency, name, described, alive, finish, on_done, peer=root
        )

    def allgather(
        self,
        tensors: Sequence[T],
        name: str | None,
        process_set: ProcessSet,
        urgency: int,
        single: bool,
        on_done: Callback | None = None,
    ) -> Any:
        sources = [self.readable(tensor) for tensor in tensors]

        def finish(handle: _core.Handle) -> Any:
            results = [self._gathered(handle, *entry) for entry in enumerate(sources)]
            return self._new_results(results, tensors, single)

        described = list(map(self.describe, sources, sources))
        return submit(_ALLGATHER, process_set, urgency, name, described, sources, finish, on_done)

    def alltoall(
        self,
        tensor: T,
        splits: Any,
        name: str | None,
        process_set: ProcessSet,
        urgency: int,
        on_done: Callback | None = None,
    ) -> Any:
        """The result is the output and the received splits."""
        source = self.readable(tensor)
        counts = splits.tolist() if hasattr(splits, "tolist") else splits
        if counts is not None:
            if not isinstance(counts, Sequence) or not counts:
                raise ValueError(f"splits must hold a number for each of the ranks, not {splits!r}")
            counts = [_whole_number("each split", count, 64) for count in counts]

        def finish(handle: _core.Handle) -> tuple[T, T]:
            received = self.from_splits(handle.received_splits(), splits)
            return self.beside(self._gathered(handle, 0, source), tensor), received

        described = [self.describe(source, source)]
        return submit(
            _ALLTOALL, process_set, urgency, name, described, source, finish, on_done, splits=counts
        )

    def reducescatter(
        self,
        tensors: Sequence[T],
        name: str | None,
        op: int,
        prescale: float,
        postscale: float,
        process_set: ProcessSet,
        urgency: int,
        single: bool,
        on_done: Callback | None = None,
    ) -> Any:
        if state.job is None or getattr(process_set, "_lane", None) is None:
            explain_unusable(process_set)
        members, place = len(process_set.ranks), process_set.ranks.index(state.job.rank)
        sources = [self.readable(tensor) for tensor in tensors]
        targets = []
        for source in sources:
            rows, *rest = self.shape(source) or (0,)  # the core refuses a 0-d tensor
            targets.append(self.empty(source, (rows // members + (place < rows % members), *rest)))
        return submit(
            _REDUCESCATTER, process_set, urgency, name, list(map(self.describe, sources, targets)),
            (sources, targets), lambda _: self._new_results(targets, tensors, single), on_done,
            op, prescale, postscale,
        )  # fmt: skip

    def send(
        self,
        tensor: T,
        peer: int,
        tag: int,
        process_set: ProcessSet,
        urgency: int,
        on_done: Callback | None = None,
    ) -> Any:
        source = self.readable(tensor)
        return submit(
            _SEND, process_set, urgency, None, [self.describe(source, source)], source,
            lambda _: None, on_done,
            peer=_whole_number("dst", peer, 32), tag=_whole_number("tag", tag, 64),
        )  # fmt: skip

    def recv(
        self,
        tensor: T,
        peer: int,
        tag: int,
        process_set: ProcessSet,
        urgency: int,
        on_done: Callback | None = None,
    ) -> Any:
        described, alive, finish = self._same_shape([tensor], True, True)
        return submit(
            _RECV, process_set, urgency, None, described, alive, finish, on_done,
            peer=_whole_number("src", peer, 32), tag=_whole_number("tag", tag, 64),
        )  # fmt: skip
