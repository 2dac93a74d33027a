"""What `hpcdl.keras` needs of the torch back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import keras
import torch

from hpcdl.runtime.gradients import StepReducer, naming_tensors
from hpcdl.runtime.operations import BLOCKING
from hpcdl.runtime.process_sets import global_process_set
from hpcdl.torch.compression import FP16Compressor, escapes_float16
from hpcdl.torch.eager import never_compiled
from hpcdl.torch.tensors import operations

__all__ = ["Reducer", "broadcast_variables", "never_compiled", "once_built", "to_tensor"]

to_tensor = keras.ops.convert_to_tensor


class Reducer(StepReducer):
    operations = operations
    float16_compressor = FP16Compressor

    def dense(self, gradient: Any, variable: Any) -> Any:
        return torch.zeros_like(variable.value)

    def tensor(self, array: Any) -> Any:
        return to_tensor(array)

    def escapes_float16(self, tensor: Any) -> bool:
        return escapes_float16(tensor, *self.growth_and_shrinkage(tensor.is_cuda))


def broadcast_variables(variables: Sequence[Any], root_rank: int) -> None:
    tensors = [variable.value for variable in variables]
    with naming_tensors(variables):
        operations.broadcast(tensors, root_rank, None, global_process_set, BLOCKING, True, False)


def once_built(model: Any, action: Callable[[], None]) -> None:
    """On this back end `fit` has built the model and the optimizer before any callback runs."""
    action()
