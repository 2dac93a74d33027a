"""What `hpcdl.keras` needs of the torch back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import keras
import numpy as np
import torch
from keras.src.backend.common.stateless_scope import in_stateless_scope

from hpcdl.runtime.arrays import Array
from hpcdl.runtime.gradients import StepReducer, naming_tensors
from hpcdl.runtime.operations import BLOCKING, Sum
from hpcdl.runtime.process_sets import global_process_set
from hpcdl.torch.by_hand import count_allreduces
from hpcdl.torch.compression import FP16Compressor, escapes_float16
from hpcdl.torch.eager import never_compiled
from hpcdl.torch.fingerprint import fingerprint
from hpcdl.torch.tensors import TensorOperations, operations

__all__ = [
    "Reducer",
    "broadcast_variables",
    "is_running",
    "never_compiled",
    "once_built",
    "to_tensor",
]

to_tensor = keras.ops.convert_to_tensor


class Reducer(StepReducer):
    operations = TensorOperations()  # apart from the program's, which are counted
    float16_compressor = FP16Compressor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.op == Sum:
            count_allreduces()

    def dense(self, gradient: Any, variable: Any) -> Any:
        return torch.zeros_like(variable.value)

    def tensor(self, array: Any) -> Any:
        return to_tensor(array)

    def array(self, tensor: Any) -> Array:
        return np.asarray(keras.ops.convert_to_numpy(tensor))

    def checksum(self, gradient: Any) -> int:
        return fingerprint(gradient)

    def escapes_float16(self, tensor: Any) -> bool:
        return escapes_float16(tensor, *self.growth_and_shrinkage(tensor.is_cuda))


def broadcast_variables(variables: Sequence[Any], root_rank: int) -> None:
    tensors = [variable.value for variable in variables]
    with naming_tensors(variables):
        operations.broadcast(tensors, root_rank, None, global_process_set, BLOCKING, True, False)


def is_running() -> bool:
    """False while Keras only works out shapes."""
    return not in_stateless_scope()


def once_built(model: Any, action: Callable[[], None]) -> None:
    """On this back end `fit` has built the model and the optimizer before any callback runs."""
    action()
