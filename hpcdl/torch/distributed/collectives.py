"""Expresses each of torch's collectives as one operation of the core.

Unnamed ones share one numbering: a rank that calls another collective than its peers
gets an error. Ranks in arguments are the group's.
"""

from __future__ import annotations

import bisect
import copy
import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from hpcdl import _core
from hpcdl.common.errors import MismatchError
from hpcdl.runtime import session
from hpcdl.runtime.api import lifecycle
from hpcdl.runtime.ops.handles import Layout
from hpcdl.runtime.ops.operations import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BLOCKING,
    BROADCAST,
    DTYPE_CODES,
    PROMPT,
    REDUCESCATTER,
    Average,
    Callback,
    Description,
    Max,
    Min,
    Product,
    Sum,
    submit,
)
from hpcdl.runtime.ops.set_registry import with_timeout
from hpcdl.runtime.process_sets import ProcessSet
from hpcdl.torch.distributed.work import Task
from hpcdl.torch.sparse import start_sparse_allreduce
from hpcdl.torch.tensors import TensorOperations

T = TypeVar("T")
_NO_MEMORY: Layout = (0, 0, (), ())
_EMPTY_BOOLS: Description = (0, 0, DTYPE_CODES["bool"], (0,), 0, 0)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# A reduction's hash is the number of its kind, and by far the fastest way to learn that.
_Op: Any = dist.ReduceOp
_ARITHMETIC = {
    hash(_Op.SUM): Sum,
    hash(_Op.AVG): Average,
    hash(_Op.MIN): Min,
    hash(_Op.MAX): Max,
    hash(_Op.PRODUCT): Product,
}
_BITWISE = {
    hash(_Op.BAND): torch.bitwise_and,
    hash(_Op.BOR): torch.bitwise_or,
    hash(_Op.BXOR): torch.bitwise_xor,
}
_PREMUL_SUM = hash(_Op.PREMUL_SUM)


class _Operations(TensorOperations):
    def readable(self, tensor: Any) -> Tensor:
        # A functional collective returns a wrapper, which has no memory of its own.
        if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
            tensor = tensor.trigger_wait()
        return super().readable(tensor)

    writable = readable

    def layout_of(self, tensor: Any) -> Layout | None:
        return None if hasattr(tensor, "trigger_wait") else super().layout_of(tensor)


class _RootOperations(_Operations):
    """A root only reads, so it may also be sending the tensor. The core would refuse that."""

    def _describe(self, given: Any, source: Tensor, target: Tensor) -> Description:
        return (*self.describe(source, target), _NO_MEMORY)


operations, _root_operations = _Operations(), _RootOperations()


