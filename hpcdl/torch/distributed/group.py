"""The methods by which torch, in Python and in C++ and in each release, calls a group."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Callable, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from hpcdl.runtime.api import lifecycle
from hpcdl.torch.distributed.collectives import Collectives
from hpcdl.torch.distributed.ordering import Queue
from hpcdl.torch.distributed.saving import is_saving_in_background
from hpcdl.torch.distributed.work import Batch, Task, Work, callback_thread, complete
from hpcdl.torch.dynamo import methods_never_compiled
from hpcdl.torch.gpu import wait_for_gpu

NAME = "hpcdl"
T = TypeVar("T")
Tensors = list[Tensor]
Call = Callable[[Collectives], Task]

if TYPE_CHECKING:
    ProcessGroup = Any  # its stubs have overloads that differ from release to release
else:
    ProcessGroup = dist.ProcessGroup


@methods_never_compiled
class ProcessGroupHpcdl(ProcessGroup):  # type: ignore[misc]
    def __init__(self, collectives: Collectives, store: Any) -> None:
        super().__init__(collectives.rank, collectives.size)
        self.collectives = collectives
        self._store = store
        self._name = self._description = ""
        self._callbacks = callback_thread()
        self._batch: list[Work] | None = None
        self._collective_queue, self._message_queue = Queue(self._callbacks), Queue(self._callbacks)
        self._for_saving = Collectives(collectives.process_set, collectives.members, "checkpoint")

    def _run(self, call: Call, inputs: Tensors, outputs: Tensors, opts: Any) -> dist.Work:
        blocking = not getattr(opts, "asyncOp", True)
        if is_saving_in_background():
            task = call(self._for_saving)
            return complete(task) if blocking else Work(task, self._callbacks)
        if not blocking or self._batch is not None:
            return self._start(self._collective_queue, call, inputs, outputs)
        self._collective_queue.await_turn(inputs, outputs)
        return complete(call(self.collectives))

    def _start(self, queue: Queue, call: Call, inputs: Tensors, outputs: Tensors) -> dist.Work:
        work = queue.start(lambda: call(self.collectives), inputs, outputs)
        if self._batch is not None:
            self._batch.append(work)
        return work

    def barrier(self, opts: Any = None) -> dist.Work:
        wait_for_gpu()  # as on NCCL, where programs rely on that
        return self._run(Collectives.barrier, [], [], opts)

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = 0) -> dist.Work:
        listed, root = _listed(tensors), getattr(opts, "rootRank", opts)
        inputs, outputs = (listed, []) if root == self.collectives.rank else ([], listed)
        return self._run(lambda c: c.broadcast(listed, root), inputs, outputs, opts)

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> dist.Work:
        listed, op = _listed(tensors), _reduction(opts)
        return self._run(lambda c: c.allreduce(listed, op), [], listed, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        op = _reduction(opts)
        return self._run(lambda c: c.allreduce(tensors, op), [], tensors, opts)

    def reduce(self, tensors: Tensors, opts: Any) -> dist.Work:
        how = _only(tensors), _reduction(opts), opts.rootRank
        outputs = tensors if opts.rootRank == self.collectives.rank else []
        return self._run(lambda c: c.reduce(*how), tensors, outputs, opts)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> dist.Work:
        return self._run(lambda c: c.allgather(outputs, inputs), inputs, _joined(outputs), opts)

    def allgather_coalesced(
        self, by_rank: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        return self.allgather([list(outputs) for outputs in zip(*by_rank)], inputs, opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        return self._run(lambda c: c.allgather_single(outputs, inputs), inputs, outputs, opts)

    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: Any = None
    ) -> dist.Work:
        how = _only(outputs), _only(inputs), _reduction(opts)
        return self._run(lambda c: c.reduce_scatter(*how), inputs[0], outputs, opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        how = outputs, inputs, _reduction(opts)
        return self._run(lambda c: c.reduce_scatter_single(*how), inputs, outputs, opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> dist.Work:
        how = _joined(outputs), _only(inputs), opts.rootRank
        return self._run(lambda c: c.gather(*how), inputs, how[0], opts)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> dist.Work:
        how = _only(outputs), _joined(inputs), opts.rootRank
        return self._run(lambda c: c.scatter(*how), how[1], outputs, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        return self._run(lambda c: c.alltoall(outputs, inputs, "all_to_all"), inputs, outputs, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any = None,
    ) -> dist.Work:
        how = output, tensor, list(output_splits), list(input_splits)
        return self._run(lambda c: c.alltoall_single(*how), [tensor], [output], opts)

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> dist.Work:
        how = _only(tensors), peer, tag
        return self._start(self._message_queue, lambda c: c.send(*how), tensors, [])

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> dist.Work:
        how = _only(tensors), peer, tag
        return self._start(self._message_queue, lambda c: c.recv(*how), [], tensors)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> dist.Work:
        if self.collectives.size != 2:
            raise ValueError("hpcdl cannot receive from any of several ranks; give src")
        return self.recv(tensors, 1 - self.collectives.rank, tag)

    # The names in earlier releases.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _start_coalescing(self, _device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, _device: torch.device) -> Batch:
        works, self._batch = self._batch or [], None
        return Batch(works)

    def abort(self) -> None:
        lifecycle.abort("its torch.distributed group was aborted")

    # torch keeps what follows in a group's C++ backends, and a group written in Python has none.

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> Any:
        """torch asks what it supports, as for `device_id=` and in `batch_isend_irecv`."""
        return SimpleNamespace(
            supports_splitting=False, supports_tensor_alloc=lambda _: False, name=lambda: NAME
        )

    # With one, a device mesh would try to split NCCL's communicator.
    bound_device_id = property(lambda _: None, lambda _, device: None)

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    _get_backend_name = getBackendName
    _set_group_name, _set_group_desc = setGroupName, setGroupDesc
    group_name, group_desc = property(getGroupName), property(getGroupDesc)


def _listed(tensors: Tensors | Tensor) -> Tensors:
    # Asking whether it is a Tensor would go through that class's metaclass, which is slow.
    return [_only(tensors) if isinstance(tensors, (list, tuple)) else tensors]


def _joined(lists: list[Tensors]) -> Tensors:
    return [tensor for each in lists for tensor in each]


def _only(items: list[T]) -> T:
    if len(items) != 1:
        raise ValueError(f"hpcdl takes one tensor from each rank here, not {len(items)}")
    return items[0]


def _reduction(opts: Any) -> Any:
    """A group's methods take either options or a bare op."""
    return dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
