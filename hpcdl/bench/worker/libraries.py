"""The libraries under test. Each offers its calling forms, and is credited with the fastest."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .plan import LEARNING_RATE
from .timing import Call


@dataclass(frozen=True)
class Trainer:
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer


def local_trainer(model: torch.nn.Module) -> Trainer:
    return Trainer(model, torch.optim.SGD(model.parameters(), lr=LEARNING_RATE))


class Library:
    name: str
    version: str

    def allreduce_forms(self, tensor: torch.Tensor) -> dict[str, Call]:
        """Calls that each sum `tensor` over the ranks, in place."""
        return {}

    def training_forms(self, new_model: Callable[[], torch.nn.Module]) -> dict[str, Trainer]:
        return {}

    def close(self) -> None:
        pass


class HorovodStyle(Library):
    """A library with Horovod's interface. It also keeps the benchmark's ranks in step."""

    def __init__(self) -> None:
        own_version = importlib.import_module(self.name).__version__
        self.version = f"{own_version} with torch {torch.__version__}"
        self._hvd = importlib.import_module(f"{self.name}.torch")

    def init(self) -> None:
        self._hvd.init()
        self.rank: int = self._hvd.rank()
        self.size: int = self._hvd.size()

    def barrier(self) -> None:
        self._hvd.barrier()

    def maximum(self, values: Sequence[float]) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64)
        self._hvd.allreduce_(tensor, op=self._hvd.Max)
        return tensor.tolist()

    def allreduce_forms(self, tensor: torch.Tensor) -> dict[str, Call]:
        return {"allreduce_": partial(self._hvd.allreduce_, tensor, op=self._hvd.Sum)}

    def training_forms(self, new_model: Callable[[], torch.nn.Module]) -> dict[str, Trainer]:
        model = new_model()
        optimizer = self._hvd.DistributedOptimizer(
            local_trainer(model).optimizer, named_parameters=model.named_parameters()
        )
        return {"DistributedOptimizer": Trainer(model, optimizer)}

    def close(self) -> None:
        self._hvd.shutdown()


class Hpcdl(HorovodStyle):
    name = "hpcdl"


class Horovod(HorovodStyle):
    name = "horovod"

    def allreduce_forms(self, tensor: torch.Tensor) -> dict[str, Call]:
        # A repeated name lets Horovod use its response cache.
        named = partial(self._hvd.allreduce_, tensor, name=f"t{tensor.numel()}", op=self._hvd.Sum)
        return {**super().allreduce_forms(tensor), "allreduce_ with a name": named}


class Gloo(Library):
    name = "gloo"

    @staticmethod
    def why_absent(ranks: int) -> str | None:
        built = dist.is_available() and dist.is_gloo_available()
        return None if built else "this torch was built without Gloo"

    def __init__(self, rank: int, size: int, folder: Path) -> None:
        self.version = f"torch {torch.__version__}"
        dist.init_process_group(self.name, f"file://{folder}/store", rank=rank, world_size=size)

    def allreduce_forms(self, tensor: torch.Tensor) -> dict[str, Call]:
        return {"all_reduce": partial(dist.all_reduce, tensor)}

    def training_forms(self, new_model: Callable[[], torch.nn.Module]) -> dict[str, Trainer]:
        # Like hpcdl's optimizer, it then sends only gradients.
        model = torch.nn.parallel.DistributedDataParallel(
            new_model(), gradient_as_bucket_view=True, broadcast_buffers=False
        )
        return {"DDP with bucket views": local_trainer(model)}

    def close(self) -> None:
        dist.destroy_process_group()


class Nccl(Gloo):
    name = "nccl"

    @staticmethod
    def why_absent(ranks: int) -> str | None:
        if not (dist.is_available() and dist.is_nccl_available()):
            return "this torch was built without NCCL"
        return None if torch.cuda.device_count() >= ranks else "it needs a GPU for each rank"


class Mpi4py(Library):
    name = "mpi4py"

    def __init__(self) -> None:
        self._mpi = importlib.import_module("mpi4py.MPI")
        self._requests: list[Any] = []
        library = " ".join(self._mpi.Get_library_version().splitlines()[0].split(",")[0].split())
        self.version = f"{importlib.import_module('mpi4py').__version__} on {library}"

    def allreduce_forms(self, tensor: torch.Tensor) -> dict[str, Call]:
        mpi = self._mpi
        # Described once, outside the timing: passing the tensor would cost a DLPack export a call.
        arguments = (mpi.IN_PLACE, [tensor.numpy(), tensor.numel(), mpi.FLOAT], mpi.SUM)
        forms: dict[str, Call] = {"Allreduce": partial(mpi.COMM_WORLD.Allreduce, *arguments)}
        self._free_requests()
        try:
            request = mpi.COMM_WORLD.Allreduce_init(*arguments)
        except (AttributeError, NotImplementedError):  # It needs mpi4py 4 and MPI 4.
            return forms
        self._requests.append(request)
        start, wait = request.Start, request.Wait

        def persistent() -> None:
            start()
            wait()

        return {**forms, "Allreduce_init": persistent}

    def close(self) -> None:
        self._free_requests()

    def _free_requests(self) -> None:
        while self._requests:
            self._requests.pop().Free()
