"""Collectives on values, `load_model` and `check_consistency`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from hpcdl.keras import saving
from hpcdl.keras.backends import backend
from hpcdl.keras.library import inner, keras, value_of
from hpcdl.keras.optimizer import DistributedOptimizer, distribution_of
from hpcdl.keras.variables import shared_variables
from hpcdl.runtime.api import namespaces
from hpcdl.runtime.compression import NoneCompressor
from hpcdl.runtime.ops.collectives import reduce_op
from hpcdl.runtime.ops.operations import Average
from hpcdl.runtime.process_sets import global_process_set
from hpcdl.runtime.training import consistency
from hpcdl.runtime.training.gradients import name_of


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = NoneCompressor,
) -> Any:
    """Reduces a tensor, an array or a number, and returns a tensor of the back end."""
    return backend.collectives.allreduce(
        backend.to_tensor(value),
        name=name,
        op=reduce_op(average, op),
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        compression=compression,
    )


def allgather(value: Any, name: str | None = None) -> Any:
    """Concatenates all ranks' values along the first dimension, which may differ."""
    return backend.collectives.allgather(backend.to_tensor(value), name=name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """Returns the value of `root_rank`."""
    return backend.collectives.broadcast(backend.to_tensor(value), root_rank, name=name)


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    """Reduces, and returns this rank's share of the rows."""
    return backend.collectives.reducescatter(backend.to_tensor(value), name=name, op=op)


def broadcast_global_variables(root_rank: int) -> Any:
    """For tf-keras in a `tf.compat.v1` graph. Elsewhere, use the callback."""
    return backend.broadcast_global_variables(root_rank)


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Any = NoneCompressor,
    legacy_opts: bool = False,
) -> Any:
    """Loads a model, and wraps its optimizer with the state and the options that it was saved with.

    `legacy_opts` is accepted for Horovod's sake: the file says which optimizer it has.
    """
    known = {each.__name__: each for each in custom_optimizers or ()}
    model = keras.models.load_model(filepath, custom_objects={**known, **(custom_objects or {})})
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None and distribution_of(optimizer) is None:
        names = (each.get_config().get("name", "") for each in (optimizer, inner(optimizer)))
        options = {key: value for name in names for key, value in saving.options_in(name).items()}
        local = options.pop("local", None)
        model.optimizer = DistributedOptimizer(optimizer, compression=compression, **options)
        if local is not None:
            model.optimizer._distribution.restore_local(model.trainable_weights, *local)
    return model


def check_consistency(model: Any) -> None:
    """Raises `DriftError` on all ranks if trainable weights or optimizer state differ."""
    distribution = distribution_of(getattr(model, "optimizer", None))
    process_set = distribution.reducer.process_set if distribution else global_process_set
    variables = shared_variables(model, model.trainable_weights)
    consistency.check([(name_of(each), each) for each in variables], value_of, process_set)


namespaces.export_definitions(__name__)
