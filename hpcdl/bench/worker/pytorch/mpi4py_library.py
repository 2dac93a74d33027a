"""Bare mpi4py, with every buffer made and described outside the timing."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any

import torch

from ..timing import Call
from .libraries import Collective, Library


class Mpi4py(Library):
    name = "mpi4py"

    def __init__(self) -> None:
        self._mpi = importlib.import_module("mpi4py.MPI")
        self._world = self._mpi.COMM_WORLD
        self._requests: list[Any] = []
        library = " ".join(self._mpi.Get_library_version().splitlines()[0].split(",")[0].split())
        self.version = f"{importlib.import_module('mpi4py').__version__} on {library}"

    def barrier(self) -> None:
        self._world.Barrier()

    def allreduce_forms(self, tensor: torch.Tensor) -> dict[str, Call]:
        self.close()
        return self._calls("Allreduce", self._mpi.IN_PLACE, self._buffer(tensor), self._mpi.SUM)

    def collective_forms(self, kind: str, source: torch.Tensor) -> dict[str, Collective]:
        self.close()
        if kind == "broadcast":
            return self._forms("Bcast", [self._buffer(source), 0], source, source)
        rank, size = self._world.rank, self._world.size
        method, output, extra = {
            "allreduce": ("Allreduce", source.numel(), [self._mpi.SUM]),
            "allgather": ("Allgather", source.numel() * size, []),
            "alltoall": ("Alltoall", source.numel(), []),
            "reducescatter": ("Reduce_scatter_block", source.numel() // size, [self._mpi.SUM]),
        }[kind]
        target = torch.empty(output)
        arguments = [self._buffer(source), self._buffer(target), *extra]
        apart = self._forms(method, arguments, source, target)
        both, own = (target, target.chunk(size)[rank]) if kind == "allgather" else (source, source)
        arguments = [self._mpi.IN_PLACE, self._buffer(both), *extra]
        in_place = self._forms(method, arguments, own, both[:output])
        return {**apart, **{f"{name} in place": form for name, form in in_place.items()}}

    def _buffer(self, tensor: torch.Tensor) -> list[Any]:
        return [tensor.numpy(), self._mpi.FLOAT]  # The tensor would cost a DLPack export a call.

    def _forms(
        self, method: str, arguments: list[Any], source: torch.Tensor, output: torch.Tensor
    ) -> dict[str, Collective]:
        calls = self._calls(method, *arguments)
        return {name: Collective(call, source, output) for name, call in calls.items()}

    def _calls(self, method: str, *arguments: Any) -> dict[str, Call]:
        """The plain call, and the persistent request."""
        calls: dict[str, Call] = {method: partial(getattr(self._world, method), *arguments)}
        try:
            request = getattr(self._world, f"{method}_init")(*arguments)
        except (AttributeError, NotImplementedError):  # It needs mpi4py 4 and MPI 4.
            return calls
        self._requests.append(request)
        start, wait = request.Start, request.Wait

        def persistent() -> None:
            start()
            wait()

        return {**calls, f"{method}_init": persistent}

    def close(self) -> None:
        """Frees the persistent requests, also between cases."""
        while self._requests:
            self._requests.pop().Free()