class Collectives:
    def __init__(
        self, process_set: ProcessSet, members: list[int], name: str | None = None
    ) -> None:
        self.name = name
        """Sets these calls apart from the group's others. One runs at a time."""
        self.process_set = process_set
        self.members = members
        """hpcdl's rank for each of the group's."""
        self.rank, self.size = members.index(lifecycle.rank()), len(members)
        # A process set is always sorted, and a group need not be.
        self._set_order = sorted(range(self.size), key=members.__getitem__)
        self._is_sorted = members == process_set.ranks

    def with_timeout(self, seconds: float) -> Collectives:
        limited = copy.copy(self)
        limited.process_set = with_timeout(self.process_set, seconds)
        return limited

    def _direct(
        self,
        kind: int,
        description: Description,
        outputs: list[Tensor],
        inputs: Sequence[Tensor] = (),
        op: int = Sum,
        factor: float = 1.0,
        root: int = 0,
        splits: tuple[list[int], list[int]] | None = None,
    ) -> Task:
        """The core works on the caller's memory, and no view is made: each takes microseconds.

        A peer's tensors may need copies, so the core must be given the shape that those have.
        """
        return Task(
            lambda urgency, done: submit(
                kind, self.process_set, urgency, self.name, [description],
                (None, *outputs, *inputs), None, done, op, factor, 1.0, root, 0, splits,
            ),
            outputs,
        )  # fmt: skip

    def barrier(self) -> Task:
        # The core's barriers are numbered apart, so one would hang against another collective.
        return self._direct(ALLREDUCE, _EMPTY_BOOLS, [])

    def broadcast(self, tensors: list[Tensor], root: int) -> Task:
        member = self._member(root)
        if plain := _plain(tensors):
            description = (*plain, _NO_MEMORY) if root == self.rank else plain
            return self._direct(BROADCAST, description, tensors, root=member)
        run = (_root_operations if root == self.rank else operations).broadcast
        return Task(
            lambda urgency, done: run(
                tensors, member, self.name, self.process_set, urgency, True, len(tensors) == 1, done
            ),
            tensors,
        )

    def allreduce(self, tensors: list[Tensor], reduction: Any, in_place: bool = True) -> Task:
        kind = hash(reduction)
        if kind in _BITWISE:
            return self._bitwise_allreduce(tensors, _BITWISE[kind], in_place)
        op, factor = _arithmetic(kind, reduction)
        if in_place and (plain := _plain(tensors)):
            return self._direct(ALLREDUCE, plain, tensors, (), op, factor)
        if len(tensors) == 1 and tensors[0].is_sparse and factor == 1:
            return self._sparse_allreduce(tensors[0], op)
        how, single = (self.name, op, factor, 1.0, self.process_set), len(tensors) == 1
        return Task(
            lambda urgency, done: operations.allreduce(
                tensors, *how, urgency, in_place, single, done
            ),
            tensors,
        )

    def _bitwise_allreduce(self, tensors: list[Tensor], combine: Any, in_place: bool) -> Task:
        if any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors):
            raise ValueError("BAND, BOR and BXOR take integer or bool tensors")

        def deliver(gathered: Sequence[Tensor]) -> None:
            for tensor, rows in zip(tensors if in_place else [], gathered):
                _fill(tensor, functools.reduce(combine, rows))

        return Task(self._gathering([_rows(tensor, 1) for tensor in tensors]), tensors, deliver)

    def _sparse_allreduce(self, tensor: Tensor, op: int) -> Task:
        def start(urgency: int, done: Callback | None) -> Any:
            pending = start_sparse_allreduce(tensor, self.name, op, self.process_set, PROMPT, done)
            return pending.wait() if urgency == BLOCKING else pending

        def deliver(total: Tensor) -> None:
            with torch.no_grad():
                tensor.copy_(total.coalesce())

        return Task(start, [tensor], deliver)

    def reduce(self, tensor: Tensor, reduction: Any, root: int) -> Task:
        # Empty, and there only so that ranks which name different roots get a mismatch.
        marker = tensor.new_empty((0, self._member(root)))
        task = self.allreduce([tensor, marker], reduction, in_place=root == self.rank)
        return Task(task.start, [tensor], task.deliver)

    def allgather(self, output_lists: list[list[Tensor]], inputs: list[Tensor]) -> Task:
        """Each input goes to a list with a tensor for each rank. Their sizes may differ."""
        for outputs, tensor in _pairs(output_lists, inputs):
            _check_dtypes(self._in_set_order(outputs), tensor)
        expected = [[output.numel() for output in outputs] for outputs in output_lists]
        sizes = torch.tensor([[tensor.numel() for tensor in inputs]], device="cpu")

        def deliver(gathered: Sequence[Tensor]) -> None:
            for outputs, flat, wanted, given in zip(
                output_lists, gathered, expected, gathered[-1].T.tolist()
            ):
                self._check_sizes("all_gather", given, self._in_set_order(wanted))
                _fill_all(self._in_set_order(outputs), flat)

        start = self._gathering([*map(_flat, inputs), sizes])
        return Task(start, [output for outputs in output_lists for output in outputs], deliver)

    def allgather_single(self, outputs: list[Tensor], inputs: list[Tensor]) -> Task:
        self._check_multiples(outputs, inputs)
        if self._is_sorted and (plain := _plain_rows(outputs, inputs, 1, self.rank)):
            if plain[0] == plain[1]:  # the core would take this for having no output
                return self._direct(ALLGATHER, plain, outputs, inputs, splits=([], [1] * self.size))
            return self._direct(ALLGATHER, plain, outputs, inputs)
        sources = [_rows(tensor, 1) for tensor in inputs]
        if self._is_sorted and all(map(_takes_directly, outputs, sources)):
            sources = self._safe_to_gather(outputs, sources)
            return Task(
                functools.partial(
                    operations.allgather_into, outputs, sources, self.name, self.process_set
                ),
                outputs,
            )

        def deliver(gathered: Sequence[Tensor]) -> None:
            for output, rows in zip(outputs, gathered):
                if not self._is_sorted:
                    rows = rows[torch.tensor(self._set_order, device="cpu").argsort()]
                _fill(output, rows)

        return Task(self._gathering(sources), outputs, deliver)

    def _safe_to_gather(self, outputs: list[Tensor], sources: list[Tensor]) -> list[Tensor]:
        """Copies those that lie in an output, except as this rank's part of it, as in FSDP."""
        spans = sorted((each.data_ptr(), each.data_ptr() + each.nbytes) for each in outputs)

        def is_safe(output: Tensor, source: Tensor) -> bool:
            start, size = source.data_ptr(), source.nbytes
            before = bisect.bisect(spans, (start + size, 0))
            is_apart = before == 0 or spans[before - 1][1] <= start
            return is_apart or start - output.data_ptr() == self.rank * size

        return [s if is_safe(output, s) else s.clone() for output, s in zip(outputs, sources)]

    def _gathering(self, tensors: list[Tensor]) -> Any:
        return lambda urgency, done: operations.allgather(
            tensors, self.name, self.process_set, urgency, False, done
        )

    def reduce_scatter(self, output: Tensor, inputs: list[Tensor], reduction: Any) -> Task:
        _check_dtypes(self._in_set_order(inputs), output)
        sizes = [tensor.numel() for tensor in inputs]
        if output.numel() != sizes[self.rank]:
            raise ValueError(f"the output has {output.numel()} elements, not {sizes[self.rank]}")
        flat = torch.cat([_flat(tensor) for tensor in inputs])
        if len(set(sizes)) == 1:
            return self.reduce_scatter_single([output], [flat], reduction)
        return self._reduce_then_pick([output], [flat.split_with_sizes(sizes)], reduction)

    def reduce_scatter_single(
        self, outputs: list[Tensor], inputs: list[Tensor], reduction: Any
    ) -> Task:
        self._check_multiples(inputs, outputs)
        if (kind := hash(reduction)) in _BITWISE:
            shares = [_rows(tensor, self.size).clone().unbind() for tensor in inputs]
            return self._reduce_then_pick(outputs, shares, reduction)
        op, factor = _arithmetic(kind, reduction)
        if self._is_sorted and (plain := _plain_rows(outputs, inputs, self.size)):
            return self._direct(REDUCESCATTER, plain, outputs, inputs, op, factor)
        sources = [_rows(tensor, self.size) for tensor in inputs]
        if not self._is_sorted:
            sources = [rows[self._set_order] for rows in sources]
        return Task(
            lambda urgency, done: operations.reducescatter(
                sources, self.name, op, factor, 1.0, self.process_set, urgency, False, done
            ),
            outputs,
            lambda shares: list(map(_fill, outputs, shares)),
        )

    def _reduce_then_pick(
        self, outputs: list[Tensor], share_lists: Sequence[Sequence[Tensor]], reduction: Any
    ) -> Task:
        """For what the core's reducescatter cannot do. It overwrites the shares."""
        task = self.allreduce([share for shares in share_lists for share in shares], reduction)

        def deliver(result: Any) -> None:
            task.deliver(result)
            for output, shares in zip(outputs, share_lists):
                _fill(output, shares[self.rank])

        return Task(task.start, outputs, deliver)

    def gather(self, outputs: list[Tensor], tensor: Tensor, root: int) -> Task:
        nothing = [tensor.new_empty(0)] * self.size
        outputs = outputs if root == self.rank else nothing
        return self.alltoall(outputs, self._only_at(root, tensor), "gather")

    def scatter(self, output: Tensor, inputs: list[Tensor], root: int) -> Task:
        inputs = inputs if root == self.rank else [output.new_empty(0)] * self.size
        task = self.alltoall(self._only_at(root, output), inputs, "scatter")
        return Task(task.start, [output], task.deliver)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], call: str) -> Task:
        sources, targets = self._in_set_order(inputs), self._in_set_order(outputs)
        _check_dtypes([*sources, *targets], sources[0])

        def deliver(result: tuple[Tensor, Tensor]) -> None:
            self._check_sizes(call, result[1].tolist(), [target.numel() for target in targets])
            _fill_all(targets, result[0])

        flat = torch.cat([_flat(source) for source in sources])
        return Task(self._exchanging(flat, [s.numel() for s in sources]), outputs, deliver)

    def alltoall_single(
        self, output: Tensor, tensor: Tensor, output_splits: list[int], input_splits: list[int]
    ) -> Task:
        expected, sent = self._shares(output, output_splits), self._shares(tensor, input_splits)
        if not self._is_sorted:
            outputs = output.detach().split_with_sizes(self._split(output, output_splits))
            inputs = tensor.detach().split_with_sizes(self._split(tensor, input_splits))
            task = self.alltoall(list(outputs), list(inputs), "all_to_all_single")
            return Task(task.start, [output], task.deliver)
        _check_dtypes([output], tensor)
        if plain := _plain_rows([output], [tensor], 1):
            return self._plain_alltoall(plain, output, tensor, expected, sent)

        def deliver(result: tuple[Tensor, Tensor]) -> None:
            self._check_sizes("all_to_all_single", result[1].tolist(), expected)
            _fill(output, result[0])

        return Task(self._exchanging(_flat(tensor), sent), [output], deliver)

    def _plain_alltoall(
        self, rows: Description, output: Tensor, tensor: Tensor, due: list[int], sent: list[int]
    ) -> Task:
        """The core writes the output, which lies apart, only if each rank sends what is due."""
        source, target, code, (_, count), *place = rows
        described = [(source, target, code, (count,), *place)]

        def deliver(handle: _core.Handle | None) -> None:
            if handle is not None:
                self._check_sizes("all_to_all_single", handle.received_splits(), due)

        return Task(
            lambda urgency, done: submit(
                ALLTOALL, self.process_set, urgency, self.name, described, (output, tensor),
                lambda handle: handle, done, splits=(sent, due),
            ),
            [output],
            deliver,
        )  # fmt: skip

    def _exchanging(self, flat: Tensor, splits: list[int]) -> Any:
        return lambda urgency, done: operations.alltoall(
            flat, splits, self.name, self.process_set, urgency, done
        )

    def send(self, tensor: Tensor, peer: int, tag: int) -> Task:
        arguments = tensor, self._member(peer), tag, self.process_set
        return Task(functools.partial(operations.send, *arguments), [tensor])

    def recv(self, tensor: Tensor, peer: int | None, tag: int) -> Task:
        arguments = tensor, None if peer is None else self._member(peer), tag, self.process_set
        return Task(functools.partial(operations.recv, *arguments), [tensor], senders=self.members)

    def _member(self, rank: int) -> int:
        if not 0 <= rank < self.size:
            raise ValueError(f"there is no rank {rank} in a group of {self.size}")
        return self.members[rank]

    def _in_set_order(self, each_ranks: Sequence[T]) -> list[T]:
        if len(each_ranks) != self.size:
            raise ValueError(f"expected {self.size} tensors, one a rank, not {len(each_ranks)}")
        return [each_ranks[rank] for rank in self._set_order]

    def _only_at(self, root: int, tensor: Tensor) -> list[Tensor]:
        member, nothing = self._member(root), tensor.new_empty(0)
        return [tensor if each == member else nothing for each in self.members]

    def _split(self, tensor: Tensor, splits: list[int]) -> list[int]:
        """The rows for each rank."""
        rows = tensor.size(0)
        counts = splits or [rows // self.size] * self.size
        if len(counts) != self.size or sum(counts) != rows or (splits and min(splits) < 0):
            how = f"as {splits}" if splits else "evenly"
            raise ValueError(f"cannot split {rows} rows {how} among {self.size} ranks")
        return counts

    def _shares(self, tensor: Tensor, splits: list[int]) -> list[int]:
        """The elements for each rank."""
        counts = self._split(tensor, splits)
        width = tensor.numel() // (sum(counts) or 1)
        return counts if width == 1 else [width * count for count in counts]

    def _check_multiples(self, wholes: list[Tensor], shares: list[Tensor]) -> None:
        if len(wholes) != len(shares):
            raise ValueError(f"there are {len(wholes)} whole tensors for {len(shares)} shares")
        for whole, share in zip(wholes, shares):
            _check_dtypes([whole], share)
            if whole.numel() != self.size * share.numel():
                raise ValueError(
                    f"{self.size} ranks with {share.numel()} elements each need a tensor of "
                    f"{self.size * share.numel()}, not of {whole.numel()}"
                )

    def _check_sizes(self, call: str, given: list[int], expected: list[int]) -> None:
        if given == expected:
            return
        for member, sent, wanted in zip(self.process_set.ranks, given, expected):
            if sent != wanted:
                raise MismatchError(
                    f"Mismatched sizes for {call}: rank {member} gave {sent} elements; "
                    f"rank {self.members[self.rank]} expected {wanted}"
                )


def _arithmetic(kind: int, reduction: Any) -> tuple[int, float]:
    """hpcdl's op and prescale factor."""
    if kind == _PREMUL_SUM:
        return Sum, float(reduction.__getstate__()[1])
    return _ARITHMETIC[kind], 1.0


def _plain(tensors: list[Tensor]) -> Description | None:
    """Describes a lone CPU tensor that the core can take as it lies, and at once."""
    if len(tensors) != 1 or type(tensors[0]) not in _PLAIN_TYPES:
        return None
    active = session.active
    return None if active is None or active.dropped else operations.describe_plain(tensors[0])


def _plain_rows(
    outputs: list[Tensor], inputs: list[Tensor], count: int, own_part: int | None = None
) -> Description | None:
    """Describes a plain input as `_rows` shapes it, with a plain output that lies apart, unless
    the input is that part of it.
    """
    if (source := _plain(inputs)) is None or (target := _plain(outputs)) is None:
        return None
    (tensor,), (output,), start, destination = inputs, outputs, source[0], target[0]
    given, due = tensor.nbytes, output.nbytes
    is_own_part = own_part is not None and start == destination + own_part * given
    if not (given and due and destination) or (
        -due < destination - start < given and not is_own_part
    ):
        return None
    return start, destination, source[2], (count, tensor.numel() // count), 0, 0


def _pairs(outputs: list[T], inputs: list[Tensor]) -> list[tuple[T, Tensor]]:
    if len(outputs) != len(inputs):
        raise ValueError(f"there are {len(outputs)} outputs for {len(inputs)} inputs")
    return list(zip(outputs, inputs))


def _check_dtypes(tensors: Sequence[Tensor], like: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype != like.dtype:
            raise ValueError(
                f"the tensors must have one dtype, not {like.dtype} and {tensor.dtype}"
            )


def _takes_directly(output: Tensor, source: Tensor) -> bool:
    is_plain = type(output) is Tensor and output.is_contiguous() and output.device == source.device
    return is_plain and source.numel() > 0 and operations.writable(output) is output


def _flat(tensor: Tensor) -> Tensor:
    return operations.readable(tensor).detach().view(-1)


def _rows(tensor: Tensor, count: int) -> Tensor:
    """The core then checks that the rows are equally long on all ranks."""
    return _flat(tensor).view(count, tensor.numel() // count)


def _fill(target: Tensor, source: Tensor) -> None:
    operations.copy(target, source.view(target.shape))


def _fill_all(targets: Sequence[Tensor], flat: Tensor) -> None:
    for target, part in zip(targets, flat.split_with_sizes([target.numel() for target in targets])):
        _fill(target, part)
