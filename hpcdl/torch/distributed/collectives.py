"""Expresses each of torch's collectives as one operation of the core.

Unnamed ones share one numbering: a rank that calls another collective than its peers
gets an error. Ranks in arguments are the group's.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from hpcdl.common.errors import MismatchError
from hpcdl.runtime.api import lifecycle
from hpcdl.runtime.ops.handles import Layout
from hpcdl.runtime.ops.operations import (
    BLOCKING,
    PROMPT,
    Average,
    Callback,
    Description,
    Max,
    Min,
    Product,
    Sum,
)
from hpcdl.runtime.process_sets import ProcessSet
from hpcdl.torch.distributed.work import Task
from hpcdl.torch.sparse import start_sparse_allreduce
from hpcdl.torch.tensors import TensorOperations

T = TypeVar("T")
_NO_MEMORY: Layout = (0, 0, (), ())
_Op: Any = dist.ReduceOp
_ARITHMETIC = {_Op.SUM: Sum, _Op.AVG: Average, _Op.MIN: Min, _Op.MAX: Max, _Op.PRODUCT: Product}
_BITWISE = {_Op.BAND: torch.bitwise_and, _Op.BOR: torch.bitwise_or, _Op.BXOR: torch.bitwise_xor}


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

    def barrier(self) -> Task:
        # The core's barriers are numbered apart, so one would hang against another collective.
        task = self.allreduce([torch.empty(0, dtype=torch.bool, device="cpu")], _Op.SUM)
        return Task(task.start, [])

    def broadcast(self, tensors: list[Tensor], root: int) -> Task:
        member = self._member(root)
        run = (_root_operations if root == self.rank else operations).broadcast
        return Task(
            lambda urgency, done: run(
                tensors, member, self.name, self.process_set, urgency, True, len(tensors) == 1, done
            ),
            tensors,
        )

    def allreduce(self, tensors: list[Tensor], reduction: Any, in_place: bool = True) -> Task:
        kind = _kind_of(reduction)
        if kind in _BITWISE:
            return self._bitwise_allreduce(tensors, _BITWISE[kind], in_place)
        op, factor = _arithmetic(reduction)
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
        for output, tensor in _pairs(outputs, inputs):
            self._check_multiple(output, tensor)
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
            return is_apart or 0 < start - output.data_ptr() == self.rank * size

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
        for output, tensor in _pairs(outputs, inputs):
            self._check_multiple(tensor, output)
        sources = [_rows(tensor, self.size) for tensor in inputs]
        if _kind_of(reduction) in _BITWISE:
            return self._reduce_then_pick(outputs, [s.clone().unbind() for s in sources], reduction)
        if not self._is_sorted:
            sources = [rows[self._set_order] for rows in sources]
        op, factor = _arithmetic(reduction)
        return Task(
            lambda urgency, done: operations.reducescatter(
                sources, self.name, op, factor, 1.0, self.process_set, urgency, False, done
            ),
            outputs,
            lambda shares: list(map(_fill, outputs, shares)),
        )

    def _reduce_then_pick(
        self, outputs: list[Tensor], share_lists: list[Sequence[Tensor]], reduction: Any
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
        outputs, inputs = self._split(output, output_splits), self._split(tensor, input_splits)
        if not self._is_sorted:
            task = self.alltoall(outputs, inputs, "all_to_all_single")
            return Task(task.start, [output], task.deliver)
        _check_dtypes([output], tensor)

        def deliver(result: tuple[Tensor, Tensor]) -> None:
            expected = [part.numel() for part in outputs]
            self._check_sizes("all_to_all_single", result[1].tolist(), expected)
            _fill(output, result[0])

        return Task(self._exchanging(_flat(tensor), [p.numel() for p in inputs]), [output], deliver)

    def _exchanging(self, flat: Tensor, splits: list[int]) -> Any:
        return lambda urgency, done: operations.alltoall(
            flat, splits, self.name, self.process_set, urgency, done
        )

    def send(self, tensor: Tensor, peer: int, tag: int) -> Task:
        arguments = tensor, self._member(peer), tag, self.process_set
        return Task(functools.partial(operations.send, *arguments), [tensor])

    def recv(self, tensor: Tensor, peer: int, tag: int) -> Task:
        arguments = tensor, self._member(peer), tag, self.process_set
        return Task(functools.partial(operations.recv, *arguments), [tensor], source_rank=peer)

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

    def _split(self, tensor: Tensor, splits: list[int]) -> list[Tensor]:
        rows = len(tensor)
        counts = list(splits) or [rows // self.size] * self.size
        if len(counts) != self.size or sum(counts) != rows:
            how = f"as {splits}" if splits else "evenly"
            raise ValueError(f"cannot split {rows} rows {how} among {self.size} ranks")
        return list(tensor.detach().split_with_sizes(counts))

    def _check_multiple(self, whole: Tensor, share: Tensor) -> None:
        _check_dtypes([whole], share)
        if whole.numel() != self.size * share.numel():
            raise ValueError(
                f"{self.size} ranks with {share.numel()} elements each need a tensor of "
                f"{self.size * share.numel()}, not of {whole.numel()}"
            )

    def _check_sizes(self, call: str, given: list[int], expected: list[int]) -> None:
        for member, sent, wanted in zip(self.process_set.ranks, given, expected):
            if sent != wanted:
                raise MismatchError(
                    f"Mismatched sizes for {call}: rank {member} gave {sent} elements; "
                    f"rank {self.members[self.rank]} expected {wanted}"
                )


def _kind_of(reduction: Any) -> Any:
    return getattr(reduction, "op", reduction)


def _arithmetic(reduction: Any) -> tuple[int, float]:
    """hpcdl's op and prescale factor."""
    kind = _kind_of(reduction)
    if kind == _Op.PREMUL_SUM:
        return Sum, float(reduction.__getstate__()[1])
    return _ARITHMETIC[kind], 1.0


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
